"""The page in a real browser, one behavior per test."""

import csv
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from playwright.sync_api import expect

import kshot_jax as ks
from kshot_jax.collection.graph import build_graph
from kshot_jax.web import routes
from kshot_jax.web.label_store import LabelStore
from kshot_jax.web.session import start_session
from kshot_jax.web.snapshot import Collection, ScanProgress

MARKUP = "<img src=x onerror=alert(1)>"


def abort_request(route):
    route.abort()


# Typing


def test_enter_confirms_the_prediction_and_undo_reverts_it(app, tab):
    key = tab.get_current_id()
    tab.press("Enter")
    assert app.snapshot.labels[key] == app.get_true_class(key)
    tab.press("Control+z")
    assert key not in app.snapshot.labels


def test_typing_shows_markup_as_text(app, tab):
    tab.type_label(MARKUP)
    expect(tab.page.locator("#classes .name").first).to_have_text(MARKUP)


def test_typing_accepts_names_that_start_with_a_digit(app, tab):
    tab.type_at_once("12")
    tab.type_label(" pack")
    tab.type_label("7up")
    assert app.count_labels() == {"12 pack": 1, "7up": 1, "blue": 3, "green": 3, "red": 3}


def test_digit_alone_takes_that_prediction(app, site):
    app.label_first(red=1, green=1)
    tab = site.open_tab("#unknown")
    tab.wait_until_ready()
    key = tab.get_current_id()
    second_prediction = tab.current_card.locator(".alternative .name").inner_text()
    tab.press("2")
    expect(tab.page.locator(".card.labelled")).to_have_count(1)
    assert app.snapshot.labels[key] == second_prediction


def test_picker_completes_a_class_that_is_not_saved_yet(app, site):
    tab = site.open_tab(routes={"**/api/edits": abort_request})
    for text in ("sunflowers", "sun"):
        tab.page.keyboard.type(text)
        tab.page.keyboard.press("Enter")
    tab.page.unroute("**/api/edits")
    expect(tab.status).to_contain_text("Every label is saved")
    assert app.count_labels() == {"sunflowers": 2}


def test_double_click_does_not_label_the_next_batch(app, tab):
    batch = tab.list_ids()
    app.label_correctly(batch[:-1])
    expect(tab.page.locator(".card.labelled")).to_have_count(9)
    box = tab.page.locator(".card.seen .main").nth(9).bounding_box()
    tab.page.mouse.click(box["x"] + 40, box["y"] + 15)
    tab.page.locator(f".card.seen:not([data-id='{batch[-1]}'], .labelled)").nth(9).wait_for()
    tab.page.mouse.down(click_count=2)
    tab.page.mouse.up(click_count=2)
    tab.wait_until_idle()
    assert len(app.snapshot.labels) == 19


def test_enter_does_not_label_a_photo_that_has_not_loaded(app, site):
    app.label_first(red=3, green=3, blue=3)
    site.open_tab(routes={"**/images/**": abort_request}).press("Enter")
    assert len(app.snapshot.labels) == 9


def test_select_all_labels_only_the_photos_that_were_on_screen(workspace, site):
    workspace.write_photos(red=40)
    app = workspace.start()
    app.label_first(red=6, green=3, blue=3)
    tab = site.open_tab("#class/red")
    tab.wait_until_ready()
    below_screen = set(tab.list_ids()[15:]) - app.snapshot.labels.keys()
    tab.press("Control+a", "Enter")
    assert len(app.snapshot.labels) > 12
    assert below_screen - app.snapshot.labels.keys() == below_screen != set()


# Two tabs


def test_stale_tab_does_not_overwrite_a_newer_label(app, site):
    app.label_first(red=3, green=3, blue=3)
    tab = site.open_tab(routes={"**/api/version": abort_request})
    tab.wait_until_ready()
    key = tab.get_current_id()
    other_tab = site.open_tab()
    other_tab.type_label("newer")
    tab.press("Enter")
    expect(tab.page.locator("#errors")).to_contain_text("changed in another tab")
    expect(tab.cards.first.locator(".main .name")).to_have_text("newer")
    assert app.snapshot.labels[key] == "newer"


def test_rename_appears_in_the_other_tab(site, tab):
    other_tab = site.open_tab("#class/red")
    other_tab.press("F2")
    other_tab.type_label("crimson")
    expect(tab.page.locator("#classes .name")).to_have_text(["blue", "crimson", "green"])


