// @ts-check
// Sort and Save CSV. Both say what their result is based on, and ask before giving a partial one.

/** @import { Summary } from "./types.d.ts" */

import { fetchCsv, requestSort } from "./api.js";
import { showConfirmation } from "./dialogs.js";
import { createElement, showToast } from "./dom.js";
import { formatCount, formatNumber } from "./format.js";
import { countEmbeddedPhotos, state } from "./state.js";
import { waitUntilSaved } from "./sync.js";

/** @param {Summary} summary */
function describeAcceptance({ audit, max_error_rate: maxErrorRate }) {
  const option = audit?.options.find((option) => option.max_error_rate === maxErrorRate);
  if (option) return `From the audit: ${option.explanation}`;
  const reason = audit
    ? `The audit is unfinished (${audit.answered_count} of ${audit.sample_size})`
    : "There is no audit";
  return `${reason}, so predictions are accepted on the model's own confidence, with no guarantee.`;
}

/** @param {Summary} summary */
function describeOmissions(summary) {
  const omissions = [];
  if (summary.is_embedding) {
    const embeddedCount = countEmbeddedPhotos(summary);
    const progress = `${formatNumber(embeddedCount)} of ${formatCount(summary.file_count, "photo")}`;
    omissions.push(`Only ${progress} are embedded so far. The others will be left out.`);
  }
  // A finished audit has measured its frozen predictions, whatever features they came from.
  if (summary.approximate_count && !summary.audit?.accuracy) {
    const photos = formatCount(summary.approximate_count, "photo");
    omissions.push(`Still to be refined: ${photos}, whose predictions are approximate until then.`);
  }
  if (summary.unreadable_count) {
    omissions.push(`${formatCount(summary.unreadable_count, "file")} cannot be read, and will be left out.`);
  }
  return omissions;
}

/** Return the summary once every edit is saved, or show why not and return null. */
async function getSavedSummary() {
  if (await waitUntilSaved()) return state.summary;
  showConfirmation({ title: "Some labels are not saved yet", paragraphs: [state.requestError ?? ""] });
  return null;
}

export async function confirmSort() {
  const summary = await getSavedSummary();
  if (!summary) return;
  showConfirmation({
    title: "Sort into folders",
    paragraphs: [
      `The photos are copied into ${summary.output_directory}, with a folder for each class. Doubtful and unknown photos are set apart.`,
      describeAcceptance(summary),
      ...describeOmissions(summary),
    ],
    acceptText: summary.is_embedding ? "Sort the embedded photos" : "Sort",
    onAccept: async () => {
      showToast("Sorting…", 3600);
      const result = await requestSort(summary.is_embedding).then(
        (message) => ({ title: "Sorted", paragraphs: message.split("\n") }),
        (error) => ({ title: "The photos were not sorted", paragraphs: [error.message] }),
      );
      showToast("");
      showConfirmation(result);
    },
  });
}

export async function saveCsv() {
  const summary = await getSavedSummary();
  if (!summary) return;
  const fileName = summary.is_embedding ? "labels-partial.csv" : "labels.csv";
  const downloadCsv = () =>
    fetchCsv(summary.is_embedding).then(
      (blob) => {
        createElement("a", { href: URL.createObjectURL(blob), download: fileName }).click();
        showToast(`Saved ${fileName}. ${describeAcceptance(summary)}`, 8);
      },
      (error) => showConfirmation({ title: "The CSV was not saved", paragraphs: [error.message] }),
    );
  const paragraphs = describeOmissions(summary);
  if (!paragraphs.length) return downloadCsv();
  showConfirmation({ title: "Save a partial CSV?", paragraphs, acceptText: "Save anyway", onAccept: downloadCsv });
}
