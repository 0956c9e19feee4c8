import functools
import hashlib
import http.server
import io
import tarfile
import threading

import numpy as np
import pytest

from kshot_jax import InputError
from kshot_jax.data import cifar100


@pytest.fixture
def archive(tmp_path, monkeypatch):
    """The official layout, with fewer images."""
    monkeypatch.setattr(cifar100, "_IMAGES_PER_CLASS", {"train.bin": 2, "test.bin": 1})
    monkeypatch.setenv("KSHOT_DATA_DIR", str(tmp_path / "data"))
    path = tmp_path / cifar100.ARCHIVE
    with tarfile.open(path, "w:gz") as tar:
        for name, count in (("train.bin", 200), ("test.bin", 100)):
            records = np.random.default_rng(0).integers(0, 9, (count, 3074), np.uint8)
            records[:, 1] = np.arange(count) % 100
            records[:, 2 + 1024 + 3 * 32 + 5] = 200  # Green, at row 3 and column 5.
            member = tarfile.TarInfo(f"cifar-100-binary/{name}")
            member.size = records.size
            tar.addfile(member, io.BytesIO(records.tobytes()))
    return path


@pytest.fixture
def server(archive):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=archive.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{httpd.server_port}/"
        httpd.shutdown()


def test_fetch_archive_downloads_once(archive, server):
    data = cifar100.read_archive(
        cifar100.fetch_archive(server + archive.name, hashlib.sha256(archive.read_bytes()).hexdigest())
    )
    assert data.x.shape == (300, 32, 32, 3)
    assert data.is_test.sum() == 100
    assert data.class_names[data.y[0]] == "apple"
    assert (data.x[:, 3, 5, 1] == 200).all()
    assert cifar100.fetch_archive(server + "gone", "0") == cifar100.get_data_directory() / archive.name


@pytest.mark.parametrize("name", [cifar100.ARCHIVE, "missing"])
def test_fetch_archive_cleans_up_and_names_path_on_failure(server, name):
    with pytest.raises(InputError, match=f"put it at {cifar100.get_data_directory() / cifar100.ARCHIVE}"):
        cifar100.fetch_archive(server + name)
    assert not list(cifar100.get_data_directory().iterdir())


@pytest.mark.parametrize(
    "corrupt", [lambda b: b[:-9], lambda b: b[:5000] + bytes([b[5000] ^ 1]) + b[5001:], lambda b: b"<html>"]
)
def test_read_archive_rejects_corrupt_file(archive, corrupt):
    archive.write_bytes(corrupt(archive.read_bytes()))
    with pytest.raises(InputError, match="not the CIFAR-100 binary archive"):
        cifar100.read_archive(archive)
