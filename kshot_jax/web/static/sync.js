// @ts-check
// Keeps the state in step with the server: sends the outbox, polls for changes and loads views.

/** @import { Card, Edit, OutboxEntry, View } from "./types.d.ts" */

import * as api from "./api.js";
import { getById, showToast } from "./dom.js";
import { isAnswered, isCurrentView, listViews, setState, state } from "./state.js";

const POLL_INTERVAL_MS = 750;
const MIN_BATCH_SIZE = 10;
const PAGE_SIZE = 60;
let queue = Promise.resolve();

/**
 * Run `job` after every earlier job, so that responses are applied in the order of their requests.
 * @param {() => Promise<unknown>} job
 */
function enqueue(job, isBackground = false) {
  const weight = isBackground ? 0 : 1;
  setState({ requestCount: state.requestCount + weight });
  queue = queue
    .then(job)
    .then(
      () => (state.outbox.length ? state.requestError : null),
      (error) => {
        if (!(error instanceof api.RequestError)) reportError(error);
        return error.message;
      },
    )
    .then((requestError) => setState({ requestError, requestCount: state.requestCount - weight }));
  return queue;
}

const getShownIds = () => state.cards.map(({ id }) => id);

/** @param {View} view */
export function formatHash({ kind, name, isConfidentFirst, text = "", exampleIds = [] }) {
  if (kind === "search") return `#search/${encodeURIComponent(text.toWellFormed())}/${exampleIds.join(".")}`;
  return `#${kind}${name === undefined ? "" : `/${encodeURIComponent(name)}`}${isConfidentFirst ? "/confident" : ""}`;
}

/** @returns {View} */
export function parseHash() {
  const [kind, encodedText = "", option = ""] = location.hash.slice(1).split("/");
  // Unlike decodeURIComponent, this does not throw on a malformed escape.
  const text = new URLSearchParams(`text=${encodedText}`).get("text") ?? "";
  if (kind === "class" && text) return { kind, name: text, isConfidentFirst: option === "confident" };
  if (kind === "search" && (text || option)) return { kind, text, exampleIds: option.split(".").filter(Boolean) };
  return listViews().find((view) => view.kind === kind) ?? { kind: "suggested" };
}

/** Have `cards` embedded exactly, so that their predictions improve and their labels are saved sooner. @param {Card[]} cards */
function prioritizeCards(cards) {
  const ids = cards.filter((card) => card.is_approximate).map(({ id }) => id);
  // The next poll reports a server that does not respond.
  if (ids.length) api.prioritizePhotos(ids).catch(() => {});
}

/** Replace the cards with those of `view`. @param {View} view @param {string[]} passedIds @returns {Promise<void>} */
export async function loadView(view, passedIds = []) {
  // Batches are small, so that each benefits from the labels before it, and they fill whole rows.
  const columnCount = getComputedStyle(getById("grid")).gridTemplateColumns.split(" ").length;
  const batchSize = columnCount * Math.ceil(MIN_BATCH_SIZE / columnCount);
  const request =
    view.kind === "suggested" ? api.fetchSuggestions(batchSize, passedIds) : api.fetchState(view, [], PAGE_SIZE);
  const response = await request.catch((error) => {
    if (!error.isRefusal || view.kind !== "search") throw error;
    showToast(error.message, 8);
    return null;
  });
  if (!response) return state.summary ? undefined : loadView({ kind: "suggested" });
  const { summary, cards, groups, has_more: hasMore } = response;
  if (!state.summary) api.shareToken(summary.model_id);
  const cursor = Math.max(
    cards.findIndex((card) => !isAnswered(card)),
    0,
  );
  const seenIds = new Set(cards.map(({ id }) => id).filter((id) => state.seenIds.has(id)));
  const selectedIds = new Set();
  setState({ summary, view: { ...view }, viewSummary: summary, cards, groups, hasMore, cursor, selectedIds, seenIds });
  prioritizeCards(cards);
  if (location.hash !== formatHash(view))
    history[location.hash ? "pushState" : "replaceState"](null, "", formatHash(view));
}

