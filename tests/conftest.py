import gc
import os
import shutil
import sys
from pathlib import Path

# Containers often set PYTHONDONTWRITEBYTECODE. Each subprocess would then compile its imports, which takes 15 seconds.
if sys.dont_write_bytecode:
    sys.dont_write_bytecode = False
    sys.pycache_prefix = os.environ.setdefault("PYTHONPYCACHEPREFIX", f"{Path(__file__).parents[1]}/.pytest_cache/pyc")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

import pytest
from filelock import FileLock
from hypothesis import settings

from pneumo.data.sources.phantoms import write_synthetic_dataset
from support import disable_plots, train_with_plots

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")

REAL_DATA = os.environ.get("PNEUMO_DATA")
# Each worker inherits this, and keeps to its own core.
os.environ["OMP_NUM_THREADS"] = "1"
# Many tests compare bit for bit, which holds only on a CPU.
if not os.environ.get("PNEUMO_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session", autouse=True)
def freeze_imported_objects():
    """Each training job starts with a garbage collection, which need not traverse the libraries."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory, worker_id):
    """A temporary directory that is the same for all xdist workers."""
    directory = tmp_path_factory.getbasetemp()
    return directory if worker_id == "master" else directory.parent


def create_once(directory, create):
    """Call `create(directory)` in the first worker that requests `directory`. The other workers wait for it."""
    marker = directory.with_suffix(".complete")
    with FileLock(directory.with_suffix(".lock")):
        if not marker.exists():
            shutil.rmtree(directory, ignore_errors=True)  # of a failed attempt
            directory.mkdir()
            create(directory)
            marker.touch()
    return directory


@pytest.fixture(scope="session", autouse=True)
def cache_directory(shared_directory):
    os.environ["PNEUMO_CACHE"] = str(shared_directory / "cache")
    os.environ.pop("PNEUMO_DATA", None)  # only the tests that ask for `real_data` may see it
    os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(scope="module")
def no_plots():
    """For a module in which no test looks at a plot."""
    with disable_plots():
        yield


@pytest.fixture
def real_data():
    if not REAL_DATA:
        pytest.skip("PNEUMO_DATA is not set")
    return REAL_DATA


@pytest.fixture(scope="session")
def synthetic_data(shared_directory):
    """80 images of 60 patients: images/SPLIT/CLASS/, lungs.csv and opacities.csv. Do not change them."""
    return create_once(shared_directory / "synthetic_data", lambda path: write_synthetic_dataset(path, 60, seed=5))


@pytest.fixture(scope="session")
def cnn_run(shared_directory, cache_directory):
    """The README's first command. All workers share it, so do not write to it."""
    return create_once(shared_directory / "cnn", lambda path: train_with_plots(path / "run", "data=demo")) / "run"


@pytest.fixture(scope="session")
def svm_run(tmp_path_factory, synthetic_data, cache_directory):
    return train_with_plots(
        tmp_path_factory.mktemp("svm") / "run", "model=svm", f"data.root={synthetic_data}/lungs.csv"
    )


@pytest.fixture(scope="session")
def lung_run(shared_directory, cache_directory):
    """All workers share it, so do not write to it."""
    small = ["model.network.pretrained=false", "data.size=64", "trainer.max_epochs=6", "optim.lr=5e-3"]
    overrides = ["model=unet", "data=demo", "data.demo.patients=100", *small]
    return create_once(shared_directory / "unet", lambda path: train_with_plots(path / "run", *overrides)) / "run"
