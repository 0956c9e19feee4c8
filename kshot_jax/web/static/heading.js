// @ts-check
// The text and the buttons around the grid: the view's title, its notices, and the save status.

/** @import { Summary } from "./types.d.ts" */

import { confirmMerge, promptForNewClass } from "./actions.js";
import { createButton, createElement, getById, renderChildren, setText } from "./dom.js";
import { formatCount } from "./format.js";
import { listSearchHints } from "./search.js";
import { getViewTitle } from "./sidebar.js";
import { setState, state } from "./state.js";

const SUBTITLES = {
  suggested: "These photos improve the model most. Confirm a prediction, or type the right class.",
  unknown: "These fit no class. Skip any photo that does not belong in its group, then name the group.",
  suspects: "The other labels suggest another class for these. Confirm it, or keep your label.",
  audit: "Confirm or correct each photo of a random sample. A skipped photo counts as wrong.",
  class: "Predictions come first, and then your labels.",
  search: "Unlabelled photos, the best match first. Select the right ones and type their class.",
};
const EMPTY_TEXTS = {
  suggested: "Every photo is labelled or skipped.",
  unknown: "No photo is unknown.",
  suspects: "No label looks wrong.",
  audit: "",
  class: "No photo looks like this class yet. Label one, and similar photos will follow.",
  search: "No unlabelled photo is left to search.",
};

/** @typedef {{ text: string, buttonText?: string, onClick?: () => unknown }} Notice */

/** @param {HTMLElement} parent @param {Notice[]} notices */
function renderNotices(parent, notices) {
  renderChildren(parent, notices, () =>
    notices.map(({ text, buttonText = "", onClick }) =>
      createElement(
        "p",
        { className: "notice" },
        createElement("span", {}, text),
        onClick ? createButton(buttonText, onClick) : "",
      ),
    ),
  );
}

/** @param {Summary} summary @returns {Notice[]} */
function listHints(summary) {
  if (state.view.kind === "search") return listSearchHints(summary);
  if (state.view.kind === "suspects") {
    return summary.duplicate_classes.map(([first, second]) => ({
      text: `“${first}” and “${second}” seem to be one class.`,
      buttonText: "Merge them",
      onClick: () => confirmMerge(second, first),
    }));
  }
  if (state.view.kind !== "suggested" || summary.classes.length > 1) return [];
  const text = "Type what the marked photo shows, and press Enter.";
  if (!summary.uses_names) return [{ text }];
  return [
    {
      text: `${text} If you know your classes, name them: a name alone finds its photos.`,
      buttonText: "Name a class",
      onClick: promptForNewClass,
    },
  ];
}

/** @param {Summary} summary */
function getEmptyText(summary) {
  if (summary.is_embedding && state.view.kind !== "audit") return "Embedding the photos…";
  const needsAnalysis = state.view.kind === "unknown" || state.view.kind === "suspects";
  return state.hasMore || (needsAnalysis && !summary.is_analyzed) ? "Loading…" : EMPTY_TEXTS[state.view.kind];
}

/** @param {Summary} summary */
export function renderHeading(summary) {
  const { view } = state;
  setText("title", getViewTitle(view));
  setText("subtitle", SUBTITLES[view.kind]);
  for (const id of ["order", "rename", "remove"]) getById(id).hidden = view.kind !== "class";
  setText("order", view.isConfidentFirst ? "Show least sure first" : "Show surest first");
  getById("undo").toggleAttribute("disabled", !summary.undo_description);
  getById("undo").title = summary.undo_description ? `Undo ${summary.undo_description} (Ctrl+Z)` : "";
  setText("empty", state.cards.length ? "" : getEmptyText(summary));
  getById("more").hidden = !state.hasMore || !state.cards.length;
  setText("more", view.kind === "suggested" ? "Other photos" : "More photos");
  renderNotices(getById("hints"), listHints(summary));
}

export function renderStatus() {
  const { outbox, requestError, refusal, summary } = state;
  const unsaved = `${formatCount(outbox.length, "change")} not saved`;
  /** @type {Notice[]} */
  const errors = (summary?.errors ?? []).map((text) => ({ text }));
  if (refusal) errors.push({ text: refusal, buttonText: "Dismiss", onClick: () => setState({ refusal: null }) });
  if (requestError && outbox.length) {
    errors.push({
      text: `${requestError} ${unsaved} yet; retrying.`,
      buttonText: "Discard",
      onClick: () => setState({ outbox: [] }),
    });
  } else if (requestError) errors.push({ text: requestError });
  renderNotices(getById("errors"), errors);

  let status = summary ? `Every label is saved · ${summary.model_name}` : "";
  if (outbox.length) status = requestError ? unsaved : "Saving…";
  else if (refusal) status = "A change was not saved";
  setText("save-status", status);
  getById("save-status").classList.toggle("warning", Boolean(refusal || (requestError && outbox.length)));
  document.body.ariaBusy = String(state.requestCount > 0 || !summary);
}
