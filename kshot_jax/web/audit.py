"""The page's audit. It is the audit of `kshot audit`, and its answers are the labels of the sampled photos."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from kshot_jax.collection.audit import AuditReport, score_audit
from kshot_jax.io.formats.audit import StoredAudit

ERROR_RATES = (0.01, 0.02, 0.05, 0.1, 0.2)


class AuditState(NamedTuple):
    stored: StoredAudit
    version: int  # of the snapshot in which it was started or loaded
    answers: Mapping[int, str | None] = {}  # by audit row; None for a skipped or deleted photo
    reports: Mapping[float, AuditReport] = {}  # by error rate; empty until every sampled row has an answer

    def get_sample_predictions(self) -> dict[str, str]:
        """Return the frozen prediction of each sampled photo, by hash, in sample order."""
        audit = self.stored.audit
        classes = audit.classes[audit.predicted_indices[audit.rows]].tolist()
        return {self.stored.hashes[row]: name for row, name in zip(audit.rows.tolist(), classes, strict=True)}


def update_answers(state: AuditState, labels: Mapping[str, str], unanswerable: Collection[str]) -> AuditState:
    """Read the answers from `labels`, and score the audit once it is complete.

    There is no partial score, because people answer the easy photos first.
    """
    audit = state.stored.audit
    hash_by_row = {row: state.stored.hashes[row] for row in audit.rows.tolist()}
    answers = {row: labels.get(key) for row, key in hash_by_row.items() if key in labels or key in unanswerable}
    if answers == state.answers:
        return state
    rates = ERROR_RATES if len(answers) == len(audit.rows) else ()
    return state._replace(answers=answers, reports={rate: score_audit(audit, answers, rate) for rate in rates})


def rename_classes(state: AuditState, name_by_index: Mapping[int, str]) -> AuditState:
    """Rename frozen classes, so that answers under the new names still match their predictions."""
    audit = state.stored.audit
    classes = [name_by_index.get(index, name) for index, name in enumerate(audit.classes.tolist())]
    if classes == audit.classes.tolist():
        return state
    renamed = dataclasses.replace(audit, classes=np.array(classes))
    return AuditState(state.stored._replace(audit=renamed), state.version)


def follow_renamed_classes(state: AuditState, labels: Mapping[str, str], classes: Collection[str]) -> AuditState:
    """Follow another command's renames: a frozen class that is not in `classes` takes the label of its photos."""
    audit = state.stored.audit
    name_by_index = {}
    for index, name in enumerate(audit.classes.tolist()):
        hashes = (state.stored.hashes[row] for row in np.flatnonzero(audit.label_indices == index))
        if name not in classes and (counts := Counter(labels[key] for key in hashes if key in labels)):
            name_by_index[index] = counts.most_common(1)[0][0]
    return rename_classes(state, name_by_index)
