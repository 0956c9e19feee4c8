import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import kshot_jax as ks
from kshot_jax.backbones.registry import load_backbone
from kshot_jax.photos import collection_backbone

CNN = ("--backbone", "cifar100-cnn")
EXAMPLE = "new/crème/1-0.png"


def read_rows(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def list_classes(hits):
    return [hit.path.parent.name for hit in hits]


@pytest.fixture
def text_backbone(model_path, monkeypatch):
    """Make the default backbone the packaged network, with a text encoder that knows the directories of `new/`."""
    backbone = load_backbone("cifar100-cnn")
    center = ks.embed("new", backbone).mean(axis=0)
    vectors = {path.name: ks.embed(path, backbone).mean(axis=0) - center for path in Path("new").iterdir()}

    def embed_texts(prompts):
        return np.stack([next(vector for name, vector in vectors.items() if name in prompt) for prompt in prompts])

    monkeypatch.setattr(collection_backbone, "load_backbone", lambda name: backbone._replace(embed_names=embed_texts))


@pytest.mark.parametrize("query", [{"text": "crème"}, {"images": [EXAMPLE]}, {"text": "crème", "images": EXAMPLE}])
def test_search_photos_ranks_the_matching_class_first(text_backbone, query):
    hits = ks.search_photos("photos", count=4, **query)
    assert [name == "crème" for name in list_classes(hits)] == [True, True, True, False]
    assert [hit["score"] for hit in hits] == sorted((score for _, score in hits), reverse=True)


def test_search_photos_lists_an_example_of_the_collection_first_and_a_copy_once(model_path):
    shutil.copy(EXAMPLE, "photos/crème/found.png")
    shutil.copy(EXAMPLE, "photos/crème/same.png")
    hits = ks.search_photos("photos", images=[EXAMPLE], count=100, backbone="cifar100-cnn")
    assert (hits[0].path.name, len(hits)) == ("found.png", 10)


def test_search_photos_takes_an_example_in_memory(model_path):
    hits = ks.search_photos("photos", images=Image.open(EXAMPLE), count=3, backbone="cifar100-cnn")
    assert list_classes(hits) == ["crème"] * 3


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({}, "got neither"),
        ({"text": " "}, "text must be"),
        ({"text": "tea"}, "no text encoder"),
        ({"images": "shop.kshot"}, "shop.kshot"),
        ({"images": EXAMPLE, "count": 0}, "count must be"),
        ({"images": [EXAMPLE] * 501}, "at most 500"),
    ],
)
def test_search_photos_names_the_invalid_argument(model_path, query, message):
    with pytest.raises(ks.InputError, match=message):
        ks.search_photos("photos", backbone="cifar100-cnn", **query)


def test_search_command_gives_the_same_paths_for_every_kind_of_collection(kshot, model_path):
    Path("paths.txt").write_text("".join(f"{path}\n" for path in Path("photos").rglob("*.png")), encoding="utf-8")
    kshot("embed", "photos", "-o", "photos.npz", *CNN)
    expected = kshot("search", "photos", "--image", EXAMPLE, "-n", 3, *CNN).splitlines()
    assert [Path(line).parent.name for line in expected] == ["crème"] * 3
    assert kshot("search", "paths.txt", "--image", EXAMPLE, "-n", 3, *CNN).splitlines() == expected
    assert kshot("search", "photos.npz", "--image", EXAMPLE, "-n", 3).splitlines() == expected


def test_search_command_ranks_the_boxes_of_a_table(kshot, model_path):
    paths = "photos/=1+1/0-0.png", "photos/crème/0-0.png"
    Image.fromarray(np.hstack([np.asarray(Image.open(path)) for path in paths])).save("frame.png")
    Path("boxes.csv").write_text("path,xmin,ymin,xmax,ymax\nframe.png,0,0,48,40\nframe.png,48,0,96,40\n")
    kshot("search", "boxes.csv", "--image", EXAMPLE, "-o", "hits.csv", *CNN)
    assert [(row["path"], row["xmin"]) for row in read_rows("hits.csv")] == [("frame.png", "48"), ("frame.png", "0")]


def test_search_command_writes_a_table_to_fill_in_and_then_keeps_it(kshot, model_path):
    command = ("search", "new", "--image", EXAMPLE, "-n", 3, "-o", "out/hits.csv", *CNN)
    kshot(*command)
    kshot(*command)
    rows = read_rows("out/hits.csv")
    with open("out/hits.csv", "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, ["path", "label", "score"])
        writer.writeheader()
        writer.writerows([rows[0] | {"label": "rare"}, rows[1] | {"label": "rare"}, rows[2]])
    assert "--force" in kshot(*command, status=2)
    kshot("add", model_path, "out/hits.csv")
    names = {example.name for example in ks.load_model(model_path).examples if example.label == "rare"}
    assert names == {"crème/1-0.png", "crème/1-1.png"}


def test_search_command_writes_a_contact_sheet_with_escaped_text(kshot, text_backbone):
    kshot("search", "photos", "--text", "<b>tea", "-n", 3, "-o", "hits.csv")
    sheet = Path("hits.html").read_text(encoding="utf-8")
    assert sheet.count("data:image/jpeg") == 3
    assert sheet.count("&lt;b&gt;tea") == 4
    assert "<b>tea" not in sheet


def test_search_command_replaces_another_page_only_if_it_is_named_and_forced(kshot, model_path):
    Path("hits.html").write_text("notes")
    command = ("search", "photos", "--image", EXAMPLE, *CNN, "-o")
    assert "No contact sheet" in kshot(*command, "hits.csv", "--force")
    kshot(*command, "hits.html", status=2)
    assert Path("hits.html").read_text() == "notes"
    kshot(*command, "hits.html", "--force")
    assert "Search results" in Path("hits.html").read_text(encoding="utf-8")
