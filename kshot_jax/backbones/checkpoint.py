"""Checkpoint files in the Hugging Face layout, from a local directory or from one commit of a hub repository."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from kshot_jax.backbones import hub
from kshot_jax.errors import InputError
from kshot_jax.progress import log_message

type JsonObject = dict[str, Any]

CONFIG_FILE = "config.json"
_WEIGHTS_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
# The checkpoints of the default backbone. Stored models depend on these exact weights.
PINNED_COMMITS = {
    "google/siglip2-base-patch16-224": "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
}


class Checkpoint:
    """A directory or a hub repository. All files of a repository come from `commit`, which is None for a directory."""

    def __init__(self, name: str, commit: str | None = None) -> None:
        self.name = name
        self.commit = None if Path(name).is_dir() else commit or PINNED_COMMITS.get(name) or _resolve_commit(name)

    def get_local_path(self, filename: str) -> Path | None:
        """Return the path of `filename` if it is on disk, without a network request."""
        if self.commit:
            return hub.get_cached_path(self.name, self.commit, filename)
        path = Path(self.name) / filename
        return path if path.is_file() else None

    def fetch_optional_file(self, filename: str) -> Path | None:
        """Return the path of `filename`, downloading it if necessary, or None if the checkpoint lacks it."""
        path = self.get_local_path(filename)
        if path or not self.commit:
            return path
        return hub.download_file(self.name, self.commit, filename)

    def fetch_file(self, filename: str) -> Path:
        path = self.fetch_optional_file(filename)
        if path is None:
            version = f" at commit {self.commit}" if self.commit else ""
            raise InputError(f"The checkpoint {self.name} has no {filename}{version}.")
        return path

    def read_json(self, filename: str) -> JsonObject:
        with self.wrap_parse_errors():
            return dict(json.loads(self.fetch_file(filename).read_bytes()))

    def has_local_weights(self) -> bool:
        return bool(self.get_local_path(_WEIGHTS_FILE) or self.get_local_path(_INDEX_FILE))

    def fetch_weight_files(self, companion_files: Sequence[str] = ()) -> list[Path]:
        """Return the safetensors files. A download is announced, and includes `companion_files` for offline use."""
        filenames = self._list_weight_files()
        if self.commit and not all(map(self.get_local_path, filenames)):
            missing = [filename for filename in (*companion_files, *filenames) if not self.get_local_path(filename)]
            byte_count = sum(hub.fetch_file_size(self.name, self.commit, filename) or 0 for filename in missing)
            log_message(
                f"Downloading {self.name} ({byte_count / 1e6:,.0f} MB) from Hugging Face to {hub.get_cache_path()}."
            )
            for filename in missing:
                self.fetch_optional_file(filename)
        return [self.fetch_file(filename) for filename in filenames]

    def _list_weight_files(self) -> list[str]:
        """Request the shard index only if there is no single weights file."""
        if self.get_local_path(_WEIGHTS_FILE):
            return [_WEIGHTS_FILE]
        is_uncached = not self.get_local_path(_INDEX_FILE)
        if self.commit and is_uncached and hub.fetch_file_size(self.name, self.commit, _WEIGHTS_FILE) is not None:
            return [_WEIGHTS_FILE]
        if not self.fetch_optional_file(_INDEX_FILE):
            raise InputError(f"The checkpoint {self.name} has no {_WEIGHTS_FILE}; only safetensors weights are read.")
        with self.wrap_parse_errors():
            return sorted({Path(shard).name for shard in self.read_json(_INDEX_FILE)["weight_map"].values()})

    @contextmanager
    def wrap_parse_errors(self) -> Iterator[None]:
        """Convert the exceptions that malformed checkpoint files cause to InputError."""
        parse_errors = (OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError)
        try:
            yield
        except InputError:
            raise
        except (*parse_errors, safetensors.SafetensorError) as error:
            advice = f" Delete {hub.get_cache_path(self.name)} to download it again." if self.commit else ""
            raise InputError(f"The checkpoint {self.name} is corrupt or incomplete ({error!r}).{advice}") from error


def list_downloaded_commits(name: str) -> list[str]:
    """Return the commits of the repository `name` whose configuration and weights are cached, `main` first."""
    checkpoints = [Checkpoint(name, commit) for commit in hub.list_cached_commits(name, CONFIG_FILE)]
    return [checkpoint.commit for checkpoint in checkpoints if checkpoint.commit and checkpoint.has_local_weights()]


def _resolve_commit(name: str) -> str:
    """Prefer a downloaded commit, because another program may have moved the cache's `refs/main` past it."""
    commits = list_downloaded_commits(name)
    return commits[0] if commits else hub.fetch_main_commit(name, CONFIG_FILE)


def read_tensors(paths: Sequence[Path], is_selected: Callable[[str], bool]) -> dict[str, np.ndarray]:
    """Read the selected tensors as float32, sorted by name. The others are not read from disk."""
    tensors = {}
    for path in paths:
        with safetensors.safe_open(path, "numpy") as file:
            for name in filter(is_selected, file.keys()):
                tensors[name] = file.get_tensor(name).astype(np.float32, copy=False)
    return dict(sorted(tensors.items()))


def read_rows(paths: Sequence[Path], tensor_name: str, row_indices: Sequence[int]) -> np.ndarray:
    """Read only `row_indices` of a tensor, such as a token embedding table that is half of the checkpoint."""
    for path in paths:
        with safetensors.safe_open(path, "numpy") as file:
            if tensor_name in set(file.keys()):
                table = file.get_slice(tensor_name)
                return np.concatenate([table[index : index + 1] for index in row_indices]).astype(np.float32)
    raise KeyError(tensor_name)
