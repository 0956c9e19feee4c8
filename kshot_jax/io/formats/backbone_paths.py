"""Paths of local backbones. A shared file stores only the last component; the user's cache stores the full path."""

import contextlib
import os
from pathlib import Path, PureWindowsPath

from kshot_jax.backbones.identity import BackboneIdentity
from kshot_jax.errors import InputError
from kshot_jax.io.atomic import atomic_write
from kshot_jax.io.paths import PathLike, compute_hash, get_cache_directory

_RELATIVE_PREFIX = "./"


def _get_record_path(fingerprint: str) -> Path:
    return get_cache_directory("locations") / compute_hash(fingerprint)


def _read_recorded_path(fingerprint: str) -> str:
    with contextlib.suppress(OSError):
        return os.fsdecode(_get_record_path(fingerprint).read_bytes())
    return ""


def record_backbone_path(fingerprint: str, location: str) -> None:
    """Cache `location` as the path of the backbone with this `fingerprint`, if it is an absolute path."""
    if os.path.isabs(location) and os.path.exists(location) and _read_recorded_path(fingerprint) != location:
        with contextlib.suppress(InputError), atomic_write(_get_record_path(fingerprint)) as file:
            file.write(os.fsencode(location))


def is_local(name: str) -> bool:
    """Return True if the backbone `name` is a path. PureWindowsPath accepts both separators."""
    return name.startswith(_RELATIVE_PREFIX) or bool(PureWindowsPath(name).root)


def redact_backbone_path(identity: BackboneIdentity) -> BackboneIdentity:
    """Return `identity` with a local path reduced to its last component."""
    if not is_local(identity["name"]):
        return identity
    record_backbone_path(identity["fingerprint"], identity["name"])
    return {**identity, "name": _RELATIVE_PREFIX + PureWindowsPath(identity["name"]).name}


def list_backbone_paths(identity: BackboneIdentity) -> list[str]:
    """List the existing candidates for a local backbone: its name, its cached path, and the working directory."""
    name = identity["name"]
    candidates = (name, _read_recorded_path(identity["fingerprint"]), PureWindowsPath(name).name)
    return list(dict.fromkeys(os.path.abspath(path) for path in candidates if os.path.exists(path)))


def resolve_adjacent_backbone(identity: BackboneIdentity, model_path: PathLike) -> BackboneIdentity:
    """Return `identity` with an absolute path if its backbone is in the directory of `model_path`."""
    path = Path(model_path).resolve().parent / identity["name"]
    if identity["name"].startswith(_RELATIVE_PREFIX) and os.path.exists(path):
        return {**identity, "name": str(path)}
    return identity