/**
 * Update the cards where they are, and append `extraIds` and up to `count` more cards of the view.
 * @param {string[]} extraIds
 */
export async function refreshCards(extraIds = [], count = 0) {
  const shownIds = [...new Set([...getShownIds(), ...extraIds])];
  const { summary, cards, groups, has_more: hasMore } = await api.fetchState(state.view, shownIds, count);
  const ids = cards.map(({ id }) => id);
  const index = ids.indexOf(extraIds[0] ?? state.cards[state.cursor]?.id);
  const cursor = index >= 0 ? index : Math.max(Math.min(state.cursor, cards.length - 1), 0);
  const selectedIds = state.selectedIds.intersection(new Set(ids));
  const viewSummary = state.cards.length ? state.viewSummary : summary;
  setState({ summary, viewSummary, cards, groups: [...state.groups, ...groups], hasMore, cursor, selectedIds });
}

/** Return how many cards the current view may gain without the person asking for more. */
function countFreeSlots() {
  const { kind } = state.view;
  // A photo that is embedded later would follow a search's results, whatever its rank.
  const isBatch = kind === "suggested" || kind === "unknown" || (kind === "search" && state.cards.length > 0);
  return isBatch ? 0 : Math.max(PAGE_SIZE - state.cards.length, 0);
}

/** Send the outbox in order. An entry leaves it only when the server has saved or refused it. */
async function flushOutbox() {
  while (state.outbox.length) {
    const [entry] = state.outbox;
    const result = await api.sendEdit(entry).catch((error) => {
      if (error.isRefusal) return /** @type {api.RequestError} */ (error);
      throw error;
    });
    await refreshCards([], countFreeSlots());
    setState({ outbox: state.outbox.filter((other) => other !== entry), requestError: null });
    if (!(result instanceof api.RequestError)) await entry.onSaved?.(result);
    else if (result.mergeTarget) entry.onMergeRequired?.(result.mergeTarget);
    else setState({ refusal: result.message });
  }
}

/** Load another view if the current one no longer exists, or if its batch has been answered. */
async function advanceView() {
  const { summary, view, cards, hasMore } = state;
  if (!summary || state.outbox.length || document.querySelector("#picker[open]")) return;
  if (view.kind !== "search" && !listViews().some(isCurrentView)) return loadView({ kind: "suggested" });
  if (!cards.every(isAnswered)) return;
  const hasBatch = view.kind === "suggested" || (view.kind === "unknown" && summary.is_analyzed);
  if (hasBatch && hasMore) await loadView(view);
}

async function synchronize() {
  if (!state.summary) return loadView(parseHash());
  await flushOutbox();
  if ((await api.fetchVersion()) !== state.summary.version) await refreshCards([], countFreeSlots());
  await advanceView();
}

/** Queue `edit` with the version that the person saw. @param {Edit} edit @param {Partial<OutboxEntry>} callbacks */
export function submitEdit(edit, callbacks = {}) {
  const entry = { id: crypto.randomUUID(), version: state.summary?.version ?? 0, edit, ...callbacks };
  setState({ outbox: [...state.outbox, entry], refusal: null });
  enqueue(synchronize);
}

/** Send the outbox, and resolve to true if every edit is now saved. */
export async function waitUntilSaved() {
  await enqueue(synchronize);
  return !state.outbox.length;
}

/** @param {View | (() => View)} view A function is called once the earlier requests have finished. */
export function navigate(view) {
  return enqueue(() => loadView(typeof view === "function" ? view() : view));
}

export function loadMoreCards() {
  enqueue(async () => {
    if (state.view.kind === "suggested") return loadView(state.view, getShownIds());
    const cardCount = state.cards.length;
    await refreshCards([], PAGE_SIZE);
    if (state.cards.length > cardCount) setState({ cursor: cardCount });
    prioritizeCards(state.cards.slice(cardCount));
  });
}

export async function poll() {
  if (!document.hidden || state.outbox.length) await enqueue(synchronize, true);
  setTimeout(poll, POLL_INTERVAL_MS);
}
