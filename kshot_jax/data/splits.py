"""Splits of a data set: of its examples into training and test, and of its classes into base, validation and new."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kshot_jax.data import cifar100_classes
from kshot_jax.errors import InputError
from kshot_jax.progress import format_list

# The validation and new classes of CIFAR-100.
_PUBLISHED_SPLITS: dict[str, tuple[Sequence[str], Sequence[str]]] = {
    "default": ([], cifar100_classes.CIFAR_FS_TEST),
    "cifar_fs": (cifar100_classes.CIFAR_FS_VALIDATION, cifar100_classes.CIFAR_FS_TEST),
    "fc100": (cifar100_classes.FC100_VALIDATION, cifar100_classes.FC100_TEST),
}
SPLITS = (*_PUBLISHED_SPLITS, "random", "alphabetical")
_BASE_FRACTION = 0.8
_SPLIT_DIRECTORY = re.compile(
    r"(?:(?:seg|images?|data|meta)[ _-])?"
    r"(?:(?P<train>train(?:ing)?)|(?P<validation>val(?:id(?:ation)?)?|dev)|(?P<test>test(?:ing)?|eval(?:uation)?))"
    r"(?:[ _-]?(?:set|data|images?|imgs?)|1|20\d\d)?",
    re.IGNORECASE,
)


class ClassSplit(NamedTuple):
    """Indices into a data set's class names."""

    base: np.ndarray
    validation: np.ndarray
    new: np.ndarray


class SourceSplit(NamedTuple):
    """The fields of a `Dataset` that follow from its source's division into train, validation and test."""

    is_test: np.ndarray  # [n]
    validation_classes: tuple[str, ...] = ()
    test_classes: tuple[str, ...] = ()


def parse_split_name(name: str) -> str | None:
    """Return "train", "validation" or "test" for a directory name such as `val` or `train_images`, or else None."""
    match = _SPLIT_DIRECTORY.fullmatch(name)
    return match.lastgroup if match else None


def infer_source_split(y: np.ndarray, parts: np.ndarray, class_names: Sequence[str]) -> SourceSplit:
    """Interpret `parts` `[n]`, the "train", "validation" or "test" of each example with the label index `y` `[n]`.

    If the held-out part shares no class with the others, the parts divide the classes, as in few-shot benchmarks.
    Otherwise they divide each class's examples, and validation examples count as test examples only if there are none.
    """
    held_out = "test" if np.any(parts == "test") else "validation"
    is_test = parts == held_out
    is_base = parts == "train" if np.any(parts == "train") else ~is_test
    if np.isin(y[is_test], y[is_base]).any():
        return SourceSplit(is_test)
    no_test_examples = np.zeros(len(y), bool)
    if is_test.all():
        return SourceSplit(no_test_examples)
    validation = np.setdiff1d(y, y[is_test | is_base])
    validation_classes = tuple(class_names[index] for index in validation)
    return SourceSplit(no_test_examples, validation_classes, tuple(class_names[i] for i in np.unique(y[is_test])))


def split_classes(
    name: str,
    class_names: Sequence[str],
    seed: int = 0,
    trained_classes: Sequence[str] = (),
    *,
    validation_classes: Sequence[str] = (),
    test_classes: Sequence[str] = (),
) -> ClassSplit:
    """Return the class split called `name`, which is one of `SPLITS`.

    `default` is the first that applies of: the source's own `validation_classes` and `test_classes`; the network's
    `trained_classes` as the base; CIFAR-FS's test classes as the new ones; a random 80% as the base. A split that holds
    out one of `trained_classes` raises `InputError`.
    """
    if name not in SPLITS:
        raise InputError(f"Unknown split '{name}'; choose from {', '.join(SPLITS)}.")
    names = np.array(class_names)
    is_validation = np.zeros(len(names), bool)
    if name == "default" and test_classes:
        is_validation = np.isin(names, validation_classes)
        is_new = np.isin(names, test_classes)
    elif name == "default" and 0 < len(trained_classes) < len(names):
        is_new = ~np.isin(names, trained_classes)
    elif name in _PUBLISHED_SPLITS and sorted(class_names) == list(cifar100_classes.CLASS_NAMES):
        is_validation, is_new = (np.isin(names, published) for published in _PUBLISHED_SPLITS[name])
    elif name in ("cifar_fs", "fc100"):
        raise InputError(f"The split '{name}' needs CIFAR-100's class names; use default, random or alphabetical.")
    else:
        order = np.sort(names) if name == "alphabetical" else np.random.default_rng(seed).permutation(np.sort(names))
        is_new = np.isin(names, order[round(_BASE_FRACTION * len(names)) :])
    leaked = names[(is_new | is_validation) & np.isin(names, trained_classes)]
    if len(leaked):
        raise InputError(
            f"The split '{name}' holds out {len(leaked)} classes that these features' network was trained on "
            f"({format_list(leaked, 3)}). Use another split or backbone, or a source of pixels such as "
            "--config.data.source=cifar100 to train another network."
        )
    return ClassSplit(np.flatnonzero(~is_new & ~is_validation), np.flatnonzero(is_validation), np.flatnonzero(is_new))
