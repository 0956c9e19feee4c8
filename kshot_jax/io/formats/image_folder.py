"""`metadata.csv` as Hugging Face's ImageFolder reads it, and the checksum that marks a sort's own file."""

import contextlib
import csv
import hashlib
from pathlib import Path

METADATA_NAME = "metadata.csv"
METADATA_COLUMNS = ["file_name", "label", "label_source", "probability"]
_CHECKSUM_NAME = ".kshot-metadata.sha256"


def has_metadata_header(path: Path) -> bool:
    """Return True if `path` starts with the columns that this package writes, quoted as it quotes them."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.readline(200).startswith(",".join(f'"{column}"' for column in METADATA_COLUMNS))


def get_checksum_path(directory: Path) -> Path:
    """Return the file in which a sort lists the SHA-256 of the metadata that it wrote."""
    return directory / _CHECKSUM_NAME


def is_sort_metadata(directory: Path) -> bool:
    """Return True if a sort wrote the `metadata.csv` of `directory`, and nobody has edited it."""
    with contextlib.suppress(OSError, UnicodeError):
        checksum = hashlib.sha256((directory / METADATA_NAME).read_bytes()).hexdigest()
        return checksum in get_checksum_path(directory).read_text().split()
    return False


def read_metadata_rows(directory: Path) -> list[list[str]]:
    """Return the cells below the header of the `metadata.csv` of `directory`."""
    with (directory / METADATA_NAME).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))[1:]


def remove_sort_metadata(directory: Path) -> bool:
    """Delete a sort's `metadata.csv`. Return False if it is kept because it has been edited."""
    is_edited = get_checksum_path(directory).exists() and (directory / METADATA_NAME).exists()
    if is_sort_metadata(directory):
        (directory / METADATA_NAME).unlink()
        is_edited = False
    get_checksum_path(directory).unlink(missing_ok=True)
    return not is_edited
