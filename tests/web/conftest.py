"""A labelling session in this process, on small synthetic photos and a stub backbone."""

import errno
import itertools
import os
import threading
import time
import uuid
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from kshot_jax.backbones.registry import Backbone
from kshot_jax.data.views import Preprocessing
from kshot_jax.photos import cascade, collection_backbone
from kshot_jax.web import scanner as scanner_module
from kshot_jax.web import session as session_module
from kshot_jax.web.server import create_app

COLORS = {
    "red": (220, 30, 30),
    "green": (30, 200, 30),
    "blue": (30, 30, 220),
    "yellow": (230, 220, 30),
    "white": (235, 235, 235),
    "black": (20, 20, 20),
}
FEATURE_COUNT = 48
TIMEOUT_SECONDS = 240
BASE_URL = "http://127.0.0.1:8123"


def embed_colors(colors):
    """Return unit vectors that are nearly orthogonal for different COLORS, and close for similar colors."""
    rng = np.random.default_rng(0)
    angles = np.asarray(colors, float) @ rng.normal(0, 1 / 45, (3, FEATURE_COUNT // 2))
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32) / np.sqrt(FEATURE_COUNT / 2)


def embed_pixels(pixels):
    noise = (pixels[:, :4, :4] - pixels.mean(axis=(1, 2), keepdims=True)).reshape(len(pixels), FEATURE_COUNT)
    return (embed_colors(pixels.mean(axis=(1, 2))) + noise / 250).astype(np.float32)


def embed_color_names(prompts):
    return embed_colors([next((COLORS[name] for name in COLORS if name in text), (0, 255, 255)) for text in prompts])


class Workspace:
    """A collection whose directories name the photos' true classes, and the sessions on it."""

    model_path = Path("m.kshot")
    collection_path = Path("photos")

    def __init__(self, monkeypatch):
        self.backbone = Backbone("stub", "stub", (Preprocessing(8, 8), Preprocessing(10, 8)), embed_pixels)
        self.session = None
        self.embedding_permits = None  # A semaphore, from which each chunk of the collection takes one.
        self.refinement_permits = None  # The same for each chunk that the costly member embeds in the background.
        self._monkeypatch = monkeypatch
        self.exit_stack = ExitStack()
        self._photo_indices = itertools.count()
        monkeypatch.setattr(collection_backbone, "load_backbone", lambda name: self.backbone)
        for module in (session_module, collection_backbone):
            monkeypatch.setattr(
                module, "load_matching_backbone", lambda identity, *_: self.backbone.with_views(identity["views"])
            )
        for name in ("SCAN_INTERVAL", "RELOAD_INTERVAL", "ANALYSIS_INTERVAL"):
            monkeypatch.setattr(session_module, name, 0.1)
        embed_chunk = session_module.Scanner._embed_chunk

        def embed_chunk_when_permitted(scanner, stamps):
            if self.embedding_permits:
                self.embedding_permits.acquire()
            embed_chunk(scanner, stamps)

        monkeypatch.setattr(session_module.Scanner, "_embed_chunk", embed_chunk_when_permitted)

    def write_photos(self, directory=collection_path, **counts):
        for name, count in counts.items():
            (directory / name).mkdir(parents=True, exist_ok=True)
            for index in itertools.islice(self._photo_indices, count):
                rng = np.random.default_rng(index)
                pixels = np.array(COLORS[name]) + rng.normal(0, 5, 3) + rng.normal(0, 12, (8, 8, 3))
                Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(directory / name / f"{index}.png")

    def enable_names(self):
        self.backbone = self.backbone._replace(embed_names=embed_color_names)

    def enable_cascade(self):
        """Use a backbone of two members, of which the costly one waits for `refinement_permits`."""

        def embed_mean_colors(pixels):
            return embed_colors(pixels.mean(axis=(1, 2)))

        # New fingerprints keep other tests' features out of this test's cache.
        members = tuple(
            Backbone("member", uuid.uuid4().hex, self.backbone.views, embed, feature_count=FEATURE_COUNT)
            for embed in (embed_pixels, embed_mean_colors)
        )
        self.backbone = self.backbone._replace(
            members=members,
            embed_names=lambda prompts: np.pad(embed_color_names(prompts), ((0, 0), (0, FEATURE_COUNT))),
        )
        self.refinement_permits = threading.Semaphore(0)
        refine_chunk = session_module.Scanner._refine_chunk

        def refine_chunk_when_permitted(scanner, *arguments):
            if len(scanner._stamps) == len(scanner.list_files()):  # Every photo has its cheap features.
                self.refinement_permits.acquire()
            return refine_chunk(scanner, *arguments)

        self._monkeypatch.setattr(cascade, "MIN_PHOTO_COUNT", 20)
        self._monkeypatch.setattr(scanner_module, "_REBUILD_TIME_FRACTION", 1)
        self._monkeypatch.setattr(session_module.Scanner, "_refine_chunk", refine_chunk_when_permitted)

    def refine_photos(self, chunk_count=1000):
        """Let the costly member embed this many chunks of 8 photos, and wait until they are published."""
        expected_count = max(len(self.snapshot.collection.approximate_hashes) - 8 * chunk_count, 0)
        self.refinement_permits.release(chunk_count)
        self.wait_until(lambda: len(self.snapshot.collection.approximate_hashes) <= expected_count)

    def pause_embedding(self):
        """Let the next session embed only its first chunk, of 16 photos."""
        self.embedding_permits = threading.Semaphore(1)

    def resume_embedding(self):
        if self.embedding_permits:
            self.embedding_permits.release(1000)

    def start(self, *sources, **options):
        """Start a session, and wait until it has embedded all that it may."""
        context = session_module.open_session(
            [*map(Path, sources)] or [self.collection_path], self.model_path, **options
        )
        self.attach(self.exit_stack.enter_context(context))
        self.wait_until(
            lambda: self.snapshot.posterior if self.embedding_permits else self.snapshot.progress.is_complete
        )
        return self

    def attach(self, session):
        self.session = session
        self.client = create_app(session, "secret", 8123).test_client()

    def stop(self):
        self.resume_embedding()
        if self.refinement_permits:
            self.refinement_permits.release(1000)
        self.exit_stack.close()

    def restart(self):
        self.stop()
        return self.start()

    @property
    def snapshot(self):
        return self.session.worker.snapshot

    @staticmethod
    def wait_until(condition):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def wait_until_analyzed(self):
        self.wait_until(lambda: self.snapshot.analysis.fit_version == self.snapshot.fit_version)

    def list_ids(self, true_class):
        return [key for path, key in self.snapshot.collection.hash_by_path.items() if path.parent.name == true_class]

    def get_true_class(self, key):
        return self.snapshot.collection.path_by_hash[key].parent.name

    def get(self, path, **query):
        return self.client.get(f"/secret/{path}", query_string=query, base_url=BASE_URL)

    def post(self, path, status=200, **body):
        response = self.client.post(f"/secret/api/{path}", json={"client": "a", **body}, base_url=BASE_URL)
        assert response.status_code == status, response.text
        return response

    def submit_edit(self, action, status=200, **fields):
        defaults = {"id": uuid.uuid4().hex, "version": self.snapshot.version}
        return self.post("edits", status, action=action, **defaults | fields).json

    def set_labels(self, labels, status=200, seen_labels=None, **fields):
        seen_labels = self.snapshot.labels if seen_labels is None else seen_labels
        items = [{"id": key, "label": label, "seen_label": seen_labels.get(key)} for key, label in labels.items()]
        return self.submit_edit("label", status, labels=items, **{"creates_class": True} | fields)

    def label_first(self, **counts):
        """Give the first photos of each true class their correct label."""
        self.set_labels({key: name for name, count in counts.items() for key in self.list_ids(name)[:count]})

    def rename_class(self, name, new_name, status=200, **fields):
        return self.submit_edit(
            "rename-class", status, name=name, new_name=new_name, **{"allows_merge": False} | fields
        )

    def start_audit(self, sample_size):
        """Start an audit, and return the IDs of its sample."""
        self.submit_edit("start-audit", sample_size=sample_size)
        return list(self.snapshot.audit.get_sample_predictions())

    def label_correctly(self, keys):
        self.set_labels({key: self.get_true_class(key) for key in keys})

    def get_state(self, view="suggested", **query):
        return self.get("api/state", view=view, client="a", **{"count": 60} | query).json

    def get_summary(self):
        return self.get_state()["summary"]

    def count_labels(self):
        return {row["name"]: row["labelled_count"] for row in self.get_summary()["classes"]}


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A workspace with 12 photos of each of three classes, and no session yet."""
    monkeypatch.chdir(tmp_path)
    workspace = Workspace(monkeypatch)
    workspace.write_photos(red=12, green=12, blue=12)
    yield workspace
    workspace.stop()


@pytest.fixture
def app(workspace):
    """A workspace with a running session."""
    return workspace.start()


@pytest.fixture
def fill_disk(monkeypatch):
    """Return a function that makes every atomic write fail as on a full disk or, given False, succeed again."""

    fsync = os.fsync

    def raise_no_space(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    return lambda is_full=True: monkeypatch.setattr(os, "fsync", raise_no_space if is_full else fsync)
