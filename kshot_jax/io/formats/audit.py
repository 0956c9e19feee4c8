"""The file of an audit of photos: its frozen predictions, its sample and the content hash of each row."""

from typing import NamedTuple

import numpy as np

from kshot_jax.collection.audit import Audit
from kshot_jax.errors import InputError
from kshot_jax.io.archive import get_finite_array, load_arrays, save_arrays, wrap_parse_errors
from kshot_jax.io.paths import PathLike

AUDIT_SUFFIX = ".kshot-audit"
_FORMAT = "kshot-audit"
_VERSION = 1


class StoredAudit(NamedTuple):
    """An audit whose rows are distinct photos."""

    audit: Audit
    hashes: list[str]  # [n]: the content hash of each row
    table_paths: tuple[str, ...] = ()  # [sample_size]: the path cells of the table, if one was written
    model_hash: str = ""  # identifies the audited model


def save_audit(stored: StoredAudit, path: PathLike) -> None:
    """Write `stored` atomically."""
    audit = stored.audit
    header = {
        "format": _FORMAT,
        "version": _VERSION,
        "classes": audit.classes.tolist(),
        "seed": audit.seed,
        "table_paths": stored.table_paths,
        "model_hash": stored.model_hash,
    }
    arrays = {
        "hashes": np.array(stored.hashes, "S"),
        "rows": audit.rows,
        "probabilities": audit.probabilities,
        "label_indices": audit.label_indices,
        "predicted_indices": audit.predicted_indices,
        "confidence": audit.confidence,
        "is_unknown": audit.is_unknown,
        "embedding": audit.embedding,
    }
    save_arrays(path, arrays, header)


def _check_indices(indices: np.ndarray, length: int, start: int, stop: int) -> np.ndarray:
    """Return `indices` if they are `length` integers in `range(start, stop)`."""
    if indices.shape != (length,) or indices.dtype.kind != "i" or indices.min() < start or indices.max() >= stop:
        raise ValueError(f"expected {length} indices from {start} to {stop - 1}")
    return indices


def load_audit(path: PathLike) -> StoredAudit:
    """Read a file that `save_audit` wrote."""
    arrays, header = load_arrays(path)
    if header.get("format") != _FORMAT:
        raise InputError(f"{path} is not an audit file.")
    with wrap_parse_errors(path):
        if header["version"] > _VERSION:
            raise InputError(f"{path} has format version {header['version']}, above {_VERSION}; upgrade kshot_jax.")
        row_count = len(arrays["hashes"])
        class_count = len(header["classes"])
        audit = Audit(
            rows=_check_indices(arrays["rows"], len(set(arrays["rows"])), 0, row_count),
            classes=np.array(header["classes"]),
            probabilities=get_finite_array(arrays, "probabilities", row_count, class_count),
            label_indices=_check_indices(arrays["label_indices"], row_count, -1, class_count),
            predicted_indices=_check_indices(arrays["predicted_indices"], row_count, 0, class_count),
            confidence=get_finite_array(arrays, "confidence", row_count),
            is_unknown=arrays["is_unknown"].astype(bool).reshape(row_count),
            embedding=get_finite_array(arrays, "embedding", row_count, arrays["embedding"].shape[-1]),
            seed=int(header["seed"]),
        )
        hashes = arrays["hashes"].astype(str).tolist()
        return StoredAudit(audit, hashes, tuple(header["table_paths"]), str(header["model_hash"]))
