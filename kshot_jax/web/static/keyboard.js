// @ts-check
// Keyboard shortcuts.

/** @import { Card } from "./types.d.ts" */

import * as actions from "./actions.js";
import { getDialog } from "./dom.js";
import { findVerticalNeighbor } from "./grid.js";
import { acceptChoice } from "./picker.js";
import { focusSearchInput, searchSimilarPhotos } from "./search.js";
import { getTargetCards, isShortcutDigit, setState, state } from "./state.js";
import { loadMoreCards } from "./sync.js";

// "2" selects the second prediction, but it also begins "2 litre". It is a shortcut if no text follows in this time.
const DIGIT_TIMEOUT_MS = 800;
let digitTimer = 0;
/** @type {Card[]} The target cards as they were displayed when the pending digit was pressed. */
let digitCards = [];

/** @type {Record<string, (event: KeyboardEvent) => unknown>} */
const SHORTCUTS = {
  ArrowLeft: (event) => actions.moveCursor(state.cursor - 1, event.shiftKey),
  ArrowRight: (event) => actions.moveCursor(state.cursor + 1, event.shiftKey),
  ArrowUp: (event) => actions.moveCursor(findVerticalNeighbor(-1), event.shiftKey),
  ArrowDown: (event) => actions.moveCursor(findVerticalNeighbor(1), event.shiftKey),
  Home: (event) => actions.moveCursor(0, event.shiftKey),
  End: (event) => actions.moveCursor(Infinity, event.shiftKey),
  Enter: () => actions.confirmPredictions(getTargetCards()),
  "/": () => actions.promptForLabel(getTargetCards()),
  "=": () => actions.promptForGroupLabel(state.groups.find(({ ids }) => ids.includes(state.cards[state.cursor]?.id))),
  "-": () => actions.skipCards(getTargetCards()),
  Delete: () => actions.removeLabels(getTargetCards()),
  Backspace: () => actions.removeLabels(getTargetCards()),
  " ": actions.toggleSelection,
  Escape: () => (state.isViewerOpen ? setState({ isViewerOpen: false }) : actions.selectCards([])),
  ".": () => setState({ isViewerOpen: !state.isViewerOpen && state.cards.length > 0 }),
  ">": () => state.hasMore && loadMoreCards(),
  "[": () => actions.navigateBy(-1),
  "]": () => actions.navigateBy(1),
  PageUp: () => actions.navigateBy(-1),
  PageDown: () => actions.navigateBy(1),
  "+": actions.promptForNewClass,
  F2: actions.promptForRename,
  "?": () => getDialog("help").showModal(),
  "*": () => searchSimilarPhotos(getTargetCards()),
  "Control+f": focusSearchInput,
  "Control+z": actions.undoEdit,
  "Control+a": () => actions.selectCards(state.cards),
};

/** Clear the pending digit, and return it. */
function takePendingDigit() {
  const digit = state.pendingDigit;
  clearTimeout(digitTimer);
  setState({ pendingDigit: null });
  return digit;
}

/** Label the cards with the prediction that the pending digit selects, if there is such a digit. */
export function commitPendingDigit() {
  if (state.pendingDigit === null) return;
  const index = Number(takePendingDigit()) - 1;
  actions.labelCards(digitCards, (card) => card.predictions[index]?.name);
}

/** @param {string} character */
function startTyping(character) {
  const cards = getTargetCards();
  const isShortcut = isShortcutDigit(character) && cards.some((card) => card.predictions[Number(character) - 1]);
  if (!isShortcut) return actions.promptForLabel(cards, character);
  digitCards = cards;
  digitTimer = setTimeout(commitPendingDigit, DIGIT_TIMEOUT_MS);
  setState({ pendingDigit: character });
}

/** Return the key's name in SHORTCUTS, or null if the key belongs to the browser. @param {KeyboardEvent} event */
function getKeyName(event) {
  // AltGr, which types brackets on many keyboards, is reported as Control and Alt together.
  if ((event.ctrlKey || event.metaKey) && !event.altKey)
    return event.shiftKey ? null : `Control+${event.key.toLowerCase()}`;
  if (event.altKey && event.key.length > 1) return null;
  const isOnControl = event.target instanceof Element && event.target.matches("button, a, input, select");
  return isOnControl && ["Enter", " "].includes(event.key) ? null : event.key;
}

/** @param {KeyboardEvent} event */
export function handleKeyDown(event) {
  if (!state.summary || event.defaultPrevented || document.querySelector("dialog[open]:not(#viewer)")) return;
  const key = getKeyName(event);
  if (key === null) return;
  const isCharacter = [...key].length === 1;
  const isShortcut = Object.hasOwn(SHORTCUTS, key);
  if (!isShortcut && !isCharacter) return;
  event.preventDefault();
  // A held key may move the cursor, but must not label one photo after another.
  if (event.repeat && !key.startsWith("Arrow")) return;
  if (state.pendingDigit !== null) {
    if (["Escape", "Backspace", "Control+z"].includes(key)) return takePendingDigit();
    if (isCharacter) return actions.promptForLabel(digitCards, takePendingDigit() + key);
    if (key === "Enter") {
      actions.promptForLabel(digitCards, takePendingDigit() ?? "");
      return acceptChoice();
    }
    commitPendingDigit();
  }
  if (isShortcut) SHORTCUTS[key](event);
  else startTyping(key);
}
