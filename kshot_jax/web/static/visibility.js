// @ts-check
// Records which photos the person has seen. Only those can be labelled.

import { setState, state } from "./state.js";

// Longer than a double click or a repeated key press takes, and shorter than recognizing a photo and reacting to it.
const MIN_DISPLAY_MS = 350;
const MIN_VISIBLE_FRACTION = 0.5;
const IMAGE_RETRY_MS = 2000;

/** @type {WeakMap<Element, number>} */
const timers = new WeakMap();

const observer = new IntersectionObserver(
  (entries) => {
    for (const { target, intersectionRatio } of entries) {
      clearTimeout(timers.get(target));
      if (intersectionRatio < MIN_VISIBLE_FRACTION) continue;
      timers.set(
        target,
        setTimeout(() => markAsSeen(/** @type {HTMLElement} */ (target)), MIN_DISPLAY_MS),
      );
    }
  },
  { threshold: MIN_VISIBLE_FRACTION },
);

/** @param {HTMLElement} element */
function markAsSeen(element) {
  observer.unobserve(element);
  const id = element.dataset.photoId ?? "";
  if (element.isConnected && !state.seenIds.has(id)) setState({ seenIds: new Set([...state.seenIds, id]) });
}

/**
 * Mark the photo `id` as seen once `element` has been on screen for MIN_DISPLAY_MS. An image must have loaded first.
 * @template {HTMLElement} E @param {E} element @param {string} id
 */
export function trackVisibility(element, id) {
  element.dataset.photoId = id;
  if (element instanceof HTMLImageElement) {
    element.addEventListener("load", () => observer.observe(element));
    // Setting the source again repeats the request.
    const retryLoad = () => element.isConnected && element.setAttribute("src", element.src);
    element.addEventListener("error", () => setTimeout(retryLoad, IMAGE_RETRY_MS));
  } else observer.observe(element);
  return element;
}
