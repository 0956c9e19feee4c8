"""Times the labelling page: its requests on 20,000 photos, and how soon it is usable on a new collection.

    python benchmarks/page.py requests [collections-features.npz]
    python benchmarks/page.py start DIRECTORY

For `requests`, the file holds `NAME/x` and `NAME/y` for one or more collections, whose rows are interpolated up to
20,000. Without it, the features are synthetic. The background jobs run as they do under `kshot label`, and each label
is written to disk. `start` runs `kshot label` on copies of the photos that are not in the embedding cache.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
import uuid
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from results import save_table

from kshot_jax.backbones.registry import Backbone
from kshot_jax.collection.graph import build_graph
from kshot_jax.data.directories import find_images
from kshot_jax.data.views import Preprocessing
from kshot_jax.report.tables import Number, Table
from kshot_jax.web.label_store import LabelStore
from kshot_jax.web.server import create_app
from kshot_jax.web.session import start_session
from kshot_jax.web.snapshot import Collection, ScanProgress

PHOTO_COUNT = 20_000
FEATURE_COUNT = 1176
CLASS_COUNT = 20
BATCH_COUNT = 2
BATCH_SIZE = 10
SECONDS_BETWEEN_LABELS = 0.5
POLL_SECONDS = 0.1
RATE_INTERVAL = (32, 80)  # in photos, after the networks are compiled


def create_features(path):
    """Return features `[PHOTO_COUNT, d]` and their classes, which have a long tail."""
    rng = np.random.default_rng(0)
    frequencies = 1 / np.arange(1, CLASS_COUNT + 1)
    classes = rng.choice(CLASS_COUNT, PHOTO_COUNT, p=frequencies / frequencies.sum())
    if path is None:
        means = rng.normal(0, 0.2, (CLASS_COUNT, FEATURE_COUNT))
        return ((means[classes] + rng.normal(size=(PHOTO_COUNT, FEATURE_COUNT))) / 35).astype(np.float32), classes
    with np.load(path) as arrays:
        sources = [(arrays[key], arrays[f"{key[:-1]}y"]) for key in arrays if key.endswith("/x")]
    examples = [x[y == label].astype(np.float32) for x, y in sources for label in np.unique(y)]
    features = np.empty((PHOTO_COUNT, examples[0].shape[1]), np.float32)
    for label in range(CLASS_COUNT):
        rows = np.flatnonzero(classes == label)
        first, second = examples[label][rng.integers(len(examples[label]), size=(2, len(rows)))]
        features[rows] = first + rng.random((len(rows), 1)) * (second - first)
    return features, classes


def measure_requests(collection, classes, label_count, directory):
    """Return the seconds of each label, up to the refreshed cards, and of each batch of suggestions."""

    def embed_names(prompts):
        labels = [int("".join(filter(str.isdigit, prompt)) or 0) for prompt in prompts]
        means = np.stack([collection.features[classes == label][:5].mean(axis=0) for label in labels])
        return means / np.linalg.norm(means, axis=1, keepdims=True)

    backbone = Backbone("synthetic", "synthetic", (Preprocessing(224, 224),) * 2, None, embed_names=embed_names)
    store = LabelStore(directory / f"{label_count}.kshot", backbone, use_names=True)
    updates = iter([(ScanProgress(PHOTO_COUNT, PHOTO_COUNT, {}, True), collection)])
    with start_session(store, SimpleNamespace(scan=lambda _: updates), PHOTO_COUNT, [], directory) as session:
        client = create_app(session, "token", 80).test_client()

        def post_request(route, **body):
            response = client.post(f"/token/api/{route}", json={"client": "a", "id": uuid.uuid4().hex, **body})
            assert response.status_code == 200, response.json
            return response.json

        def label_photos(keys):
            labels = [{"id": key, "label": f"class {classes[int(key)]}"} for key in keys]
            post_request("edits", action="label", labels=labels, creates_class=True)

        while not session.worker.snapshot.progress.is_complete:
            time.sleep(0.05)
        label_photos(collection.hashes[:label_count])
        post_request("suggestions", count=BATCH_SIZE, passed_ids=[])
        while store.pending_path.exists():
            time.sleep(0.05)
        label_seconds = []
        batch_seconds = []
        for _ in range(BATCH_COUNT):
            start_time = time.perf_counter()
            keys = [card["id"] for card in post_request("suggestions", count=BATCH_SIZE, passed_ids=[])["cards"]]
            batch_seconds.append(time.perf_counter() - start_time)
            for key in keys:
                time.sleep(SECONDS_BETWEEN_LABELS)
                start_time = time.perf_counter()
                label_photos([key])
                client.get("/token/api/state", query_string={"shown": ".".join(keys)})
                label_seconds.append(time.perf_counter() - start_time)
    return label_seconds, batch_seconds


def save_request_table(arguments):
    features, classes = create_features(arguments.features)
    hash_by_path = {Path(f"{row}.jpg"): f"{row:064}" for row in range(PHOTO_COUNT)}
    collection = Collection(hash_by_path, features, build_graph(features))
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        for label_count in arguments.labels:
            label_seconds, batch_seconds = measure_requests(collection, classes, label_count, Path(directory))
            seconds = (np.median(label_seconds), max(label_seconds), max(batch_seconds))
            rows.append([f"{label_count:,}", *(Number(value, ".2f") for value in seconds)])
    caption = (
        f"Server time on {PHOTO_COUNT:,} embedded photos of {CLASS_COUNT} named classes, with the background jobs "
        "running. A label's time includes writing it to disk, refitting the posterior and refreshing the cards."
    )
    columns = ["Labels so far", "A label, median (s)", "A label, slowest (s)", "Next batch, slowest (s)"]
    save_table("page", "requests", Table("Labelling page: response times", caption, columns, rows))


def copy_uncached_photos(source, target):
    """Copy the photos with random trailing bytes, which change their hashes and not their pixels."""
    target.mkdir()
    for index, path in enumerate(find_images(source, print)):
        (target / f"{index}{path.suffix}").write_bytes(path.read_bytes() + uuid.uuid4().bytes)


def measure_start(source, is_exact):
    """Return the photo count, and the seconds until the first suggestions and until the page has every photo."""
    with tempfile.TemporaryDirectory() as directory:
        copy_uncached_photos(source, Path(directory, "photos"))
        options = [f"{directory}/photos", "-o", f"{directory}/m.kshot", "--no-browser", *["--exact"] * is_exact]
        start_time = time.perf_counter()
        command = [sys.executable, "-m", "kshot_jax.cli", "label", *options]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
            try:
                return follow_start(re.search(r"http://\S+", process.stdout.readline())[0], start_time, is_exact)
            finally:
                process.kill()


def follow_start(url, start_time, is_exact):
    """Send the requests of a browser tab. With `is_exact`, extrapolate the second time from the embedding rate."""

    def send_request(route, **body):
        content = json.dumps({"client": "a", **body}).encode() if body else None
        request = urllib.request.Request(f"{url}api/{route}", content, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request) as response:
            return json.load(response)

    def wait_for_summary(condition):
        while not condition(summary := send_request("state")["summary"]):
            time.sleep(POLL_SECONDS)
        return summary, time.perf_counter() - start_time

    wait_for_summary(lambda summary: summary["unknown_count"])
    cards = send_request("suggestions", count=BATCH_SIZE, passed_ids=[])["cards"]
    first_seconds = time.perf_counter() - start_time
    send_request("priority", ids=[card["id"] for card in cards])
    if not is_exact:
        summary, seconds = wait_for_summary(lambda summary: not summary["is_embedding"])
        return summary["file_count"], first_seconds, seconds
    (early, early_seconds), (late, late_seconds) = (
        wait_for_summary(lambda summary, count=count: summary["read_count"] >= min(count, summary["file_count"]))
        for count in RATE_INTERVAL
    )
    seconds_per_photo = (late_seconds - early_seconds) / max(late["read_count"] - early["read_count"], 1)
    remaining_count = late["file_count"] - late["read_count"]
    return late["file_count"], first_seconds, late_seconds + remaining_count * seconds_per_photo


def save_start_table(arguments):
    rows = []
    for name, is_exact in (("Default (cascade)", False), ("--exact", True)):
        photo_count, *seconds = measure_start(arguments.directory, is_exact)
        rows.append([name, *map(Number, seconds)])
    caption = (
        f"One run of `kshot label` on {photo_count:,} photos ({arguments.directory.name}) with the default backbone, "
        "from the start of the command, with downloaded weights and no cached embeddings. Under the cascade most "
        "photos then have approximate features, which are refined in the background. The last time of `--exact` is "
        f"derived from its rate between photos {RATE_INTERVAL[0]} and {RATE_INTERVAL[1]}."
    )
    columns = ["Mode", "First suggestions (s)", "Every photo on the page (s)"]
    save_table("page", "start", Table("Labelling page: time until it is usable", caption, columns, rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("requests")
    command.add_argument("features", nargs="?", type=Path)
    command.add_argument("--labels", nargs="+", type=int, default=[100, 250, 1000], help="labels given beforehand")
    command.set_defaults(run=save_request_table)
    command = commands.add_parser("start")
    command.add_argument("directory", type=Path, help="about 500 photos")
    command.set_defaults(run=save_start_table)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
