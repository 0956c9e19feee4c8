"""Normalization and matching of class names."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable

_WORD_SEPARATOR = re.compile(r"(?<=[^\W_])[_-]+(?=[^\W_])")
_INTEGER = re.compile(r"(-?)0*(\d+)(?:[.,]00?)?")
# Names that `kshot sort`, CVAT and Roboflow give to images without a class.
_RESERVED_NAMES = {"_unknown", "_doubtful", "no_label", "unlabeled", "unlabelled"}


def normalize_class_name(name: str) -> str:
    """Return `name` in Unicode NFC, with undecodable file name bytes escaped."""
    return unicodedata.normalize("NFC", name.encode(errors="surrogateescape").decode(errors="backslashreplace"))


def is_reserved_name(name: str) -> bool:
    """Return True if `name`, or a component of a nested name such as `_doubtful/cat`, marks unlabelled images."""
    return not _RESERVED_NAMES.isdisjoint(name.casefold().split("/"))


def compute_spelling_key(name: str) -> str:
    """Return a key that ignores case, spacing, word separators, a final period and the formatting of integers.

    A single letter keeps its case, because `a` and `A` are different classes in character recognition.
    """
    name = " ".join(_WORD_SEPARATOR.sub(" ", unicodedata.normalize("NFKC", name)).split())
    name = name.removesuffix(".") or name
    if integer := _INTEGER.fullmatch(name):
        return integer[1] + integer[2]
    return name if len(name) == 1 else name.casefold()


def match_class_names(labels: Iterable[str], classes: Iterable[str] = ()) -> dict[str, str]:
    """Map each label to a class name.

    A label maps to itself if it is in `classes`, and otherwise to the only class with the same spelling key. The
    remaining labels are new classes: those that share a key map to their most frequent spelling.
    """
    known = set(classes)
    classes_by_key = defaultdict(list)
    for name in known:
        classes_by_key[compute_spelling_key(name)].append(name)
    spellings = {key: names[0] for key, names in classes_by_key.items() if len(names) == 1}
    counts = Counter(labels)
    ranked = sorted(counts, key=lambda label: (-counts[label], len(label), not label.islower(), label))
    return {
        label: label if label in known else spellings.setdefault(compute_spelling_key(label), label) for label in ranked
    }


def match_class_name(label: str, classes: Iterable[str]) -> str:
    """Return the class that `label` refers to, or `label` itself if it is a new class."""
    return match_class_names([label], classes)[label]