def test_undo_is_disabled_for_the_other_tabs_edit(site, tab):
    site.open_tab().type_label("newer")
    expect(tab.page.locator("#classes")).to_contain_text("newer")
    expect(tab.page.locator("#undo")).to_be_disabled()


# Failures


def test_failed_request_is_shown_and_retried(app, site):
    app.label_first(red=3, green=3, blue=3)
    tab = site.open_tab(routes={"**/api/edits": abort_request})
    tab.wait_until_ready()
    tab.press("Enter")
    expect(tab.status).to_have_text("1 change not saved")
    tab.page.unroute("**/api/edits")
    expect(tab.status).to_contain_text("Every label is saved")
    assert len(app.snapshot.labels) == 10


def test_full_disk_is_shown_and_the_label_is_saved_later(app, tab, fill_disk):
    fill_disk()
    tab.press("Enter")
    expect(tab.page.locator("#errors")).to_contain_text("No space left")
    expect(tab.status).to_have_text("1 change not saved")
    fill_disk(False)
    expect(tab.status).to_contain_text("Every label is saved")
    assert len(app.snapshot.labels) == 10


def test_old_tab_sends_its_label_after_a_restart(app, site, tab):
    site.stop_server()
    tab.press("Enter")
    app.restart()
    site.start_server()
    expect(tab.page.locator("#errors")).to_contain_text("was restarted")
    site.open_tab()
    expect(tab.status).to_contain_text("Every label is saved")
    assert len(app.snapshot.labels) == 10


def test_old_address_explains_itself_after_a_restart(site, tab):
    site.stop_server()
    site.start_server()
    tab.page.reload()
    expect(tab.page.locator("h1")).to_have_text("This address is out of date")


