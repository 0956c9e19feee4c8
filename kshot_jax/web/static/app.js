// @ts-check
// The entry point: renders the state whenever it changes, and connects the buttons and the keyboard.

import { renderAccuracy } from "./accuracy.js";
import * as actions from "./actions.js";
import { renderAudit } from "./audit.js";
import { getById, getDialog } from "./dom.js";
import { focusCurrentCard, renderGrid } from "./grid.js";
import { renderHeading, renderStatus } from "./heading.js";
import { commitPendingDigit, handleKeyDown } from "./keyboard.js";
import { confirmSort, saveCsv } from "./output.js";
import { renderSearchInput, searchSimilarPhotos } from "./search.js";
import { renderSidebar } from "./sidebar.js";
import { getTargetCards, state, subscribe } from "./state.js";
import { loadMoreCards, navigate, parseHash, poll } from "./sync.js";
import { renderViewer } from "./viewer.js";

subscribe((previous) => {
  renderStatus();
  const { summary } = state;
  if (!summary) return;
  if (summary !== previous.summary) {
    renderSidebar(summary);
    renderAccuracy(summary);
    renderHeading(summary);
    renderSearchInput(summary, previous);
    renderAudit(summary, previous.summary);
  }
  renderViewer();
  renderGrid(previous);
});

const CLICK_HANDLERS = {
  "add-class": actions.promptForNewClass,
  order: () => navigate({ ...state.view, isConfidentFirst: !state.view.isConfidentFirst }),
  rename: actions.promptForRename,
  remove: actions.confirmClassRemoval,
  undo: actions.undoEdit,
  more: loadMoreCards,
  sort: confirmSort,
  "save-csv": saveCsv,
  "confirm-selected": () => actions.confirmPredictions(getTargetCards()),
  "label-selected": () => actions.promptForLabel(getTargetCards()),
  "unlabel-selected": () => actions.removeLabels(getTargetCards()),
  "search-selected": () => searchSimilarPhotos(getTargetCards()),
  "search-viewed": () => searchSimilarPhotos(state.cards.slice(state.cursor, state.cursor + 1)),
  deselect: () => actions.selectCards([]),
  "show-help": () => getDialog("help").showModal(),
};
for (const [id, handler] of Object.entries(CLICK_HANDLERS)) {
  getById(id).addEventListener("click", () => state.summary && handler());
}

// A button returns the focus to the grid when it has acted, so that Enter confirms a prediction and does not repeat it.
document.addEventListener("click", (event) => {
  if (event.composedPath().some((node) => node instanceof HTMLButtonElement)) focusCurrentCard();
});
document.addEventListener("close", focusCurrentCard, { capture: true });
document.addEventListener("keydown", handleKeyDown);
document.addEventListener("pointerdown", commitPendingDigit);
addEventListener("popstate", () => navigate(parseHash));
addEventListener("beforeunload", (event) => state.outbox.length && event.preventDefault());
poll();
