import numpy as np
import pytest

from kshot_jax import InputError
from kshot_jax.data.cifar100_classes import CLASS_NAMES
from kshot_jax.data.splits import infer_source_split, split_classes


@pytest.mark.parametrize(
    ("name", "sizes", "first_new_class"),
    [
        ("default", (80, 0, 20), "baby"),
        ("cifar_fs", (64, 16, 20), "baby"),
        ("fc100", (60, 20, 20), "baby"),
        ("alphabetical", (80, 0, 20), "squirrel"),
    ],
)
def test_split_classes_partitions_cifar100(name, sizes, first_new_class):
    split = split_classes(name, CLASS_NAMES)
    assert tuple(map(len, split)) == sizes
    assert CLASS_NAMES[split.new[0]] == first_new_class
    assert sorted(np.concatenate(split)) == list(range(100))


@pytest.mark.parametrize("name", ["random", "alphabetical", "cifar_fs", "fc100"])
def test_split_classes_rejects_holding_out_trained_classes(name):
    trained = [CLASS_NAMES[index] for index in split_classes("default", CLASS_NAMES).base]
    with pytest.raises(InputError, match="was trained on"):
        split_classes(name, CLASS_NAMES, 0, trained)


def test_split_classes_uses_source_split_by_default():
    split = split_classes("default", list("abcde"), validation_classes=["c"], test_classes=["a", "e"])
    assert [indices.tolist() for indices in split] == [[1, 3], [2], [0, 4]]


@pytest.mark.parametrize(
    ("train", "validation", "test", "expected"),
    [
        ("ab", "c", "d", (0, ("c",), ("d",))),
        ("ab", "ab", "cd", (0, (), ("c", "d"))),
        ("ab", "cd", "", (0, (), ("c", "d"))),
        ("ab", "ab", "a", (1, (), ())),
        ("ab", "ab", "", (2, (), ())),
        ("", "", "ab", (0, (), ())),
        ("ab", "", "", (0, (), ())),
    ],
)
def test_infer_source_split_distinguishes_class_and_example_splits(train, validation, test, expected):
    y = np.array(["abcd".index(name) for name in train + validation + test])
    parts = np.repeat(["train", "validation", "test"], [len(train), len(validation), len(test)])
    split = infer_source_split(y, parts, "abcd")
    assert (split.is_test.sum(), split.validation_classes, split.test_classes) == expected
