"""Ties models and priors to the backbone whose features they hold."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from kshot_jax.backbones.backbone import Backbone
from kshot_jax.backbones.checkpoint import list_downloaded_commits
from kshot_jax.backbones.identity import BackboneIdentity
from kshot_jax.backbones.registry import load_backbone
from kshot_jax.errors import InputError
from kshot_jax.io.formats.backbone_paths import is_local, list_backbone_paths, record_backbone_path
from kshot_jax.io.formats.embeddings import UNKNOWN_FINGERPRINT
from kshot_jax.io.paths import PathLike


def get_backbone_identity(backbone: Backbone) -> BackboneIdentity:
    identity = BackboneIdentity(
        name=backbone.name, fingerprint=backbone.fingerprint, views=[list(view) for view in backbone.views]
    )
    if backbone.commit:
        identity["commit"] = backbone.commit
    return identity


def _list_candidate_loaders(identity: BackboneIdentity) -> Iterator[Callable[[], Backbone]]:
    """Yield a loader for each path or hub commit that may have the recorded weights, those on disk first."""
    name = identity["name"]
    if is_local(name):
        yield from (functools.partial(load_backbone, path) for path in list_backbone_paths(identity))
    elif "/" in name:
        recorded_commit = identity.get("commit")
        commits = sorted(list_downloaded_commits(name), key=lambda commit: commit != recorded_commit)
        for commit in dict.fromkeys(filter(None, [*commits, recorded_commit])):
            yield functools.partial(load_backbone, name, commit=commit)


def _find_backbone(identity: BackboneIdentity, artifact_name: str) -> Backbone:
    for load_candidate in _list_candidate_loaders(identity):
        with contextlib.suppress(InputError):
            backbone = load_candidate()
            if backbone.fingerprint == identity["fingerprint"]:
                return backbone
    if is_local(identity["name"]):
        raise InputError(
            f"The {artifact_name} was made with the local backbone {identity['name']}, which is missing or has other "
            "weights. Pass its location with --backbone (in Python, backbone=)."
        )
    return load_backbone(identity["name"])  # A built-in name, or a mirror that serves only the branch `main`.


def load_matching_backbone(
    identity: BackboneIdentity, artifact_name: str, location: PathLike | None = None
) -> Backbone:
    """Load the backbone that `identity` records, from `location` if it has moved, and apply the recorded views.

    `artifact_name`, such as "model" or "prior", names the owner of `identity` in error messages.
    """
    if identity["fingerprint"] == UNKNOWN_FINGERPRINT:
        raise InputError(
            f"The {artifact_name} was fitted on embeddings from an unknown backbone, so it cannot read photos or "
            "names. Give embeddings, or fit it again with --backbone."
        )
    backbone = _find_backbone(identity, artifact_name) if location is None else load_backbone(location)
    if backbone.fingerprint != identity["fingerprint"]:
        commit = f" at commit {identity['commit']}" if "commit" in identity else ""
        raise InputError(
            f"The {artifact_name} was made with the backbone {identity['name']}{commit}, and {backbone.name} has "
            f"other weights. Use the same backbone, or fit the {artifact_name} again."
        )
    record_backbone_path(backbone.fingerprint, backbone.name)
    try:
        return backbone.with_views(identity["views"])
    except ValueError as error:
        raise InputError(f"The {artifact_name} is damaged. {error}") from error
