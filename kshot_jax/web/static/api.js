// @ts-check
// Typed requests to the server. Every URL begins with the server's token.

/** @import { Card, EditResponse, OutboxEntry, StateResponse, View } from "./types.d.ts" */

const REQUEST_TIMEOUT_MS = 60_000;
let basePath = location.pathname;

// The server keeps an undo stack for each client ID. The ID is stored only while the page is unloaded, so it survives
// a reload, but a duplicated tab gets its own.
const clientId = sessionStorage.getItem("clientId") ?? crypto.randomUUID();
addEventListener("pageshow", () => sessionStorage.removeItem("clientId"));
addEventListener("pagehide", () => sessionStorage.setItem("clientId", clientId));

export class RequestError extends Error {
  /** @param {string} message @param {number} status 0 without a response @param {string} [mergeTarget] */
  constructor(message, status, mergeTarget) {
    super(message);
    this.status = status;
    this.mergeTarget = mergeTarget;
  }

  /** True if the server rejected the request's content, so that a retry would fail too. */
  get isRefusal() {
    return this.status === 400 || this.status === 409;
  }
}

/** @param {string} path @param {object} [body] @param {AbortSignal | null} [signal] */
async function sendRequest(path, body, signal = AbortSignal.timeout(REQUEST_TIMEOUT_MS)) {
  const options = body && {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...body, client: clientId }),
  };
  const response = await fetch(`${basePath}api/${path}`, { ...options, signal }).catch(() => null);
  if (!response) {
    throw new RequestError("kshot label is not responding. If it has stopped, run the same command again.", 0);
  }
  if (response.status === 403) {
    throw new RequestError(
      "kshot label was restarted. Open the address that it printed, and this tab reconnects.",
      403,
    );
  }
  if (response.ok) return response;
  const content = await response.json().catch(() => ({ error: `The request failed with status ${response.status}.` }));
  throw new RequestError(content.error, response.status, content.merge_target);
}

/**
 * Fetch the summary, the cards `shownIds`, and up to `count` more cards of `view`.
 * @param {View} view @param {string[]} shownIds @param {number} count
 * @returns {Promise<StateResponse>}
 */
export async function fetchState(view, shownIds, count) {
  const query = new URLSearchParams({
    client: clientId,
    view: view.kind,
    name: view.name ?? "",
    order: view.isConfidentFirst ? "descending" : "ascending",
    text: view.text ?? "",
    examples: (view.exampleIds ?? []).join("."),
    shown: shownIds.join("."),
    count: String(count),
  });
  return (await sendRequest(`state?${query}`)).json();
}

/** @returns {Promise<number>} */
export const fetchVersion = async () => (await (await sendRequest("version")).json()).version;

/** @param {number} count @param {string[]} passedIds @returns {Promise<StateResponse>} */
export const fetchSuggestions = async (count, passedIds) =>
  (await sendRequest("suggestions", { count, passed_ids: passedIds })).json();

/** Ask the server to compute the exact features of these photos before any others. @param {string[]} ids */
export const prioritizePhotos = (ids) => sendRequest("priority", { ids });

/** @param {string} id @returns {Promise<Card[]>} */
export const fetchNearestLabelled = async (id) => (await (await sendRequest(`nearest-labelled/${id}`)).json()).cards;

/** @param {OutboxEntry} entry @returns {Promise<EditResponse>} */
export const sendEdit = async ({ id, version, edit }) => (await sendRequest("edits", { ...edit, id, version })).json();

/** @param {boolean} allowsPartial @returns {Promise<string>} */
export const requestSort = async (allowsPartial) =>
  (await (await sendRequest("sort", { allows_partial: allowsPartial }, null)).json()).message;

/** @param {boolean} allowsPartial */
export const fetchCsv = async (allowsPartial) =>
  (await sendRequest("csv", { allows_partial: allowsPartial }, null)).blob();

/** @param {Card} card @param {"small" | "full"} [size] */
export const getImageUrl = (card, size = "small") => `${basePath}images/${card.id}/${size}`;

/**
 * Send this tab's token to the older tabs of the same model, and adopt the token of any newer tab. A restarted server
 * has a new token, so this is how an older tab reconnects and sends its unsaved edits.
 * @param {string} modelId
 */
export function shareToken(modelId) {
  const channel = new BroadcastChannel(`kshot-label-${modelId}`);
  channel.postMessage(basePath);
  channel.addEventListener("message", ({ data }) => {
    if (!/^\/[\w-]+\/$/.test(data)) return;
    basePath = data;
    history.replaceState(null, "", basePath + location.hash);
  });
}
