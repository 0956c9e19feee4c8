// @ts-check
// The audit's panel: its start button, its progress, and the choice of an error rate.

/** @import { AuditSummary, Interval, Summary } from "./types.d.ts" */

import { showConfirmation } from "./dialogs.js";
import { createButton, createElement, getById, renderChildren } from "./dom.js";
import { formatCount, formatInterval, formatNumber, formatPercent } from "./format.js";
import { confirmSort, saveCsv } from "./output.js";
import { state } from "./state.js";
import { loadView, submitEdit } from "./sync.js";

const DEFAULT_SAMPLE_SIZE = 100;
const SAMPLE_SIZES = [30, DEFAULT_SAMPLE_SIZE, 300];

/** @param {(Node | string)[]} children */
const createRow = (...children) => createElement("div", { className: "row" }, ...children);

/** @param {Summary} summary @returns {string | null} */
function getStartObstacle(summary) {
  if (summary.is_embedding) return "An audit can start once every photo is embedded.";
  if (summary.classes.length < 2) return "An audit needs at least two classes.";
  return summary.predicted_count + summary.unknown_count
    ? null
    : "Every photo has a label, so there is nothing to audit.";
}

/** @param {Summary} summary */
function createStartControls(summary) {
  const obstacle = getStartObstacle(summary);
  if (obstacle) return createElement("small", {}, obstacle);
  const options = SAMPLE_SIZES.map((size) =>
    createElement(
      "option",
      { value: String(size), selected: size === DEFAULT_SAMPLE_SIZE },
      formatCount(size, "photo"),
    ),
  );
  const select = document.createElement("select");
  select.ariaLabel = "Sample size";
  select.append(...options);
  const startAudit = () =>
    submitEdit(
      { action: "start-audit", sample_size: Number(select.value) },
      { onSaved: () => loadView({ kind: "audit" }) },
    );
  if (!summary.audit) return createRow(select, createButton("Start the audit", startAudit, "primary"));
  const paragraphs = [
    "The new audit freezes the current predictions and draws a new sample. Your answers so far stay as labels.",
  ];
  const confirmRestart = () =>
    showConfirmation({ title: "Restart the audit?", paragraphs, acceptText: "Restart", onAccept: startAudit });
  return createRow(select, createButton("Restart the audit", confirmRestart));
}

/** @param {AuditSummary} audit @param {Interval} accuracy @param {number} maxErrorRate */
function createResult(audit, accuracy, maxErrorRate) {
  const buttons = audit.options.map((option) => {
    const button = createButton("", () =>
      submitEdit({ action: "set-error-rate", max_error_rate: option.max_error_rate }),
    );
    button.ariaPressed = String(option.max_error_rate === maxErrorRate);
    button.append(
      createElement("strong", {}, `${formatPercent(option.max_error_rate)} wrong`),
      createElement(
        "small",
        {},
        `accepts ${formatNumber(option.accepted_count)} of ${formatNumber(audit.unchecked_count)}`,
      ),
    );
    return button;
  });
  return [
    createElement("h2", {}, `${audit.correct_count} of ${audit.sample_size} predictions were right`),
    createElement(
      "p",
      {},
      `With 95% confidence, ${formatInterval(accuracy)} of the frozen predictions are right. How many errors can you accept?`,
    ),
    createElement("div", { id: "error-rates", role: "group", ariaLabel: "Error rate" }, ...buttons),
    createElement("p", {}, audit.options.find((option) => option.max_error_rate === maxErrorRate)?.explanation ?? ""),
  ];
}

/** @param {Summary} summary */
function createPanel(summary) {
  const { audit } = summary;
  if (!audit) {
    const text =
      "An audit freezes the predictions and draws a random sample for you to check. Afterwards you choose an error rate, " +
      "and see how many predictions can be accepted at it. A larger sample accepts more.";
    const advice = "Some photos are not refined yet. An audit is valid now, but a later one may accept more.";
    return [
      createElement("h2", {}, "Measure the predictions"),
      createElement("p", {}, text),
      summary.approximate_count ? createElement("p", { className: "warning" }, advice) : "",
      createStartControls(summary),
    ];
  }
  const children = audit.accuracy
    ? createResult(audit, audit.accuracy, summary.max_error_rate)
    : [
        createElement("h2", {}, `${audit.answered_count} of ${audit.sample_size} checked`),
        createElement("progress", { max: audit.sample_size, value: audit.answered_count, ariaLabel: "Checked" }),
      ];
  if (audit.later_label_count) {
    const text = `The predictions were frozen ${formatCount(audit.later_label_count, "label")} ago. Restart to audit the current model.`;
    children.push(createElement("p", { className: "warning" }, text));
  }
  const outputButtons = audit.accuracy
    ? [createRow(createButton("Sort at this rate", confirmSort, "primary"), createButton("Save as CSV", saveCsv))]
    : [];
  return [
    ...children,
    createElement("div", { className: "row spread" }, ...outputButtons, createStartControls(summary)),
  ];
}

/** @param {Summary} summary @param {Summary | null} previousSummary */
export function renderAudit(summary, previousSummary) {
  const panel = getById("audit");
  panel.hidden = state.view.kind !== "audit";
  if (panel.hidden) return;
  const isApproximate = !summary.audit && summary.approximate_count > 0;
  const key = [summary.audit, summary.max_error_rate, getStartObstacle(summary), isApproximate];
  renderChildren(panel, key, () => createPanel(summary));
  if (summary.audit?.accuracy && !previousSummary?.audit?.accuracy) getById("scroller").scrollTop = 0;
}
