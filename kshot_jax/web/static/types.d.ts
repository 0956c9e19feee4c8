// The server's responses, as kshot_jax/web/responses.py declares them, and the client's own types.

export interface Interval {
  estimate: number;
  lower: number;
  upper: number;
}

export interface AccuracyPoint extends Interval {
  label_count: number;
}

export interface ClassSummary {
  name: string;
  labelled_count: number;
  predicted_count: number;
}

export interface AcceptanceOption {
  max_error_rate: number;
  accepted_count: number;
  explanation: string;
}

export interface AuditSummary {
  sample_size: number;
  answered_count: number;
  correct_count: number;
  later_label_count: number;
  unchecked_count: number;
  accuracy: Interval | null;
  options: AcceptanceOption[];
}

export interface Summary {
  version: number;
  collection_name: string;
  model_name: string;
  model_id: string;
  output_directory: string;
  file_count: number;
  read_count: number;
  unreadable_count: number;
  approximate_count: number;
  is_embedding: boolean;
  is_analyzed: boolean;
  uses_names: boolean;
  has_text_search: boolean;
  classes: ClassSummary[];
  labelled_count: number;
  predicted_count: number;
  unknown_count: number;
  suspect_count: number;
  duplicate_classes: [string, string][];
  accuracy: Interval | null;
  accuracy_history: AccuracyPoint[];
  next_step: "label" | "unknown" | "audit" | "sort";
  audit: AuditSummary | null;
  max_error_rate: number;
  undo_description: string | null;
  errors: string[];
}

export interface Prediction {
  name: string;
  probability: number | null;
}

export interface Card {
  id: string;
  path: string;
  has_image: boolean;
  label: string | null;
  predictions: Prediction[];
  is_unknown: boolean;
  is_suspect: boolean;
  is_skipped: boolean;
  is_approximate: boolean;
}

/** Cards that are shown together and may be one new class. `size` also counts the photos that are not shown. */
export interface Group {
  ids: string[];
  size: number;
}

export interface StateResponse {
  summary: Summary;
  cards: Card[];
  groups: Group[];
  has_more: boolean;
}

export interface EditResponse {
  class_name: string | null;
  ids: string[];
}

export interface View {
  kind: "suggested" | "unknown" | "suspects" | "audit" | "class" | "search";
  name?: string;
  isConfidentFirst?: boolean;
  /** A search has a text, example photos or both. */
  text?: string;
  exampleIds?: string[];
}

export interface LabelChange {
  id: string;
  seen_label: string | null;
  label: string | null;
}

export type Edit =
  | { action: "label"; labels: LabelChange[]; creates_class: boolean }
  | { action: "skip" | "keep"; ids: string[] }
  | { action: "add-class" | "remove-class"; name: string }
  | { action: "rename-class"; name: string; new_name: string; allows_merge: boolean }
  | { action: "start-audit"; sample_size: number }
  | { action: "set-error-rate"; max_error_rate: number }
  | { action: "undo" };

/** An edit that the server has not acknowledged. Its `id` makes a retry idempotent. */
export interface OutboxEntry {
  id: string;
  version: number;
  edit: Edit;
  onSaved?: (response: EditResponse) => unknown;
  onMergeRequired?: (className: string) => unknown;
}

export interface State {
  summary: Summary | null;
  view: View;
  /** The summary that came with the view's first cards, which describes the features that a search ranked. */
  viewSummary: Summary | null;
  cards: Card[];
  groups: Group[];
  hasMore: boolean;
  cursor: number;
  selectedIds: ReadonlySet<string>;
  /** The photos that have been on screen long enough to be labelled. */
  seenIds: ReadonlySet<string>;
  /** A digit that selects a prediction unless more text follows it. */
  pendingDigit: string | null;
  isViewerOpen: boolean;
  outbox: OutboxEntry[];
  /** Why the last request failed, while it is being retried. */
  requestError: string | null;
  /** Why the server refused an edit, until that is dismissed. */
  refusal: string | null;
  requestCount: number;
}
