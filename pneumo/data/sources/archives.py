"""Extract public data sets into class directories in the cache: Kermany's zip file and MedMNIST's .npz."""

import logging
import time
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

from pneumo.data.sources.vocabulary import CLASS_BY_DIGIT
from pneumo.utils import VERSION
from pneumo.utils.errors import PneumoError
from pneumo.utils.files import compute_fingerprint, get_cache_directory, get_cached_directory

log = logging.getLogger(__name__)

# Mendeley is reported to reject the default User-Agent of Python's libraries.
USER_AGENT = f"pneumo/{VERSION}"
MAX_ATTEMPTS = 3
RETRY_DELAY_SECONDS = 2.0


def fetch_kermany(url: str, sha256: str) -> Path:
    """Return the cached directory of the Kermany set. On first use, download it from `url` and verify `sha256`."""
    archive = get_cache_directory() / "ChestXRay2017.zip"

    def extract_archive(directory: Path) -> None:
        import pooch

        log.info(f"Fetching the Kermany set (1.2 GB, CC BY 4.0) into {archive.parent}")
        if not archive.exists():
            _download_archive(url, sha256, archive)
        elif pooch.file_hash(str(archive)) != sha256:  # the user saved this file, so it is not replaced
            raise PneumoError(f"{archive} has the wrong checksum: remove it, or extract it and use data.root=")
        with zipfile.ZipFile(archive) as contents:
            contents.extractall(directory)

    return get_cached_directory("kermany", extract_archive)


def extract_medmnist(file: Path) -> Path:
    """Return a cached directory with the images of `file`, a pneumoniamnist*.npz, as SPLIT/CLASS/IMAGE."""
    # All MedMNIST sets have the same arrays, so only the file name identifies what 0 and 1 mean.
    if "pneumonia" not in file.name.lower():
        raise PneumoError(f"{file} is not named pneumoniamnist*.npz, the only MedMNIST set whose labels are pneumonia")

    def write_images(directory: Path) -> None:
        for split in ("train", "val", "test"):
            for index, (image, label) in enumerate(zip(*_read_medmnist_split(file, split), strict=True)):
                path = directory / split / CLASS_BY_DIGIT[str(int(label))] / f"{split}_{index:05d}.png"
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(image).save(path, compress_level=1)

    fingerprint = compute_fingerprint([str(file), file.stat().st_size, file.stat().st_mtime_ns])
    return get_cached_directory(f"medmnist/{fingerprint}", write_images)


def _download_archive(url: str, sha256: str, archive: Path) -> None:
    """Retry after a connection error or a 5xx status, but not after a 4xx status or a checksum mismatch."""
    import pooch
    import requests

    pooch.get_logger().setLevel("ERROR")
    downloader = pooch.HTTPDownloader(progressbar=True, chunk_size=2**16, headers={"User-Agent": USER_AGENT})
    for attempt in range(1, MAX_ATTEMPTS + 1):
        try:
            pooch.retrieve(url, f"sha256:{sha256}", archive.name, archive.parent, downloader=downloader)
            return
        except requests.HTTPError as error:
            assert error.response is not None
            reason = f"the server returned {error.response.status_code} {error.response.reason}"
            is_transient = error.response.status_code >= 500
        except requests.RequestException as error:
            reason, is_transient = f"the connection failed: {type(error).__name__}", True
        except ValueError:
            reason, is_transient = "wrong checksum", False
        if not is_transient or attempt == MAX_ATTEMPTS:
            raise PneumoError(
                f"could not download the Kermany set ({reason}). Save {url} as {archive}, "
                "or train on a local copy with data.root=DIR, or on synthetic images with data=demo"
            )
        log.info(f"Retrying, because {reason}")
        time.sleep(RETRY_DELAY_SECONDS * attempt)


def _read_medmnist_split(file: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    try:
        with np.load(file) as arrays:
            images, labels = arrays[f"{split}_images"], arrays[f"{split}_labels"].ravel()
    except (KeyError, ValueError, EOFError, zipfile.BadZipFile):
        raise PneumoError(f"{file} is not a MedMNIST file with {split}_images and {split}_labels") from None
    if images.ndim != 3 or images.dtype != np.uint8 or len(labels) != len(images) or set(labels) - {0, 1}:
        raise PneumoError(f"{file} must contain 8-bit grayscale images, each labeled 0 or 1")
    return images, labels
