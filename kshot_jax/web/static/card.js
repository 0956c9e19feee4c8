// @ts-check
// One photo's card.

/** @import { Card } from "./types.d.ts" */

import { labelCards, moveCursor, promptForLabel, skipCards, toggleSelection } from "./actions.js";
import { getImageUrl } from "./api.js";
import { createColorDot, createElement, renderChildren } from "./dom.js";
import { formatProbability } from "./format.js";
import { searchSimilarPhotos } from "./search.js";
import { isAnswered, isShortcutDigit, setState, state } from "./state.js";
import { trackVisibility } from "./visibility.js";

/** @param {Card} card */
const isLabelled = (card) => card.label !== null && !card.is_suspect;

/** @param {string} className @param {string} title @param {() => unknown} onClick @param {(Node | string)[]} children */
function createCardButton(className, title, onClick, ...children) {
  // The second click of a double click may land on another photo's card.
  const onclick = (/** @type {MouseEvent} */ event) => event.detail < 2 && onClick();
  return createElement("button", { className, title, tabIndex: -1, onclick }, ...children);
}

/** @param {string} name @param {string} detail */
const createCaption = (name, detail) =>
  createElement(
    "span",
    { className: "caption" },
    createElement("span", { className: "detail" }, detail),
    createElement("span", { className: "name" }, name),
  );

/** Create the button that shows the label or the top prediction. @param {Card & { isSaving?: boolean }} card */
function createMainButton(card) {
  const [prediction] = card.predictions;
  const typeLabel = () => promptForLabel([card]);
  if (card.label !== null && isLabelled(card)) {
    const caption = createCaption(card.label, card.isSaving ? "saving…" : "✓");
    return createCardButton("main", "Change the label", typeLabel, createColorDot(card.label), caption);
  }
  if (!prediction) return createCardButton("main empty", "Type a class", typeLabel, createCaption("Name it…", ""));
  const { name, probability } = prediction;
  const caption = createCaption(name, formatProbability(probability));
  const button = createCardButton(
    "main",
    `Confirm ${name} (Enter)`,
    () => labelCards([card], () => name),
    createColorDot(name),
    caption,
  );
  button.style.setProperty("--probability", `${100 * (probability ?? 0)}%`);
  return button;
}

/** @param {Card} card */
function createAlternativeButtons(card) {
  if (card.is_suspect) {
    const key = createElement("b", {}, "-");
    return [
      createCardButton(
        "alternative",
        "Keep the label (-)",
        () => skipCards([card]),
        key,
        createCaption(`Keep ${card.label}`, ""),
      ),
    ];
  }
  return (isLabelled(card) ? [] : card.predictions.slice(1)).map(({ name, probability }, index) => {
    const digit = String(index + 2);
    const key = createElement("b", {}, isShortcutDigit(digit) ? digit : "");
    return createCardButton(
      "alternative",
      `Label as ${name}`,
      () => labelCards([card], () => name),
      key,
      createCaption(name, formatProbability(probability)),
    );
  });
}

/** @param {Card} card */
function createPhotoOverlay(card) {
  let badge = "";
  if (card.is_suspect) badge = `Labelled ${card.label}`;
  else if (card.label === null && card.is_skipped) badge = "Skipped";
  else if (state.view.exampleIds?.includes(card.id)) badge = "Example";
  else if (card.label === null && card.is_approximate && state.view.text) badge = "Estimated match";
  else if (card.label === null && card.is_unknown && card.predictions.length && state.view.kind !== "unknown")
    badge = "Unknown";
  const tools = [
    createCardButton("", "Type a class (/)", () => promptForLabel([card]), isLabelled(card) ? "Change" : "Type"),
  ];
  if (card.label === null && !isAnswered(card))
    tools.push(createCardButton("", "Skip (-)", () => skipCards([card]), "Skip"));
  if (card.predictions.length) {
    tools.push(
      createCardButton("", "Show the most similar labelled photos (.)", () => setState({ isViewerOpen: true }), "Why?"),
    );
  }
  tools.push(
    createCardButton("", "Search for similar photos (*)", () => searchSimilarPhotos([card]), "More like this"),
  );
  return [
    createCardButton("select", "Select (Space)", toggleSelection, "✓"),
    createElement("span", { className: "badge" }, badge),
    createElement("div", { className: "card-tools" }, ...tools),
  ];
}

/** @param {Card} card */
export function createCardElement(card) {
  const photo = createElement("div", { className: "photo" });
  const overlay = createElement("div", { className: "overlay" });
  const element = createElement(
    "article",
    { className: "card" },
    photo,
    overlay,
    createElement("div", { className: "captions" }),
  );
  element.dataset.id = card.id;
  const moveToCard = (/** @type {MouseEvent} */ event) => {
    if (event.detail < 2)
      moveCursor(
        state.cards.findIndex(({ id }) => id === card.id),
        event.shiftKey,
      );
  };
  element.addEventListener("click", moveToCard, { capture: true });
  photo.addEventListener("click", (event) => {
    if (event.shiftKey || event.detail > 1) return;
    if (event.ctrlKey || event.metaKey || state.selectedIds.size) toggleSelection();
    else setState({ isViewerOpen: true });
  });
  return element;
}

/** @param {HTMLElement} element @param {Card & { isSaving?: boolean }} card @param {boolean} isCurrent */
export function renderCard(element, card, isCurrent) {
  const [photo, overlay, captions] = /** @type {HTMLElement[]} */ ([...element.children]);
  const isSelected = state.selectedIds.has(card.id);
  const isTarget = state.selectedIds.size ? isSelected : isCurrent;
  element.classList.toggle("current", isCurrent);
  element.classList.toggle("selected", isSelected);
  element.classList.toggle("seen", state.seenIds.has(card.id));
  element.classList.toggle("saving", Boolean(card.isSaving));
  element.classList.toggle("labelled", isLabelled(card) && !card.isSaving);
  element.classList.toggle("skipped", card.label === null && card.is_skipped);
  element.dataset.digit = (isTarget && state.pendingDigit) || "";
  element.tabIndex = isCurrent ? 0 : -1;
  element.ariaLabel = `${card.path}: ${isLabelled(card) ? `labelled ${card.label}` : (card.predictions[0]?.name ?? "no prediction")}`;
  photo.title = card.path;
  renderChildren(photo, card.has_image && getImageUrl(card), () => {
    const content = card.has_image
      ? createElement("img", { loading: "lazy", src: getImageUrl(card), alt: "", draggable: false })
      : createElement("p", {}, `${card.path} is not in this collection.`);
    return [trackVisibility(content, card.id)];
  });
  const key = [card, state.view, isShortcutDigit("2"), isShortcutDigit("3")];
  renderChildren(overlay, key, () => createPhotoOverlay(card));
  renderChildren(captions, key, () => {
    // A card never shrinks, so that labelling it does not move the rows below from under the pointer.
    if (captions.offsetHeight) captions.style.minHeight = `${captions.offsetHeight}px`;
    return [createMainButton(card), ...createAlternativeButtons(card)];
  });
}
