import hashlib
import http.server
import shutil
import threading

import numpy as np
import pytest
from PIL import Image

from image_factory import draw_image, write_image_tree
from pneumo.data.sources import archives
from pneumo.data.sources.archives import fetch_kermany
from pneumo.utils.errors import PneumoError
from source_factory import read_listing

NAMES = [f"{split}/{label}/{n}.jpeg" for split in ("train", "test") for label in ("NORMAL", "PNEUMONIA") for n in "ab"]


def test_medmnist_is_extracted(tmp_path, monkeypatch):
    monkeypatch.setenv("PNEUMO_CACHE", str(tmp_path / "cache"))
    arrays = {
        f"{s}_images": np.stack([draw_image(n), draw_image(n + 5)]) for n, s in enumerate(["train", "val", "test"])
    }
    labels = {f"{split}_labels": np.array([[1], [0]], np.uint8) for split in ("train", "val", "test")}
    np.savez_compressed(tmp_path / "pneumoniamnist_128.npz", **arrays, **labels)
    listing = read_listing(tmp_path / "pneumoniamnist_128.npz")
    (path,) = listing.table.query("split == 'test' and label == 'PNEUMONIA'").path
    assert len(listing.table) == 6
    assert np.array_equal(Image.open(listing.root / path), draw_image(2))
    with pytest.raises(PneumoError, match="only MedMNIST set"):
        read_listing((tmp_path / "pneumoniamnist_128.npz").rename(tmp_path / "breastmnist.npz"))


@pytest.fixture
def failures():
    """The responses to the next requests: "drop" closes the connection, and a number is an HTTP status."""
    return []


@pytest.fixture
def served_archive(tmp_path, monkeypatch, failures):
    monkeypatch.setenv("PNEUMO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(archives, "RETRY_DELAY_SECONDS", 0)
    write_image_tree(tmp_path / "content/chest_xray", NAMES)
    shutil.make_archive(tmp_path / "set", "zip", tmp_path / "content")

    class Handler(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=tmp_path)

        def do_GET(self):
            failure = failures.pop(0) if failures else None
            if "python" in self.headers["User-Agent"].lower():
                self.send_error(403)
            elif failure == "drop":
                with self.send_head() as file:
                    self.wfile.write(file.read(100))
            elif failure:
                self.send_error(failure)
            else:
                super().do_GET()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        digest = hashlib.sha256((tmp_path / "set.zip").read_bytes()).hexdigest()
        yield f"http://127.0.0.1:{server.server_port}/set.zip", digest
        server.shutdown()


def test_download_retries_only_transient_errors(served_archive, failures):
    failures += [403, "drop", "drop", "drop", "drop", 503]
    with pytest.raises(PneumoError, match="403 Forbidden"):
        fetch_kermany(*served_archive)
    assert len(failures) == 5
    with pytest.raises(PneumoError, match="the connection failed"):
        fetch_kermany(*served_archive)
    assert len(read_listing(fetch_kermany(*served_archive)).table) == len(NAMES)
    assert not failures


def test_download_is_cached(tmp_path, served_archive):
    fetch_kermany(*served_archive)
    (tmp_path / "set.zip").unlink()
    assert len(read_listing(fetch_kermany(*served_archive)).table) == len(NAMES)


def test_failed_download_suggests_alternatives(tmp_path, served_archive):
    url, digest = served_archive
    with pytest.raises(PneumoError, match="wrong checksum"):
        fetch_kermany(url, "0" * 64)
    with pytest.raises(PneumoError) as failure:
        fetch_kermany(url + "x", digest)
    target = tmp_path / "cache/ChestXRay2017.zip"
    assert all(part in str(failure.value) for part in (url, str(target), "data.root=", "data=demo"))
    shutil.copy(tmp_path / "set.zip", target)
    assert (fetch_kermany(url + "x", digest) / "chest_xray/train").is_dir()
