"""Downloads from the Hugging Face hub. The client caches and retries; this module names the cause of a failure."""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path

import huggingface_hub  # Its functions are imported on first use.
from huggingface_hub import constants

from kshot_jax.errors import InputError


def get_cache_path(repository: str | None = None) -> Path:
    """Return the client's cache directory, or its subdirectory for `repository`."""
    root = Path(constants.HF_HUB_CACHE).expanduser()
    return root / f"models--{repository.replace('/', '--')}" if repository else root


def get_cached_path(repository: str, commit: str, filename: str) -> Path | None:
    """Look `filename` up in the cache's documented layout, which avoids importing the HTTP client."""
    path = get_cache_path(repository) / "snapshots" / commit / filename
    return path if path.is_file() else None


def list_cached_commits(repository: str, filename: str) -> list[str]:
    """Return the commits for which `filename` is cached: that of `refs/main` first, then the newest."""
    with _wrap_hub_errors(repository, filename):
        main_path = huggingface_hub.try_to_load_from_cache(repository, filename)
        paths = list(get_cache_path(repository).glob(f"snapshots/*/{filename}"))
        paths.sort(key=lambda path: (str(path) == main_path, path.lstat().st_mtime), reverse=True)
    return [path.parent.name for path in paths]


def fetch_main_commit(repository: str, filename: str) -> str:
    """Download `filename` from the branch `main`, and return the commit that it came from."""
    with _wrap_hub_errors(repository, filename):
        return Path(huggingface_hub.hf_hub_download(repository, filename)).parent.name


def download_file(repository: str, commit: str, filename: str) -> Path | None:
    """Return the downloaded file's path, or None if `commit` has no such file."""
    with _wrap_hub_errors(repository, filename, allow_missing=True):
        return Path(huggingface_hub.hf_hub_download(repository, filename, revision=commit))
    return None


def fetch_file_size(repository: str, commit: str, filename: str) -> int | None:
    """Return the size in bytes, or None if `commit` has no such file."""
    with _wrap_hub_errors(repository, filename, allow_missing=True):
        return huggingface_hub.hf_hub_download(repository, filename, revision=commit, dry_run=True).file_size or 0
    return None


@contextmanager
def _wrap_hub_errors(repository: str, filename: str, allow_missing: bool = False) -> Iterator[None]:
    """Convert the client's exceptions to InputError. With `allow_missing`, suppress a 404 for the file."""
    try:
        yield
    except Exception as error:  # The client raises its own types and those of its HTTP library.
        from huggingface_hub import errors

        # The client reports every failed HEAD request as a cache miss, including a mirror's 404 without error code.
        is_wrapped = isinstance(error, errors.LocalEntryNotFoundError)
        cause = error.__cause__ if is_wrapped and error.__cause__ else error
        status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
        is_repository_error = isinstance(cause, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
        if not (allow_missing and status == HTTPStatus.NOT_FOUND and not is_repository_error):
            reason = _describe_failure(repository, filename, cause, status)
            raise InputError(f"Cannot load the backbone '{repository}': {reason}") from error


def _describe_failure(repository: str, filename: str, error: BaseException, status: int | None) -> str:
    from huggingface_hub import errors

    alternative = "or pass a directory that contains the checkpoint as the backbone"
    match error:
        case errors.HFValidationError():
            return "no such file or directory exists, and it is not a Hugging Face repository name (OWNER/MODEL)."
        case errors.GatedRepoError():
            return (
                f"the repository is gated. Request access at {constants.ENDPOINT}/{repository}, "
                "then run `hf auth login` or set HF_TOKEN."
            )
        case errors.RevisionNotFoundError():
            return f"the repository no longer has the requested commit. Use another backbone, {alternative}."
        case errors.RemoteEntryNotFoundError():
            return f"the repository has no {filename}, so it is not in the layout of the transformers library."
        case _ if isinstance(error, errors.RepositoryNotFoundError) or status == HTTPStatus.NOT_FOUND:
            return (
                f"no such file or directory exists, and the repository was not found at {constants.ENDPOINT}. "
                "Check the spelling; for a private repository, run `hf auth login` or set HF_TOKEN."
            )
        case _ if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return f"{constants.ENDPOINT} denied access to {filename} (HTTP {status}). Check the name and HF_TOKEN."
        case _ if status:
            return f"{constants.ENDPOINT} returned HTTP {status} for {filename}. Retry later, {alternative}."
        case errors.OfflineModeIsEnabled():
            return f"{filename} is not cached, and HF_HUB_OFFLINE is set. Unset it for one run, {alternative}."
        case OSError(errno=int()) if not isinstance(error, ConnectionError | TimeoutError):
            return (
                f"the cache directory {get_cache_path()} is not writable ({error.strerror}). "
                "Set HF_HUB_CACHE to a writable directory with enough free space."
            )
    return (
        f"{filename} could not be downloaded from {constants.ENDPOINT} ({type(error).__name__}: {error}). "
        f"Check the network connection, {alternative}."
    )
