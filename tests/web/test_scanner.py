import shutil
from pathlib import Path


def test_scan_counts_copies_once_and_reports_unreadable_files(workspace):
    shutil.copy("photos/red/0.png", "photos/red/copy.png")
    Path("photos/red/broken.png").write_text("not an image")
    summary = workspace.start().get_summary()
    assert (summary["file_count"], summary["unreadable_count"], summary["unknown_count"]) == (38, 1, 36)


def test_scan_follows_added_changed_and_deleted_files(app):
    app.write_photos(Path("staging"), yellow=3)
    old_hashes = set(app.snapshot.collection.hashes)
    Path("photos/red/0.png").unlink()
    Path("staging/yellow/36.png").replace("photos/red/1.png")
    Path("staging/yellow").replace("photos/yellow")
    app.wait_until(lambda: len(set(app.snapshot.collection.hashes) - old_hashes) == 3)
    assert len(app.snapshot.collection.hashes) == 37


def test_scan_survives_the_deletion_of_the_whole_collection(app):
    app.label_first(red=1, green=1)
    shutil.rmtree("photos")
    app.wait_until(lambda: app.snapshot.progress.file_count == 0 and app.snapshot.progress.is_complete)
    assert [card["has_image"] for card in app.get_state("class", name="red")["cards"]] == [False]
