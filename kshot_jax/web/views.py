"""The photos that each view lists, and their cards, as pure functions of a snapshot."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kshot_jax.collection.search import search_rows
from kshot_jax.errors import InputError
from kshot_jax.web.responses import Card, Group, Prediction
from kshot_jax.web.snapshot import Snapshot

MAX_PREDICTIONS = 3
MIN_ALTERNATIVE_PROBABILITY = 0.005
# A group shows only its most typical photos, so that all of them can be seen before they are named.
GROUP_CARD_COUNT = 10
NEAREST_LABELLED_COUNT = 3


class View(NamedTuple):
    kind: str
    class_name: str = ""
    is_confident_first: bool = False
    text_vector: np.ndarray | None = None  # [d]; a search has this, examples or both
    example_hashes: Sequence[str] = ()


class Page(NamedTuple):
    hashes: list[str]
    groups: list[Group]
    has_more: bool


def get_suspects(snapshot: Snapshot) -> dict[str, str]:
    """Return the likelier class of each suspect photo whose label is unchanged and was not kept, by hash."""
    return {
        key: likelier
        for (key, label), likelier in snapshot.analysis.suspects.items()
        if snapshot.labels.get(key) == label
        and likelier in snapshot.model.descriptions
        and (key, label) not in snapshot.review.kept
    }


def _get_open_mask(snapshot: Snapshot) -> np.ndarray:
    """Mark the rows `[n]` that are neither labelled nor skipped."""
    mask = np.ones(len(snapshot.collection.hashes), bool)
    mask[snapshot.collection.find_rows([*snapshot.labels, *snapshot.review.skipped])] = False
    return mask


def _get_unknown_mask(snapshot: Snapshot) -> np.ndarray:
    mask = _get_open_mask(snapshot)
    return mask & snapshot.posterior.is_unknown if snapshot.posterior else mask


def get_unknown_groups(snapshot: Snapshot) -> list[list[str]]:
    """Return the analyzed groups that still have several open, unknown photos."""
    mask = _get_unknown_mask(snapshot)
    groups = (snapshot.collection.find_rows(hashes) for hashes in snapshot.analysis.unknown_groups)
    return [_get_hashes(snapshot, rows[mask[rows]]) for rows in groups if mask[rows].sum() > 1]


def _get_hashes(snapshot: Snapshot, rows: np.ndarray) -> list[str]:
    return [snapshot.collection.hashes[row] for row in rows.tolist()]


def _list_class_photos(snapshot: Snapshot, view: View) -> list[str]:
    """List the photos that are predicted as the class, and then those that are labelled with it."""
    labelled = [key for key, label in snapshot.labels.items() if label == view.class_name]
    posterior = snapshot.posterior
    if posterior is None or view.class_name not in posterior.classes:
        return labelled
    is_predicted = (posterior.label_indices < 0) & (posterior.classes == view.class_name)[posterior.predicted_indices]
    # Without a known photo, as for a class that is only a name, the likeliest unknown ones help to find examples.
    is_known = is_predicted & ~posterior.is_unknown
    rows = np.flatnonzero(is_known if is_known.any() else is_predicted)
    sign = -1 if view.is_confident_first or not is_known.any() else 1
    return _get_hashes(snapshot, rows[np.argsort(sign * posterior.confidence[rows], kind="stable")]) + labelled


def _list_unknown_page(snapshot: Snapshot, shown: set[str], count: int) -> Page:
    """List whole groups until they reach `count` photos, and then the unknown photos that are in no group."""
    unknown_hashes = [
        key for key in _get_hashes(snapshot, np.flatnonzero(_get_unknown_mask(snapshot))) if key not in shown
    ]
    hashes: list[str] = []
    groups = []
    grouped = set()
    for members in get_unknown_groups(snapshot) if count else ():
        grouped.update(members)
        ids = [key for key in members if key not in shown][:GROUP_CARD_COUNT]
        if ids and len(hashes) < count:
            groups.append(Group(ids=ids, size=len(members)))
            hashes += ids
    hashes += [key for key in unknown_hashes if key not in grouped][: max(count - len(hashes), 0)]
    return Page(hashes, groups, len(unknown_hashes) > len(hashes))


def _list_search_results(snapshot: Snapshot, view: View) -> list[str]:
    """List the examples, and then the open photos by descending score. An example that was deleted is ignored."""
    collection = snapshot.collection
    example_rows = collection.find_rows(view.example_hashes)
    outside_hashes = set(view.example_hashes) - collection.row_by_hash.keys()
    model = snapshot.model
    outside = [index for index, example in enumerate(model.examples) if example.sha256 in outside_hashes]
    if not collection.hashes or not (view.text_vector is not None or len(example_rows) or outside):
        return []
    example_features = model.features[outside, 0] if outside else None
    excluded_rows = np.flatnonzero(~_get_open_mask(snapshot))
    ranking = search_rows(collection.features, view.text_vector, example_rows, example_features, excluded_rows)
    return _get_hashes(snapshot, ranking.rows)


def list_page(snapshot: Snapshot, view: View, shown: Iterable[str], count: int) -> Page:
    """List about `count` photos of `view` other than those `shown`. The worker chooses the suggested photos."""
    shown = set(shown)
    match view.kind:
        case "search" if count:
            hashes = _list_search_results(snapshot, view)
        case "suggested" | "search":
            mask = _get_open_mask(snapshot)
            mask[snapshot.collection.find_rows(shown)] = False
            return Page([], [], bool(mask.any()))
        case "unknown":
            return _list_unknown_page(snapshot, shown, count)
        case "class":
            hashes = _list_class_photos(snapshot, view)
        case "suspects":
            hashes = list(get_suspects(snapshot))
        case "audit":
            sample = snapshot.audit.get_sample_predictions() if snapshot.audit else {}
            hashes = [key for key in sample if key in snapshot.collection.row_by_hash]
            # The whole sample is shown, so that no question hides behind a button.
            count = len(hashes) if count else 0
        case _:
            raise InputError(
                f"view must be suggested, unknown, suspects, audit, class or search, got {view.kind!r:.80}."
            )
    hashes = [key for key in hashes if key not in shown]
    return Page(hashes[:count], [], len(hashes) > count)


def _list_predictions(snapshot: Snapshot, row: int) -> list[Prediction]:
    posterior = snapshot.posterior
    if posterior is None or posterior.label_indices[row] >= 0:
        return []
    probabilities = posterior.probabilities[row]
    indices = np.argsort(-probabilities, kind="stable")[:MAX_PREDICTIONS]
    return [
        Prediction(name=str(posterior.classes[index]), probability=float(probabilities[index]))
        for rank, index in enumerate(indices)
        if rank == 0 or probabilities[index] >= MIN_ALTERNATIVE_PROBABILITY
    ]


def _get_fixed_predictions(snapshot: Snapshot, view: View) -> Mapping[str, str]:
    """Return the predictions that `view` shows first, whatever the current posterior says."""
    if view.kind == "audit" and snapshot.audit:
        predictions = snapshot.audit.get_sample_predictions()
        return {key: name for key, name in predictions.items() if name in snapshot.model.descriptions}
    return get_suspects(snapshot) if view.kind == "suspects" else {}


def create_cards(snapshot: Snapshot, view: View, hashes: Sequence[str]) -> list[Card]:
    """Create a card for each of `hashes` that is in the collection or in the model."""
    collection = snapshot.collection
    fixed_predictions = _get_fixed_predictions(snapshot, view)
    example_names = {example.sha256: example.name for example in snapshot.model.examples}
    is_unknown = _get_unknown_mask(snapshot)
    if view.kind == "audit":  # After a restart in another tab, the old sample is no longer part of the view.
        sample = snapshot.audit.get_sample_predictions() if snapshot.audit else {}
        hashes = [key for key in hashes if key in sample]
    cards = []
    for key in hashes:
        row = collection.row_by_hash.get(key)
        if row is None and key not in example_names:
            continue
        predictions = [] if row is None else _list_predictions(snapshot, row)
        if key in fixed_predictions:
            # Probabilities are left out, so that they do not sway the person's verdict.
            names = dict.fromkeys([fixed_predictions[key], *(prediction["name"] for prediction in predictions)])
            predictions = [Prediction(name=name, probability=None) for name in names][:MAX_PREDICTIONS]
        cards.append(
            Card(
                id=key,
                path=example_names[key] if row is None else str(collection.path_by_hash[key]),
                has_image=row is not None,
                label=snapshot.labels.get(key),
                predictions=predictions,
                is_unknown=row is not None and bool(is_unknown[row]) and key not in fixed_predictions,
                is_suspect=view.kind == "suspects" and key in fixed_predictions,
                is_skipped=key in snapshot.review.skipped,
                is_approximate=key in collection.approximate_hashes,
            )
        )
    return cards


def find_nearest_labelled(snapshot: Snapshot, key: str) -> list[Card]:
    row = snapshot.collection.row_by_hash.get(key)
    if row is None or snapshot.posterior is None:
        return []
    rows = snapshot.posterior.find_nearest_labelled(row, NEAREST_LABELLED_COUNT)
    return create_cards(snapshot, View("class"), _get_hashes(snapshot, rows))
