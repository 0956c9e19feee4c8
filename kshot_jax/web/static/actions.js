// @ts-check
// What a key or a button does to the cards and the classes.

/** @import { Card, Edit, Group } from "./types.d.ts" */

import { getImageUrl } from "./api.js";
import { showConfirmation } from "./dialogs.js";
import { createElement, showToast } from "./dom.js";
import { formatCount } from "./format.js";
import { openPicker } from "./picker.js";
import { getCards, getClassNames, isAnswered, isCurrentView, listViews, setState, state } from "./state.js";
import { loadView, navigate, refreshCards, submitEdit } from "./sync.js";
import { trackVisibility } from "./visibility.js";

const MAX_PICKER_IMAGES = 12;

/** Move the cursor, and add the cards on the way to the selection if `extendsSelection`. @param {number} index */
export function moveCursor(index, extendsSelection = false) {
  const cursor = Math.max(0, Math.min(index, state.cards.length - 1));
  const range = state.cards.slice(Math.min(state.cursor, cursor), Math.max(state.cursor, cursor) + 1);
  const addedIds = new Set(extendsSelection ? range.map(({ id }) => id) : []);
  setState({ cursor, selectedIds: state.selectedIds.union(addedIds) });
}

export function toggleSelection() {
  const card = state.cards[state.cursor];
  if (card) setState({ selectedIds: state.selectedIds.symmetricDifference(new Set([card.id])) });
}

/** @param {Card[]} cards */
export function selectCards(cards) {
  setState({ selectedIds: new Set(cards.map(({ id }) => id)) });
}

/**
 * Submit the edit that `createEdit` makes of the seen `cards`. Several cards that have not been seen stay selected,
 * and the cursor moves to them; otherwise it moves to the next unanswered card.
 * @param {Card[]} cards @param {(cards: Card[]) => Edit} createEdit
 */
function answerCards(cards, createEdit) {
  const seenCards = cards.filter(({ id }) => state.seenIds.has(id));
  const unseenCards = cards.filter(({ id }) => !state.seenIds.has(id));
  if (seenCards.length) submitEdit(createEdit(seenCards));
  if (cards.length > 1 || !unseenCards.length) selectCards(unseenCards);
  if (unseenCards.length) {
    const subject = formatCount(unseenCards.length, "photo");
    showToast(
      cards.length > 1
        ? `Still selected: ${subject} that you had not seen yet.`
        : "Not labelled: that photo was not on screen yet.",
      3,
    );
    const index = state.cards.findIndex(({ id }) => id === unseenCards[0].id);
    if (index >= 0) moveCursor(index);
    if (cards.length > 1) document.querySelector(".card.current")?.scrollIntoView({ block: "start" });
    return;
  }
  const openIndices = getCards().flatMap((card, index) => (isAnswered(card) ? [] : index));
  moveCursor(openIndices.find((index) => index >= state.cursor) ?? openIndices[0] ?? state.cursor);
}

/** Label each card with `getName(card)`, unless that is undefined. @param {Card[]} cards @param {(card: Card) => string | undefined} getName */
export function labelCards(cards, getName, createsClass = false) {
  const changedCards = cards.filter((card) => ![undefined, card.label].includes(getName(card)));
  answerCards(changedCards, (seenCards) => ({
    action: "label",
    labels: seenCards.map((card) => ({ id: card.id, seen_label: card.label, label: getName(card) ?? null })),
    creates_class: createsClass,
  }));
}

/** Accept the top prediction of each card that has no label, or a suspect one. @param {Card[]} cards */
export function confirmPredictions(cards) {
  const openCards = cards.filter((card) => card.label === null || card.is_suspect);
  if (openCards.length && !openCards.some((card) => card.predictions.length)) promptForLabel(openCards);
  else labelCards(openCards, (card) => card.predictions[0]?.name);
}

/** @param {Card[]} cards */
export function promptForLabel(cards, text = "") {
  if (!cards.length) return;
  const predictedNames = cards[0].predictions.map(({ name }) => name);
  const images = cards
    .filter((card) => card.has_image)
    .slice(0, MAX_PICKER_IMAGES)
    .map((card) => trackVisibility(createElement("img", { src: getImageUrl(card), alt: "" }), card.id));
  openPicker({
    title: `Label ${formatCount(cards.length, "photo")} as`,
    text: text || state.view.text,
    selectsText: !text,
    images,
    listNames: () => [...new Set([...predictedNames, ...getClassNames()])],
    onChoose: (name, isNew) => {
      // Typing a name for one photo shows that the person has seen it.
      if (cards.length === 1) setState({ seenIds: new Set([...state.seenIds, cards[0].id]) });
      labelCards(cards, () => name, isNew);
    },
  });
}

