// @ts-check
// The confirmation dialog, and the behavior that all dialogs share.

import { createButton, createElement, getById, getDialog } from "./dom.js";

/** @type {(() => unknown) | undefined} */
let onAccept;

/**
 * Show a question with an accept button and a Cancel button. Without `onAccept`, show a message with an OK button.
 * @param {{ title: string, paragraphs: string[], acceptText?: string, onAccept?: () => unknown }} options
 */
export function showConfirmation(options) {
  onAccept = options.onAccept;
  getById("confirmation-title").textContent = options.title;
  getById("confirmation-text").replaceChildren(...options.paragraphs.map((text) => createElement("p", {}, text)));
  getById("confirmation-accept").textContent = options.acceptText ?? "OK";
  getById("confirmation-cancel").hidden = !onAccept;
  getDialog("confirmation").showModal();
}

getById("confirmation-accept").addEventListener("click", () => {
  getDialog("confirmation").close();
  onAccept?.();
});

for (const dialog of document.querySelectorAll("dialog")) {
  const closeButton = createButton("×", () => dialog.close(), "quiet close");
  closeButton.ariaLabel = "Close";
  dialog.append(closeButton);
  for (const button of dialog.querySelectorAll(".cancel")) button.addEventListener("click", () => dialog.close());
  // The content fills the dialog, so only the backdrop has the dialog as its target. The second click of the double
  // click that opened it is ignored.
  dialog.addEventListener("click", (event) => event.target === dialog && event.detail < 2 && dialog.close());
}
