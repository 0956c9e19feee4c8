// @ts-check
// The sidebar: embedding progress, and links to the views and the classes.

/** @import { Summary, View } from "./types.d.ts" */

import { createColorDot, createElement, getById, renderChildren, setText } from "./dom.js";
import { formatCount, formatInterval, formatNumber } from "./format.js";
import { formatSearchTitle } from "./search.js";
import { countEmbeddedPhotos, isCurrentView, listViews } from "./state.js";
import { navigate } from "./sync.js";

const VIEW_TITLES = {
  suggested: "To label",
  unknown: "Unknown",
  suspects: "Suspect labels",
  audit: "Audit",
  class: "",
};

/** @param {View} view */
export const getViewTitle = (view) =>
  view.kind === "search" ? formatSearchTitle(view) : (view.name ?? VIEW_TITLES[view.kind]);

/** @param {View} view @param {Summary} summary */
function formatViewCount(view, { classes, audit, unknown_count: unknownCount, suspect_count: suspectCount }) {
  const row = classes.find(({ name }) => name === view.name);
  if (row) return `${formatNumber(row.labelled_count)} + ${formatNumber(row.predicted_count)}`;
  if (view.kind === "unknown" && unknownCount) return formatNumber(unknownCount);
  if (view.kind === "suspects" && suspectCount) return formatNumber(suspectCount);
  if (view.kind !== "audit" || !audit) return "";
  return audit.accuracy ? formatInterval(audit.accuracy) : `${audit.answered_count} of ${audit.sample_size}`;
}

/** Buttons are reused, so that the focused one keeps the focus. @param {HTMLElement} list @param {View[]} views @param {Summary} summary */
function renderViewList(list, views, summary) {
  while (list.children.length > views.length) list.lastChild?.remove();
  for (const [index, view] of views.entries()) {
    const button = /** @type {HTMLElement} */ (list.children[index] ?? list.appendChild(createElement("button")));
    const count = formatViewCount(view, summary);
    const wasCurrent = button.ariaCurrent === "true";
    button.onclick = () => navigate(view);
    button.ariaCurrent = String(isCurrentView(view));
    button.title = view.name === undefined ? "" : `${view.name}: ${count.replace(" +", " labelled,")} predicted`;
    renderChildren(button, [view, count], () => [
      view.name === undefined ? "" : createColorDot(view.name),
      createElement("span", { className: "name" }, getViewTitle(view)),
      createElement("span", { className: "detail" }, count),
    ]);
    if (isCurrentView(view) && !wasCurrent) button.scrollIntoView({ block: "nearest", inline: "nearest" });
  }
}

/** Show how many photos are embedded and, once all are, how many have exact features. @param {Summary} summary */
function renderProgress(summary) {
  const photoCount = countEmbeddedPhotos(summary);
  const [verb, value, max] = summary.is_embedding
    ? ["Embedded", summary.read_count, summary.file_count]
    : ["Refined", photoCount - summary.approximate_count, photoCount];
  getById("embedding").hidden = !summary.is_embedding && !summary.approximate_count;
  Object.assign(getById("embedding-progress"), { max: max || 1, value });
  setText("embedding-text", `${verb} ${formatNumber(value)} of ${formatNumber(max)}`);
  getById("refinement-note").hidden = !summary.approximate_count;
}

/** @param {Summary} summary */
export function renderSidebar(summary) {
  const unreadable = summary.unreadable_count ? `, ${formatNumber(summary.unreadable_count)} unreadable` : "";
  document.title = `${summary.collection_name} · kshot label`;
  setText("collection-name", summary.collection_name);
  setText("collection-size", formatCount(summary.file_count, "photo") + unreadable);
  renderProgress(summary);
  const views = listViews();
  renderViewList(
    getById("views"),
    views.filter(({ kind }) => kind !== "class"),
    summary,
  );
  renderViewList(
    getById("classes"),
    views.filter(({ kind }) => kind === "class"),
    summary,
  );
  getById("sort").toggleAttribute("disabled", summary.classes.length < 2);
}
