// @ts-check
// DOM helpers. Class names and paths reach the page only as text nodes, never as markup.

import { getClassNames } from "./state.js";

const GOLDEN_ANGLE = 137.508;

/** @param {string} id */
export const getById = (id) => /** @type {HTMLElement} */ (document.getElementById(id));
/** @param {string} id */
export const getDialog = (id) => /** @type {HTMLDialogElement} */ (getById(id));

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag @param {Partial<HTMLElementTagNameMap[Tag]>} properties @param {(Node | string)[]} children
 */
export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** @param {string} text @param {() => unknown} onClick */
export const createButton = (text, onClick, className = "") =>
  createElement("button", { type: "button", className, onclick: () => onClick() }, text);

/** Set an element's text if it differs, since screen readers announce every write to a status element. @param {string} id @param {string} text */
export function setText(id, text) {
  if (getById(id).textContent !== text) getById(id).textContent = text;
}

/** @type {WeakMap<Element, string>} */
const renderedKeys = new WeakMap();

/**
 * Replace the children of `parent` only if `key` has changed, so that a poll does not drop the focus or a click.
 * @param {Element} parent @param {unknown} key @param {() => (Node | string)[]} createChildren
 */
export function renderChildren(parent, key, createChildren) {
  const serializedKey = JSON.stringify(key);
  if (renderedKeys.get(parent) === serializedKey) return;
  renderedKeys.set(parent, serializedKey);
  parent.replaceChildren(...createChildren());
}

/** @type {(string | undefined)[]} The class that holds each color. A removed class frees its color. */
const colorOwners = [];

/** Create a class's color marker. No two classes share a color, and a class keeps its own. @param {string} name */
export function createColorDot(name) {
  const dot = createElement("i", { className: "dot" });
  if (!colorOwners.includes(name)) {
    const names = getClassNames();
    if (!names.includes(name)) return dot;
    const freeIndex = colorOwners.findIndex((owner) => !names.includes(owner ?? ""));
    colorOwners[freeIndex < 0 ? colorOwners.length : freeIndex] = name;
  }
  const index = colorOwners.indexOf(name);
  dot.style.background = `oklch(${[66, 78, 54][index % 3]}% 0.16 ${(25 + index * GOLDEN_ANGLE) % 360})`;
  return dot;
}

let toastTimer = 0;

/** @param {string} message */
export function showToast(message, durationSeconds = 4) {
  getById("toast").textContent = message;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => getById("toast").replaceChildren(), 1000 * durationSeconds);
}