/** Name the unanswered photos of `group` in one step. @param {Group | undefined} group */
export function promptForGroupLabel(group) {
  promptForLabel(getCards().filter((card) => group?.ids.includes(card.id) && !isAnswered(card)));
}

/** Skip unlabelled photos or, in the view of suspect labels, keep those labels. @param {Card[]} cards */
export function skipCards(cards) {
  const isReview = state.view.kind === "suspects";
  answerCards(
    cards.filter((card) => !isAnswered(card) && card.is_suspect === isReview),
    (seenCards) => ({ action: isReview ? "keep" : "skip", ids: seenCards.map(({ id }) => id) }),
  );
}

/** @param {Card[]} cards */
export function removeLabels(cards) {
  const labels = cards.flatMap(({ id, label }) => (label === null ? [] : { id, seen_label: label, label: null }));
  if (labels.length) submitEdit({ action: "label", labels, creates_class: false });
  selectCards([]);
}

export function undoEdit() {
  if (!state.summary?.undo_description && !state.outbox.length) return;
  submitEdit(
    { action: "undo" },
    {
      onSaved: ({ ids, class_name: name }) => {
        showToast("Undone.", 1.5);
        if (ids.length && state.view.kind !== "audit") return refreshCards(ids);
        return loadView(name !== null && state.view.kind === "class" ? { ...state.view, name } : state.view);
      },
    },
  );
}

export function promptForNewClass() {
  openPicker({
    title: "Name a class",
    listNames: getClassNames,
    existingHint: "show",
    prefersNew: true,
    onChoose: (name) =>
      submitEdit(
        { action: "add-class", name },
        {
          onSaved: (response) => loadView({ kind: "class", name: response.class_name ?? name, isConfidentFirst: true }),
        },
      ),
  });
}

/** Rename the class `name`. The server refuses a merge that the person has not confirmed. @param {string} name @param {string} newName */
function renameClass(name, newName, allowsMerge = false) {
  submitEdit(
    { action: "rename-class", name, new_name: newName, allows_merge: allowsMerge },
    {
      onSaved: (response) =>
        loadView(state.view.name === name ? { ...state.view, name: response.class_name ?? newName } : state.view),
      onMergeRequired: (target) => confirmMerge(name, target),
    },
  );
}

/** @param {string} name */
const formatLabelCount = (name) =>
  formatCount(state.summary?.classes.find((row) => row.name === name)?.labelled_count ?? 0, "label");

/** @param {string} name @param {string} target */
export function confirmMerge(name, target) {
  showConfirmation({
    title: `Merge “${name}” into “${target}”?`,
    paragraphs: [
      `“${name}” has ${formatLabelCount(name)} and “${target}” has ${formatLabelCount(target)}. They become one class, “${target}”.`,
    ],
    acceptText: "Merge",
    onAccept: () => renameClass(name, target, true),
  });
}

export function promptForRename() {
  const { name } = state.view;
  if (name === undefined) return;
  openPicker({
    title: `Rename or merge “${name}”`,
    text: name,
    listNames: () => getClassNames().filter((other) => other !== name),
    existingHint: "merge into it",
    newHint: "rename",
    selectsText: true,
    prefersNew: true,
    onChoose: (newName) => renameClass(name, newName),
  });
}

export function confirmClassRemoval() {
  const { name } = state.view;
  if (name === undefined) return;
  showConfirmation({
    title: `Remove “${name}”?`,
    paragraphs: [
      `The class and its ${formatLabelCount(name)} are removed from the model. The photos stay, and Undo restores the labels.`,
    ],
    acceptText: "Remove",
    onAccept: () => submitEdit({ action: "remove-class", name }),
  });
}

/** @param {number} offset */
export function navigateBy(offset) {
  navigate(() => {
    const views = listViews();
    const index = views.findIndex(isCurrentView);
    return views[index < 0 ? 0 : (index + offset + views.length) % views.length];
  });
}
