// @ts-check
// The full photo at the cursor, beside the most similar labelled photos as the reason for its prediction.

/** @import { Card } from "./types.d.ts" */

import { fetchNearestLabelled, getImageUrl } from "./api.js";
import { createColorDot, createElement, getById, getDialog, renderChildren, setText } from "./dom.js";
import { formatProbability } from "./format.js";
import { getCards, setState, state } from "./state.js";
import { trackVisibility } from "./visibility.js";

const viewer = getDialog("viewer");

/** @param {Card} card */
function createExampleList(card) {
  const list = createElement("div");
  fetchNearestLabelled(card.id).then(
    (examples) => {
      const figures = examples.map((example) =>
        createElement(
          "figure",
          {},
          createElement("img", { src: getImageUrl(example), alt: "", title: example.path }),
          createElement("figcaption", {}, createColorDot(example.label ?? ""), example.label ?? ""),
        ),
      );
      list.append(...(figures.length ? figures : ["No other photo of this collection has a label yet."]));
    },
    (error) => list.append(error.message),
  );
  return list;
}

export function renderViewer() {
  const card = getCards()[state.cursor];
  if (!state.isViewerOpen || !card) {
    if (viewer.open) viewer.close();
    return;
  }
  if (!viewer.open) viewer.showModal();
  const predictions = card.predictions.map(({ name, probability }) => `${name} ${formatProbability(probability)}`);
  setText(
    "viewer-title",
    card.label === null ? predictions.join(" · ") || "No prediction yet" : `Labelled ${card.label}`,
  );
  setText("viewer-path", card.path);
  renderChildren(getById("viewer-photo"), card.id, () =>
    card.has_image ? [trackVisibility(createElement("img", { src: getImageUrl(card, "full"), alt: "" }), card.id)] : [],
  );
  renderChildren(getById("viewer-examples"), [card.id, state.summary?.classes], () => [createExampleList(card)]);
}

viewer.addEventListener("close", () => viewer.open || setState({ isViewerOpen: false }));
getById("viewer-photo").addEventListener("click", (event) => event.detail < 2 && viewer.close());
