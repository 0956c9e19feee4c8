// @ts-check
// The dialog in which a class is chosen or named.

import { createColorDot, createElement, getById, getDialog } from "./dom.js";

/**
 * @typedef {object} PickerOptions
 * @property {string} title
 * @property {() => string[]} listNames Called on each keystroke, since classes may change while the dialog is open.
 * @property {(name: string, isNew: boolean) => unknown} onChoose
 * @property {string} [text] The initial text.
 * @property {boolean} [selectsText] Let typing replace the initial text.
 * @property {Node[]} [images]
 * @property {string} [existingHint]
 * @property {string} [newHint]
 * @property {boolean} [prefersNew] List the typed name before the existing names that it begins.
 */

const input = /** @type {HTMLInputElement} */ (getById("picker-input"));
const list = getById("picker-options");
/** @type {PickerOptions} */
let options;
/** @type {{ name: string, isNew: boolean }[]} */
let choices = [];
let highlightedIndex = 0;

/** @param {string} text */
const foldText = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();

/** @param {number} index */
function highlightChoice(index) {
  highlightedIndex = (index + choices.length) % choices.length;
  for (const [itemIndex, item] of [...list.children].entries())
    item.ariaSelected = String(itemIndex === highlightedIndex);
  list.children[highlightedIndex]?.scrollIntoView({ block: "nearest" });
  input.setAttribute("aria-activedescendant", `picker-option-${highlightedIndex}`);
}

export function acceptChoice(index = highlightedIndex) {
  const choice = choices[index];
  if (!choice) return;
  getDialog("picker").close();
  options.onChoose(choice.name, choice.isNew);
}

function renderChoices() {
  const text = input.value.trim();
  const query = foldText(text);
  /** Rank an exact match, then a match up to case and accents, then a prefix, then a substring. @param {string} name */
  const getRank = (name) =>
    [name === text, foldText(name) === query, foldText(name).startsWith(query), true].indexOf(true);
  const matches = options.listNames().filter((name) => foldText(name).includes(query));
  choices = matches.toSorted((a, b) => getRank(a) - getRank(b)).map((name) => ({ name, isNew: false }));
  if (text && !matches.some((name) => getRank(name) < 2)) {
    // A new name precedes substring matches, so that "shirt" does not become "t-shirt". A number is never completed,
    // so that "1" does not become "10".
    const isComplete = options.prefersNew || /^\d+$/.test(text);
    const index = isComplete ? 0 : matches.filter((name) => getRank(name) === 2).length;
    choices.splice(index, 0, { name: text, isNew: true });
  }
  list.replaceChildren(
    ...choices.map(({ name, isNew }, index) =>
      createElement(
        "li",
        { id: `picker-option-${index}`, role: "option", onclick: (event) => event.detail < 2 && acceptChoice(index) },
        createColorDot(name),
        createElement("span", { className: "name" }, name),
        createElement("small", {}, isNew ? (options.newHint ?? "new class") : (options.existingHint ?? "")),
      ),
    ),
  );
  getById("picker-accept").toggleAttribute("disabled", !choices.length);
  highlightChoice(0);
}

/** @param {PickerOptions} pickerOptions */
export function openPicker(pickerOptions) {
  options = pickerOptions;
  getById("picker-title").textContent = options.title;
  getById("picker-images").replaceChildren(...(options.images ?? []));
  input.value = options.text ?? "";
  getDialog("picker").showModal();
  renderChoices();
  if (options.selectsText) input.select();
}

input.addEventListener("input", renderChoices);
input.addEventListener("keydown", (event) => {
  if (event.isComposing) return;
  if (event.key === "ArrowDown") highlightChoice(highlightedIndex + 1);
  else if (event.key === "ArrowUp") highlightChoice(highlightedIndex - 1);
  else if (event.key !== "Enter") return;
  else if (!event.repeat) acceptChoice();
  event.preventDefault();
});
getById("picker-accept").addEventListener("click", () => acceptChoice());
