"""The page's files: the model with its pending labels, the audit, and the review state in the user's cache."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kshot_jax.backbones.registry import Backbone
from kshot_jax.errors import InputError
from kshot_jax.io.atomic import write_text
from kshot_jax.io.formats.audit import AUDIT_SUFFIX, StoredAudit, load_audit, save_audit
from kshot_jax.io.formats.models import PhotoModel
from kshot_jax.io.formats.pending_labels import get_pending_path
from kshot_jax.io.paths import compute_hash, get_cache_directory
from kshot_jax.photos.model import EditResult
from kshot_jax.photos.model_store import append_pending, get_revision, open_photo_model, write_photo_model
from kshot_jax.web.snapshot import Review


class StorageError(InputError):
    """A file could not be read or written. Nothing was changed, and the same request may succeed later."""


@contextmanager
def wrap_storage_errors() -> Iterator[None]:
    try:
        yield
    except (InputError, OSError) as error:
        raise StorageError(str(error)) from error


def compute_model_id(model_path: Path) -> str:
    return compute_hash(str(model_path.resolve()))


class LabelStore:
    """Reads and writes one model's files. Only the worker uses it, and it holds `lock_file(model_path)` meanwhile."""

    def __init__(self, model_path: Path, backbone: Backbone, use_names: bool) -> None:
        self.model_path = model_path
        self.model_id = compute_model_id(model_path)
        self.pending_path = get_pending_path(model_path)
        self.audit_path = model_path.with_name(f"{model_path.name}.page{AUDIT_SUFFIX}")
        self.backbone = backbone
        self._use_names = use_names
        self._review_path = get_cache_directory("page") / f"{self.model_id}.json"
        self._revision = get_revision(model_path)
        self._has_model_file = False
        if not self._revision:
            # These belong to a model of the same name that was deleted.
            for path in (self.audit_path, self._review_path):
                with suppress(OSError):
                    path.unlink()

    @property
    def has_changed(self) -> bool:
        """Whether another process has changed the model's files since this store last read or wrote them."""
        return get_revision(self.model_path) != self._revision or self.was_deleted

    @property
    def was_deleted(self) -> bool:
        return self._has_model_file and not self.model_path.exists()

    @wrap_storage_errors()
    def load_model(self) -> PhotoModel:
        revision = get_revision(self.model_path)
        model = open_photo_model(self.model_path, self.backbone, self._use_names)
        self._revision = revision
        self._has_model_file = self.model_path.exists()
        return model

    @wrap_storage_errors()
    def append_edit(self, result: EditResult) -> None:
        append_pending(self.model_path, result)
        self._revision = get_revision(self.model_path)

    @wrap_storage_errors()
    def save_model(self, model: PhotoModel, store_trust: bool = False) -> None:
        write_photo_model(model, self.model_path, store_trust)
        self._has_model_file = True
        self._revision = get_revision(self.model_path)

    def load_audit(self) -> StoredAudit | None:
        return load_audit(self.audit_path) if self.audit_path.exists() else None

    @wrap_storage_errors()
    def save_audit(self, stored: StoredAudit) -> None:
        save_audit(stored, self.audit_path)

    def load_review(self) -> Review:
        try:
            content = json.loads(self._review_path.read_text())
            kept = frozenset((key, label) for key, label in content["kept"])
            return Review(frozenset(content["skipped"]), kept, tuple(content["history"]), content["max_error_rate"])
        except (OSError, ValueError, KeyError, TypeError):
            return Review()

    def save_review(self, review: Review) -> None:
        """Write the review state if the cache is writable."""
        content = {
            "skipped": sorted(review.skipped),
            "kept": sorted(review.kept),
            "history": review.accuracy_history,
            "max_error_rate": review.max_error_rate,
        }
        with suppress(InputError):
            write_text(self._review_path, json.dumps(content))
