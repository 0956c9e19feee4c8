// @ts-check
// The client's one state object, and the values that are derived from it.

/** @import { Card, State, Summary, View } from "./types.d.ts" */

/** @type {Readonly<State>} Replaced by `setState`, and never mutated. */
export let state = {
  summary: null,
  view: { kind: "suggested" },
  viewSummary: null,
  cards: [],
  groups: [],
  hasMore: false,
  cursor: 0,
  selectedIds: new Set(),
  seenIds: new Set(),
  pendingDigit: null,
  isViewerOpen: false,
  outbox: [],
  requestError: null,
  refusal: null,
  requestCount: 0,
};

/** @type {((previous: State) => void)[]} */
const listeners = [];

/** @param {(previous: State) => void} listener */
export function subscribe(listener) {
  listeners.push(listener);
}

/** @param {Partial<State>} changes */
export function setState(changes) {
  const previous = state;
  if (Object.entries(changes).every(([key, value]) => previous[/** @type {keyof State} */ (key)] === value)) return;
  state = { ...state, ...changes };
  for (const listener of listeners) listener(previous);
}

/** Return the cards with the outbox's edits applied, which is how the person sees them. */
export function getCards() {
  /** @type {Map<string, Card & { isSaving?: boolean }>} */
  const cards = new Map(state.cards.map((card) => [card.id, card]));
  /** @type {(id: string, changes: Partial<Card>) => void} */
  const overlay = (id, changes) => {
    const card = cards.get(id);
    if (card) cards.set(id, { ...card, ...changes, is_suspect: false, isSaving: true });
  };
  for (const { edit } of state.outbox) {
    if (edit.action === "label") for (const { id, label } of edit.labels) overlay(id, { label, is_skipped: false });
    if (edit.action === "skip") for (const id of edit.ids) overlay(id, { is_skipped: true });
    if (edit.action === "keep") for (const id of edit.ids) overlay(id, {});
  }
  return [...cards.values()];
}

/** Return the selected cards or, without a selection, the card at the cursor. */
export function getTargetCards() {
  return getCards().filter((card, index) =>
    state.selectedIds.size ? state.selectedIds.has(card.id) : index === state.cursor,
  );
}

/** Return the class names, including those that edits in the outbox create. */
export function getClassNames() {
  const pendingNames = state.outbox.flatMap(({ edit }) => {
    if (edit.action === "label") return edit.labels.flatMap(({ label }) => label ?? []);
    if (edit.action === "rename-class") return edit.new_name;
    return edit.action === "add-class" ? edit.name : [];
  });
  return [...new Set([...(state.summary?.classes ?? []).map(({ name }) => name), ...pendingNames])];
}

/** Return true if `digit` selects a prediction. A digit that begins a class name is always text. @param {string} digit */
export const isShortcutDigit = (digit) => /^[123]$/.test(digit) && !getClassNames().some((name) => name[0] === digit);

/** @param {Card} card */
export const isAnswered = (card) => (card.label === null ? card.is_skipped : !card.is_suspect);

/** Count the distinct photos that have features, exact or not. @param {Summary} summary */
export const countEmbeddedPhotos = (summary) =>
  summary.labelled_count + summary.predicted_count + summary.unknown_count;

/** List the views of the sidebar, which has no entry for a search. @returns {View[]} */
export const listViews = () => [
  { kind: "suggested" },
  { kind: "unknown" },
  { kind: "suspects" },
  { kind: "audit" },
  ...(state.summary?.classes ?? []).map(({ name }) => /** @type {View} */ ({ kind: "class", name })),
];

/** @param {View} view */
export const isCurrentView = (view) => view.kind === state.view.kind && view.name === state.view.name;
