"""The JSON responses of the page. `static/types.d.ts` declares the same types for the client."""

from typing import Literal, TypedDict

type NextStep = Literal["label", "unknown", "audit", "sort"]


class Interval(TypedDict):
    estimate: float
    lower: float
    upper: float


class AccuracyPoint(Interval):
    label_count: int


class ClassSummary(TypedDict):
    name: str
    labelled_count: int
    predicted_count: int


class AcceptanceOption(TypedDict):
    max_error_rate: float
    accepted_count: int
    explanation: str


class AuditSummary(TypedDict):
    sample_size: int
    answered_count: int
    correct_count: int
    later_label_count: int  # labels given since the predictions were frozen, other than the audit's answers
    unchecked_count: int
    accuracy: Interval | None  # None until every photo of the sample is answered
    options: list[AcceptanceOption]


class Summary(TypedDict):
    version: int
    collection_name: str
    model_name: str
    model_id: str
    output_directory: str
    file_count: int
    read_count: int
    unreadable_count: int
    approximate_count: int  # of the embedded photos, those that the costly encoder has yet to refine
    is_embedding: bool
    is_analyzed: bool
    uses_names: bool
    has_text_search: bool
    classes: list[ClassSummary]
    labelled_count: int  # this count and the next two partition the collection's distinct photos
    predicted_count: int
    unknown_count: int
    suspect_count: int
    duplicate_classes: list[tuple[str, str]]
    accuracy: Interval | None
    accuracy_history: list[AccuracyPoint]
    next_step: NextStep
    audit: AuditSummary | None
    max_error_rate: float
    undo_description: str | None
    errors: list[str]


class Prediction(TypedDict):
    name: str
    probability: float | None


class Card(TypedDict):
    id: str  # the photo's content hash
    path: str
    has_image: bool  # False for a photo of the model that is not in the collection
    label: str | None
    predictions: list[Prediction]
    is_unknown: bool
    is_suspect: bool
    is_skipped: bool
    is_approximate: bool


class Group(TypedDict):
    ids: list[str]
    size: int


class StateResponse(TypedDict):
    summary: Summary
    cards: list[Card]
    groups: list[Group]
    has_more: bool


class EditResponse(TypedDict):
    class_name: str | None  # the class that the edit created or renamed
    ids: list[str]  # the photos that an undo restored
