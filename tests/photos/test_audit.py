"""`kshot audit`, and `kshot sort` and `kshot count` with and without an audit."""

import csv
import os
import shutil
import unicodedata
from collections import Counter
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from PIL import ExifTags, Image

import kshot_jax as ks
from kshot_jax.collection.audit import score_audit
from kshot_jax.io.formats.audit import load_audit
from kshot_jax.photos.capture_dates import read_capture_date

CLASS_SIZES = {"=1+1": 14, "crème": 14, "<b>tea": 8, "milk": 4}  # The model lacks milk.


def read_table(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write_answers(path, rows):
    with open(path, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *rows])


def count_sorted(directory):
    return Counter(path.relative_to(directory).parts[0] for path in Path(directory).rglob("*.png"))


@pytest.fixture(scope="module")
def collection_template(tmp_path_factory, write_photos):
    directory = tmp_path_factory.mktemp("collection")
    for name, size in CLASS_SIZES.items():
        write_photos(directory, [name], size, seed=2)
    return directory


@pytest.fixture
def answers(kshot, model_path, collection_template):
    """Draws an audit of 20 of the 40 photos in `all/`, fills in its table, and returns the rows."""
    shutil.copytree(collection_template, "all")
    kshot("audit", model_path, "all", "-n", "20", "-o", "audit.csv")
    table = read_table("audit.csv")
    assert [list(row.items())[1:] for row in table] == [[("label", "")]] * 20
    rows = [(row["path"], Path(row["path"]).parent.name) for row in table]
    write_answers("audit.csv", rows)
    return rows


def score_stored_audit(answers, max_error_rate):
    audit = load_audit("audit.kshot-audit").audit
    return score_audit(audit, dict(zip(audit.rows, [label for _, label in answers], strict=True)), max_error_rate)


def test_sort_command_accepts_what_the_audit_allows(kshot, answers):
    report = score_stored_audit(answers, 0.2)
    output = kshot("sort", "shop.kshot", "all", "-o", "out", "--audit", "audit.csv", "--max-error", "0.2")
    counts = count_sorted("out")
    assert report.accepted.any()
    assert counts["_doubtful"] + counts["_unknown"] == 20 - report.accepted.sum()
    assert counts["milk"] == sum(label == "milk" for _, label in answers) > 0
    assert report.format_guarantee() in output


def test_sort_command_asks_for_more_checks_and_audit_enlarges_the_sample(kshot, answers):
    assert "more checks" in kshot("sort", "shop.kshot", "all", "-o", "out", "--audit", "audit.csv", "--max-error=0.04")
    kshot("audit", "shop.kshot", "all", "--audit", "audit.csv", "-n", "30", "-o", "more.csv")
    table = read_table("more.csv")
    assert [row["label"].lstrip("'") for row in table] == [label for _, label in answers] + [""] * 10
    assert len({row["path"] for row in table}) == 30
    assert "count as wrong predictions: 10" in kshot("audit", "shop.kshot", "all", "--audit", "more.csv")


def test_audit_survives_added_labels_renames_and_a_move(kshot, answers):
    arguments = ["--audit", "audit.csv", "--max-error=0.2"]
    kshot("sort", "shop.kshot", "all", "-o", "before", *arguments)
    kshot("add", "shop.kshot", "audit.csv")
    os.rename("all", "renamed")
    for _ in range(2):
        assert "model has changed" in kshot("sort", "shop.kshot", "renamed", "-o", "after", "--move", *arguments)
        assert count_sorted("after") == count_sorted("before")


def test_read_audit_accepts_a_reordered_renamed_workbook(kshot, answers):
    expected = kshot("audit", "shop.kshot", "all", "--audit", "audit.csv").splitlines()[:2]
    workbook = openpyxl.Workbook()
    workbook.active.append(["Label", "Path"])
    for path, label in sorted(answers):
        workbook.active.append([f" {label.capitalize()}" if label == "crème" else f" {label}", os.path.abspath(path)])
    workbook.save("checked.xlsx")
    assert kshot("audit", "shop.kshot", "all", "--audit", "checked.xlsx").splitlines()[:2] == expected


def test_read_audit_accepts_backslashes_and_decomposed_accents(kshot, answers):
    expected = kshot("audit", "shop.kshot", "all", "--audit", "audit.csv")
    write_answers("audit.csv", [(unicodedata.normalize("NFD", p).replace("/", "\\"), label) for p, label in answers])
    assert kshot("audit", "shop.kshot", "all", "--audit", "audit.csv") == expected


def test_read_audit_matches_unusual_file_names(kshot, model_path):
    names = [" space.png", "=formula.png", "back\\slash.png", os.fsdecode(b"latin \xe9.png")]
    for name, path in zip(names, sorted(Path("new").rglob("*.png")), strict=False):
        path.rename(name)
    kshot("audit", model_path, *names, "-o", "audit.csv")
    write_answers("audit.csv", [(row["path"], "milk") for row in read_table("audit.csv")])
    assert "from 4 checks: 0% (95% interval 0% to 0%)" in kshot("audit", model_path, *names, "--audit", "audit.csv")


