// @ts-check
// The search box, and the search for photos like the current ones.

/** @import { Card, State, Summary, View } from "./types.d.ts" */

import { getById, showToast } from "./dom.js";
import { formatCount, formatNumber } from "./format.js";
import { focusCurrentCard } from "./grid.js";
import { countEmbeddedPhotos, setState, state } from "./state.js";
import { navigate } from "./sync.js";

const input = /** @type {HTMLInputElement} */ (getById("search-input"));

export function focusSearchInput() {
  if (!state.summary?.has_text_search) return showToast("This backbone cannot search by text. Press * on a photo.");
  setState({ isViewerOpen: false });
  input.focus();
  input.select();
}

/** Search for photos like `cards`. The text of the current search still applies. @param {Card[]} cards */
export function searchSimilarPhotos(cards) {
  if (!cards.length) return;
  setState({ isViewerOpen: false });
  navigate({ kind: "search", text: state.view.text, exampleIds: cards.map(({ id }) => id) });
}

/** Start a new search for the text in the box. An empty box removes the text from the current search. */
async function submitSearch() {
  const text = input.value.trim();
  const exampleIds = text ? [] : (state.view.exampleIds ?? []);
  if (text || exampleIds.length) await navigate({ kind: "search", text, exampleIds });
  else if (state.view.kind === "search") await navigate({ kind: "suggested" });
  // The focus stays in the box until the results arrive, so that no key labels a photo of the previous view.
  if (input.value.trim() === text) leaveSearchInput();
}

function leaveSearchInput() {
  input.blur();
  focusCurrentCard();
}

/** @param {View} view */
export function formatSearchTitle({ text, exampleIds = [] }) {
  const examples = exampleIds.length === 1 ? "this photo" : `these ${formatCount(exampleIds.length, "photo")}`;
  if (!text) return `More like ${examples}`;
  return exampleIds.length ? `“${text}”, like ${examples}` : `“${text}”`;
}

/** Say what the results may miss because the collection was not fully embedded when they were ranked. @param {Summary} summary */
export function listSearchHints(summary) {
  const searched = state.viewSummary ?? summary;
  const photoCount = countEmbeddedPhotos(searched);
  const sentences = [];
  if (searched.is_embedding) {
    sentences.push(`This search covers ${formatNumber(photoCount)} of ${formatCount(searched.file_count, "photo")}.`);
  }
  if (searched.approximate_count) {
    const exactCount = `${formatNumber(photoCount - searched.approximate_count)} of ${formatCount(photoCount, "photo")}`;
    sentences.push(
      state.view.text
        ? `The text was compared with ${exactCount}, and estimated for the others, so matches may be missing.`
        : `Only ${exactCount} had exact features, so the order is approximate.`,
    );
  }
  const hint = { text: sentences.join(" "), buttonText: "Search again", onClick: () => navigate(state.view) };
  return sentences.length ? [hint] : [];
}

/** @param {Summary} summary @param {State} previous */
export function renderSearchInput(summary, previous) {
  input.hidden = !summary.has_text_search;
  if (state.view !== previous.view && document.activeElement !== input) input.value = state.view.text ?? "";
}

input.addEventListener("keydown", (event) => {
  event.stopPropagation(); // No key in the box is a shortcut.
  if (event.isComposing || event.repeat) return;
  if (event.key === "Enter") submitSearch();
  else if (event.key === "Escape") leaveSearchInput();
  else return;
  event.preventDefault();
});