@contextmanager
def run_label_command(*options):
    command = [sys.executable, "-m", "kshot_jax.cli", "label", "photos", "-o", "m.kshot", "--no-browser", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, re.search(r"http://\S+", process.stdout.readline())[0]
        finally:
            process.kill()


def test_label_command_keeps_labels_through_a_kill(site):
    with run_label_command("--backbone=cifar100-cnn") as (process, url):
        tab = site.open_tab(url=url)
        for name in ("tea", "milk"):
            tab.wait_until_ready()
            tab.type_label(name)
    with run_label_command() as (process, url):
        expect(site.open_tab(url=url).page.locator("#classes .name")).to_have_text(["milk", "tea"])
        process.send_signal(signal.SIGINT)
        assert "holds 2 labels of 2 classes" in process.stdout.read()
        assert process.wait() == 0
    assert ks.load_model("m.kshot").classes == ["milk", "tea"]


# A changing collection


def test_class_grid_fills_during_embedding(workspace, site):
    workspace.pause_embedding()
    app = workspace.start()
    app.label_first(red=2, green=2, blue=2)
    tab = site.open_tab("#class/red")
    expect(tab.page.locator("#embedding-text")).to_have_text("Embedded 16 of 36")
    app.resume_embedding()
    expect(tab.cards).to_have_count(12)


def test_save_csv_asks_before_a_partial_result(workspace, site):
    workspace.pause_embedding()
    workspace.start()
    tab = site.open_tab()
    tab.click_button("Save CSV")
    expect(tab.page.locator("#confirmation")).to_contain_text("Only 16 of 36 photos")
    with tab.page.expect_download() as download:
        tab.click_button("Save anyway")
    assert download.value.suggested_filename == "labels-partial.csv"


def test_deleted_file_leaves_the_grid(app, tab):
    key = tab.get_current_id()
    app.snapshot.collection.path_by_hash[key].unlink()
    expect(tab.page.locator(f"[data-id='{key}']")).to_have_count(0)


def test_page_labels_a_collection_of_20000_photos(workspace, site, monkeypatch):
    rng = np.random.default_rng(0)
    features = (np.eye(4, 16)[np.arange(20_000) % 4] + rng.normal(0, 0.1, (20_000, 16))).astype(np.float32)
    hash_by_path = {Path(f"class{row % 4}/{row}.png"): f"{row:064}" for row in range(20_000)}
    updates = iter(
        [(ScanProgress(20_000, 20_000, {}, True), Collection(hash_by_path, features, build_graph(features)))]
    )
    thumbnail = routes.encode_thumbnail(Path("photos/red/0.png"), 8)
    monkeypatch.setattr(routes, "encode_thumbnail", lambda *arguments: thumbnail)
    store = LabelStore(workspace.model_path, workspace.backbone, use_names=False)
    context = start_session(store, SimpleNamespace(scan=lambda _: updates), 20_000, [], Path("sorted"))
    workspace.attach(workspace.exit_stack.enter_context(context))
    tab = site.open_tab()
    for _ in range(4):
        tab.wait_until_ready()
        tab.type_label(tab.get_current_true_class())
    expect(tab.page.locator("#accuracy-detail")).to_contain_text("all 20,000 photos: 4 labelled")


# Views


def test_unknown_group_is_named_in_one_step(app, site):
    app.label_first(red=4, green=4)
    app.wait_until_analyzed()
    tab = site.open_tab("#unknown")
    group = app.get_state("unknown")["groups"][0]["ids"]
    tab.page.locator(f".card.seen[data-id='{group[-1]}']").wait_for()
    expect(tab.page.locator(".card.seen").nth(len(group) - 1)).to_be_visible()
    tab.click_button("Name these")
    tab.type_label("blue")
    assert {key for key, label in app.snapshot.labels.items() if label == "blue"} == set(group)


def test_corner_shows_an_interval_that_allows_for_unnamed_classes(workspace, site):
    workspace.write_photos(yellow=12, white=12)
    workspace.enable_names()
    workspace.start()
    tab = site.open_tab()
    for name in ("red", "green"):
        tab.press("+")
        tab.type_label(name)
    lower_percent = re.match(r"(\d+)–\d+% right", tab.page.locator("#accuracy-interval").inner_text())[1]
    assert int(lower_percent) <= 40


def test_viewer_shows_the_nearest_labelled_photos(tab):
    true_class = tab.get_current_true_class()
    tab.press(".")
    expect(tab.page.locator("#viewer figcaption")).to_have_text([true_class] * 3)


def test_other_photos_never_repeats_a_batch(tab):
    shown = tab.list_ids()
    for _ in range(2):
        tab.click_button("Other photos")
        shown += tab.list_ids()
    assert len(set(shown)) == len(shown) > 20


def test_reload_keeps_the_view(tab):
    tab.press("[")
    tab.page.reload()
    expect(tab.page.locator("h1")).to_have_text("red")


def test_rename_to_an_existing_class_asks_before_merging(app, tab):
    tab.press("[", "F2")
    tab.type_label("GREEN")
    expect(tab.page.locator("#confirmation-title")).to_have_text("Merge “red” into “green”?")
    assert "red" in app.count_labels()
    tab.page.locator("#confirmation-accept").click()
    expect(tab.page.locator("#classes .name")).to_have_text(["blue", "green"])


def test_merge_them_asks_before_merging(app, site):
    app.label_first(red=12, green=6)
    app.set_labels(dict.fromkeys(app.list_ids("red")[::2], "scarlet"))
    tab = site.open_tab("#suspects")
    tab.click_button("Merge them")
    expect(tab.page.locator("#confirmation-title")).to_have_text("Merge “scarlet” into “red”?")


def test_suspect_label_is_kept_with_one_key(app, site):
    app.label_first(red=5, green=5)
    key = app.list_ids("red")[5]
    app.set_labels({key: "green"})
    tab = site.open_tab("#suspects")
    tab.wait_until_ready()
    tab.press("-")
    assert app.snapshot.review.kept == {(key, "green")}


# Search


def search_text(tab, text):
    tab.press("Control+f")
    tab.type_label(text)
    tab.wait_until_ready()


def test_text_search_finds_a_rare_class_and_labels_it_in_bulk(workspace, site):
    workspace.write_photos(yellow=3)
    workspace.enable_names()
    app = workspace.start()
    tab = site.open_tab()
    search_text(tab, "yellow")
    tab.wait_until_seen(3)
    tab.press("Shift+ArrowRight", "Shift+ArrowRight", "/", "Enter")
    assert app.snapshot.labels == dict.fromkeys(app.list_ids("yellow"), "yellow")

    search_text(tab, f"{MARKUP} 50%/red")
    tab.page.reload()
    expect(tab.page.locator("h1")).to_have_text(f"“{MARKUP} 50%/red”")
    assert tab.get_current_true_class() == "red"
    assert len(app.snapshot.labels) == 3


def test_search_box_keeps_the_focus_when_the_next_batch_loads(workspace, site):
    workspace.enable_names()
    app = workspace.start()
    tab = site.open_tab()
    batch = tab.list_ids()
    tab.press("Control+f", "r")
    app.label_correctly(batch)
    expect(tab.page.locator(f"[data-id='{batch[0]}']")).to_have_count(0)
    tab.type_label("ed")
    expect(tab.page.locator("h1")).to_have_text("“red”")


def test_more_like_this_takes_a_photo_or_a_selection(app, tab):
    key = tab.get_current_id()
    tab.current_card.hover()
    tab.click_button("More like this")
    assert tab.list_ids()[0] == key
    assert {app.get_true_class(other) for other in tab.list_ids()[:9]} == {app.get_true_class(key)}
    tab.press("Shift+ArrowRight", "*")
    expect(tab.page.locator(".badge", has_text="Example")).to_have_count(2)
    tab.page.go_back()
    expect(tab.page.locator("h1")).to_have_text("More like this photo")
    expect(tab.page.locator("#search-input")).to_be_hidden()


def test_page_says_how_far_the_cascade_is(workspace, site):
    workspace.enable_cascade()
    app = workspace.start()
    app.refine_photos(1)
    tab = site.open_tab()
    expect(tab.page.locator("#embedding-text")).to_have_text("Refined 8 of 36")
    with tab.page.expect_response("**/api/priority"):
        tab.page.goto(f"{site.url}#search/blue/")
    expect(tab.page.locator("#hints")).to_contain_text("compared with 8 of 36 photos")
    expect(tab.page.locator(".badge", has_text="Estimated")).to_have_count(28)
    tab.click_button("Save CSV")
    expect(tab.page.locator("#confirmation")).to_contain_text("Still to be refined: 28 photos")
    tab.press("Escape")
    app.refine_photos()
    expect(tab.page.locator("#embedding")).to_be_hidden()
    tab.click_button("Search again")
    expect(tab.page.locator("#hints")).to_be_empty()


# The audit and the outputs


def test_audit_starts_only_on_its_button(app, tab):
    tab.press("]", "]", "]")
    assert app.snapshot.audit is None
    tab.click_button("Start the audit")
    expect(tab.page.locator("#audit h2")).to_have_text("0 of 27 checked")


def test_audit_result_sets_the_error_rate_of_sort(app, site):
    app.label_first(red=2, green=2, blue=2)
    app.label_correctly(app.start_audit(10))
    tab = site.open_tab("#audit")
    tab.click_button("10% wrong accepts 20 of 20")
    tab.click_button("Sort at this rate")
    tab.page.locator("#confirmation-accept").click()
    expect(tab.page.get_by_role("heading", name="Sorted", exact=True)).to_be_visible()
    expect(tab.page.locator("#confirmation-text")).to_contain_text("Accepted 20 of 20")
    assert len(list(Path("m-sorted/red").glob("*.png"))) == 12


def test_enter_after_save_csv_confirms_a_prediction(app, tab):
    with tab.page.expect_download() as download:
        tab.click_button("Save CSV")
    tab.press("Enter")
    with open(download.value.path(), encoding="utf-8-sig") as file:
        assert len(list(csv.DictReader(file))) == 36
    assert len(app.snapshot.labels) == 10


# Layout

FIND_CLIPPED_ELEMENTS = """() => [...document.querySelectorAll(
    "#outputs button, #selection button, header button, .card .name, #save-status"
)].filter((element) => {
    const box = element.getBoundingClientRect();
    const limit = (element.closest("aside, .card") ?? document.body).getBoundingClientRect();
    const isOutside = box.left < limit.left || box.right > limit.right;
    return box.width && (isOutside || element.scrollWidth > element.clientWidth + 1);
}).map((element) => element.textContent)"""


def test_layout_clips_no_control_or_name(app, site):
    app.label_first(red=3, green=3)
    app.rename_class("red", "long-sleeved red shirt with a rather_long_unbroken_class_name")
    tab = site.open_tab()
    tab.press("Control+a")
    for width in (480, 800, 1280):
        tab.page.set_viewport_size({"width": width, "height": 800})
        assert tab.page.evaluate(FIND_CLIPPED_ELEMENTS) == []


def test_class_colors_are_distinct(app, site):
    app.set_labels({key: f"class {index}" for index, key in enumerate(app.snapshot.collection.hashes[:20])})
    dots = site.open_tab().page.locator("#classes .dot")
    assert len(set(dots.evaluate_all("(dots) => dots.map((dot) => dot.style.background)"))) == 20


def test_dialogs_close_by_button(tab):
    for key in ("/", ".", "?"):
        tab.press(key)
        tab.page.locator("dialog[open]").get_by_role("button", name="Close").click()
        expect(tab.page.locator("dialog[open]")).to_have_count(0)