def test_read_audit_counts_deleted_rows_as_unanswered(kshot, answers):
    write_answers("audit.csv", answers[:5])
    output = kshot("audit", "shop.kshot", "all", "--audit", "audit.csv")
    assert "from 20 checks" in output
    assert "15 unanswered rows" in output


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda rows: shutil.copy("new/crème/1-0.png", "all"), "1-0.png was not in it"),
        (lambda rows: os.remove("all/milk/2-0.png"), "lacks 1 of its 40"),
        (lambda rows: write_answers("audit.csv", [*rows, ("new/crème/1-0.png", "milk")]), "not in the sample"),
        (lambda rows: write_answers("audit.csv", [*rows, (rows[0][0], "other")]), "two labels"),
        (lambda rows: os.remove("audit.kshot-audit"), "audit.kshot-audit is missing"),
        (lambda rows: os.truncate("audit.kshot-audit", 999), "damaged"),
    ],
)
def test_audit_refuses_another_collection_or_table(kshot, answers, damage, message):
    damage(answers)
    for command, output in [("sort", "out"), ("count", "out.csv")]:
        assert message in kshot(command, "shop.kshot", "all", "--audit", "audit.csv", "-o", output, status=2)
        assert not Path(output).exists()


def test_audit_command_replaces_only_an_unfilled_table(kshot, answers):
    assert "--force" in kshot("audit", "shop.kshot", "all", "-o", "audit.csv", status=2)
    for _ in range(2):
        kshot("audit", "shop.kshot", "all", "-n", "5", "-o", "other.csv")
    Path("other.tsv").write_text("path\tlabel\nall/milk/2-0.png\tmilk\n")
    kshot("audit", "shop.kshot", "all", "-n", "6", "-o", "other.csv", status=2)


def test_audit_command_prints_detection_rates(kshot, answers):
    arguments = ["audit", "shop.kshot", "all", "--audit", "audit.csv", "--positive"]
    assert "False-alarm rate" in kshot(*arguments, "crème")
    assert "must be one of" in kshot(*arguments, "scratch", status=2)


def test_keep_threshold_calibrates_the_per_photo_predictions(kshot, answers):
    arguments = ["audit", "shop.kshot", "all", "--audit", "audit.csv", "--keep-threshold"]
    assert "none was kept" in kshot(*arguments, "--max-error=0.01", status=2)
    kshot(*arguments, "--max-error=0.2")
    model = ks.load_model("shop.kshot")
    records = {record["path"]: record for record in ks.predict_photos(model, "all")}
    checked = [(records.pop(path), label) for path, label in answers]
    error_count = sum(record["accepted"] and record["label"] != label for record, label in checked)
    accepted = [record["probability"] for record in records.values() if record["accepted"]]
    assert min(accepted) == pytest.approx(model.acceptance_threshold.min_probability, abs=1e-4)
    assert (1 + error_count) / 21 <= 0.2 * len(accepted) / 20
    assert "kept threshold" in kshot("sort", "shop.kshot", "new", "-o", "out")
    kshot("add", "shop.kshot", "audit.csv")
    assert "needs a new audit" in kshot(*arguments, status=2)


def test_count_command_corrects_the_counts_by_the_audit(kshot, answers):
    shutil.copy("all/milk/2-0.png", "all/milk/copy.png")
    Path("all/broken.jpg").write_text("no image")
    kshot("count", "shop.kshot", "all", "--audit", "audit.csv", "-o", "counts.csv", status=1)
    table = read_table("counts.csv")
    expected = score_stored_audit(answers, 0.05).class_counts
    assert [row["class"].lstrip("'") for row in table] == list(expected)
    values = [[float(row[key]) for key in ("estimate", "lower", "upper")] for row in table]
    np.testing.assert_allclose(values, list(expected.values()), atol=0.051)
    assert {row["source"] for row in table} == {"audit"}
    with Image.open("counts.png") as plot:
        assert plot.format == "PNG"


@pytest.mark.parametrize("source", ["audit", "posterior"])
def test_count_command_groups_by_directory(kshot, answers, source):
    options = ["--audit", "audit.csv"] if source == "audit" else []
    kshot("count", "shop.kshot", "all", "--by", "directory", "-o", "all/counts.csv", *options)
    totals = Counter()
    for row in read_table("all/counts.csv"):
        assert row["source"] == source
        totals[row["directory"].lstrip("'")] += float(row["estimate"])
    assert totals == pytest.approx(CLASS_SIZES, abs=0.3)
    assert "not audited" in kshot("count", "shop.kshot", "all", "-o", "all/counts.csv")
    assert Path("all/counts.svg").exists()


def test_count_command_groups_by_capture_date(kshot, model_path):
    Path("dated").mkdir()
    dates = ["2026:05:01 23:59:00", "2026:05:01 06:00:00", "2026:05:02 00:00:01", "0000:00:00 00:00:00"]
    for index, (path, date) in enumerate(zip(sorted(Path("new").rglob("*.png")), dates, strict=False)):
        exif = Image.Exif()
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = date
        with Image.open(path) as image:
            image.save(f"dated/{index}.jpg", exif=exif)
    kshot("count", model_path, "dated", "--by", "date", "-o", "counts.csv")
    totals = Counter()
    for row in read_table("counts.csv"):
        totals[row["date"]] += float(row["estimate"])
    assert totals == pytest.approx({"2026-05-01": 2, "2026-05-02": 1, "undated": 1}, abs=0.3)
    assert read_capture_date(Path("new/crème/1-0.png")) == "undated"
