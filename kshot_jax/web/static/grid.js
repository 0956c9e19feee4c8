// @ts-check
// The grid of cards. A card keeps its position when its label or its predictions change.

/** @import { Group, State } from "./types.d.ts" */

import { promptForGroupLabel } from "./actions.js";
import { createCardElement, renderCard } from "./card.js";
import { createButton, createElement, getById, renderChildren, setText } from "./dom.js";
import { formatCount } from "./format.js";
import { getCards, isAnswered, state } from "./state.js";

const grid = getById("grid");
/** @type {Map<string | Group | null, HTMLElement>} By card ID, by group, or null for the heading of ungrouped cards. */
let elements = new Map();

const getCurrentElement = () => elements.get(state.cards[state.cursor]?.id);

export function focusCurrentCard() {
  // A view may load while the person types a search, whose remaining letters must not label a photo.
  if (!document.querySelector("dialog[open]") && document.activeElement !== getById("search-input"))
    (getCurrentElement() ?? getById("scroller")).focus({ preventScroll: true });
}

/** Return the index of the nearest card in the row above (-1) or below (1) the cursor. @param {number} direction */
export function findVerticalNeighbor(direction) {
  const boxes = [...grid.querySelectorAll(".card")].map((element) => element.getBoundingClientRect());
  const origin = boxes[state.cursor];
  const candidates = boxes.filter(({ top }) => direction * (top - origin.top) > 1);
  /** @type {(a: DOMRect, b: DOMRect) => number} */
  const compareDistances = (a, b) =>
    direction * (a.top - b.top) || Math.abs(a.left - origin.left) - Math.abs(b.left - origin.left);
  return candidates.length ? boxes.indexOf(candidates.toSorted(compareDistances)[0]) : state.cursor;
}

/** @param {HTMLElement} element @param {Group | null} group @param {number} openCount */
function renderGroupHeading(element, group, openCount) {
  renderChildren(element, openCount, () => {
    if (!group) return [createElement("h2", {}, "Other unknown photos")];
    const title = createElement("h2", {}, `A possible new class of ${formatCount(group.size, "photo")}`);
    const text = openCount === 1 ? "Name this photo…" : `Name these ${openCount}…`;
    return openCount ? [title, createButton(text, () => promptForGroupLabel(group), "primary")] : [title];
  });
}

/** @param {State} previous */
export function renderGrid(previous) {
  const cards = getCards();
  const previousElements = elements;
  const hadFocus = grid.contains(document.activeElement);
  elements = new Map();
  for (const [index, card] of cards.entries()) {
    const group = state.groups.find(({ ids }) => ids.includes(card.id)) ?? null;
    if (state.groups.length && !elements.has(group)) {
      const heading = previousElements.get(group) ?? createElement("div", { className: "group" });
      renderGroupHeading(
        heading,
        group,
        cards.filter((other) => group?.ids.includes(other.id) && !isAnswered(other)).length,
      );
      elements.set(group, heading);
    }
    const element = previousElements.get(card.id) ?? createCardElement(card);
    renderCard(element, card, index === state.cursor);
    elements.set(card.id, element);
  }
  for (const [key, element] of previousElements) if (!elements.has(key)) element.remove();
  for (const [index, element] of [...elements.values()].entries()) {
    if (grid.children[index] !== element) grid.insertBefore(element, grid.children[index] ?? null);
  }

  getById("selection").hidden = !state.selectedIds.size;
  setText("selection-count", formatCount(state.selectedIds.size, "photo"));
  const isNewView = state.view !== previous.view;
  if (isNewView) getById("scroller").scrollTop = 0;
  if (isNewView || state.cursor !== previous.cursor) {
    focusCurrentCard();
    if (state.cursor > 0 || !isNewView) getCurrentElement()?.scrollIntoView({ block: "nearest" });
  } else if (hadFocus && !grid.contains(document.activeElement)) focusCurrentCard();
}
