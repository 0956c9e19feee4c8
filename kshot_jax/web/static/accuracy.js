// @ts-check
// The accuracy interval, its plot against the number of labels, and the recommended next step.

/** @import { AccuracyPoint, Summary } from "./types.d.ts" */

import { createButton, getById, renderChildren, setText } from "./dom.js";
import { formatCount, formatInterval, formatNumber } from "./format.js";
import { confirmSort } from "./output.js";
import { countEmbeddedPhotos } from "./state.js";
import { navigate } from "./sync.js";

/** @param {Summary} summary */
function createNextStepButton({ next_step: nextStep, audit }) {
  if (nextStep === "label") return createButton("Label more photos", () => navigate({ kind: "suggested" }));
  if (nextStep === "unknown") return createButton("Look at a possible new class", () => navigate({ kind: "unknown" }));
  if (nextStep === "sort") return createButton("Sort the collection", confirmSort);
  return createButton(audit && !audit.accuracy ? "Finish the audit" : "Audit the predictions", () =>
    navigate({ kind: "audit" }),
  );
}

/** Plot in a 100 x 100 view box, with accuracy from 0 to 1 on the y axis. @param {AccuracyPoint[]} history */
function renderPlot(history) {
  const first = history[0];
  const last = history[history.length - 1];
  /** @param {"estimate" | "lower" | "upper"} field */
  const listPoints = (field) => {
    if (history.length === 1) return [0, 100].map((x) => `${x},${100 * (1 - first[field])}`);
    const range = last.label_count - first.label_count;
    return history.map(
      (point) => `${(100 * (point.label_count - first.label_count)) / range},${100 * (1 - point[field])}`,
    );
  };
  getById("plot-band").setAttribute("points", [...listPoints("upper"), ...listPoints("lower").toReversed()].join(" "));
  getById("plot-line").setAttribute("points", listPoints("estimate").join(" "));
  setText("plot-start", history.length > 1 ? formatNumber(first.label_count) : "");
  setText("plot-end", formatCount(last.label_count, "label"));
}

/** @param {Summary} summary */
export function renderAccuracy(summary) {
  const { accuracy, accuracy_history: history } = summary;
  const photoCount = countEmbeddedPhotos(summary);
  const scope = `${summary.is_embedding ? "the first" : "all"} ${formatCount(photoCount, "photo")}`;
  const counts = [
    `${formatNumber(summary.labelled_count)}\u00a0labelled`,
    `${formatNumber(summary.predicted_count)}\u00a0predicted`,
    `${formatNumber(summary.unknown_count)}\u00a0unknown`,
  ];
  let title = accuracy ? `${formatInterval(accuracy)} right` : "No estimate yet";
  if (photoCount && photoCount === summary.labelled_count)
    title = summary.is_embedding ? "No estimate yet" : "All labelled";
  setText("accuracy-interval", title);
  const qualifier = summary.approximate_count ? "Provisional " : "";
  setText(
    "accuracy-detail",
    accuracy ? `${qualifier}90% interval for ${scope}: ${counts.join(", ")}.` : "It appears with the first class.",
  );
  getById("plot").hidden = !accuracy || !history.length;
  if (history.length) renderPlot(history);
  renderChildren(getById("next-step"), [summary.next_step, summary.audit && !summary.audit.accuracy], () => [
    "Next: ",
    createNextStepButton(summary),
  ]);
}
