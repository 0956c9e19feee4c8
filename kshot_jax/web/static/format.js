// @ts-check
// Number formats.

/** @import { Interval } from "./types.d.ts" */

/** @param {number} value */
export const formatNumber = (value) => value.toLocaleString("en");

/** @param {number} fraction */
export const formatPercent = (fraction) => `${Math.round(100 * fraction)}%`;

/** Format a model's probability, which is never shown as certain. @param {number | null} probability */
export const formatProbability = (probability) =>
  probability === null ? "" : formatPercent(Math.min(probability, 0.99));

/** Round outwards, so that the text contains the interval. @param {Interval} interval */
export const formatInterval = ({ lower, upper }) =>
  `${Math.floor(100 * lower + 1e-9)}–${Math.ceil(100 * upper - 1e-9)}%`;

/** @param {number} count @param {string} noun */
export const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
