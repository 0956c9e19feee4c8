import pytest

from kshot_jax.data.class_names import match_class_name, match_class_names


@pytest.mark.parametrize(
    ("label", "name"),
    [("Cat ", "cat"), ("golden_retriever", "Golden Retriever"), ("t-shirt", "T shirt"), ("7.0", "007"), ("-1.0", "-1")],
)
def test_match_class_name_ignores_formatting(label, name):
    assert match_class_name(label, [name, "other"]) == name


@pytest.mark.parametrize(("label", "name"), [("a", "A"), ("A-", "A"), ("-1", "1"), ("1.10", "1.1"), ("1,000", "1")])
def test_match_class_name_keeps_distinct_names_apart(label, name):
    assert match_class_name(label, [name]) == label


def test_match_class_names_does_not_choose_between_similar_classes():
    labels = ["Rose", "rose", "ROSE"]
    assert match_class_names(labels, ["Rose", "rose"]) == {label: label for label in labels}


def test_match_class_names_uses_most_frequent_new_spelling():
    assert match_class_names(["tea", "Tea", "Tea"]) == {"tea": "Tea", "Tea": "Tea"}
