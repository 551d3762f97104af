"""Migration of skops archives to array pipelines."""

import io
from zipfile import ZipFile

import numpy as np
import pytest
import torch

from pneumo.checkpoints.checkpoint import load_checkpoint
from pneumo.checkpoints.migrations.skops_pipeline import convert_archive
from pneumo.models.pipeline import compute_pipeline_scores, load_pipeline
from pneumo.utils.errors import PneumoError
from support import STORED_RUNS

# skops archives of each estimator with their scores, from release 0.4.0 and scikit-learn 1.9. Never regenerate them.
STORED = dict(np.load(STORED_RUNS / "format3/pipelines.npz"))


@pytest.mark.parametrize("case", [key.removesuffix("/archive") for key in STORED if key.endswith("/archive")])
def test_migrated_pipeline_keeps_its_scores(case):
    pipeline = load_pipeline(convert_archive(STORED[f"{case}/archive"].tobytes()))
    actual = compute_pipeline_scores(pipeline, STORED[f"{case}/features"])
    np.testing.assert_allclose(actual, STORED[f"{case}/scores"], atol=1e-5)


def test_migration_rejects_an_unknown_classifier():
    stored = torch.load(STORED_RUNS / "format3/svm/checkpoints/best.ckpt", weights_only=True)["skops"]
    buffer = io.BytesIO()
    with ZipFile(io.BytesIO(stored.numpy().tobytes())) as source, ZipFile(buffer, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b'"SVC"', b'"NuSVC"'))
    with pytest.raises(PneumoError, match="does not write: 'NuSVC'"):
        convert_archive(buffer.getvalue())


def test_migration_converts_the_pipeline_of_each_fold(tmp_path):
    path = STORED_RUNS / "format3/forest/checkpoints/best.ckpt"
    stored = torch.load(path, weights_only=True)
    stored["folds"] = [{"skops": stored.pop("skops")}] * 2
    torch.save(stored, tmp_path / "folds.ckpt")
    expected = load_checkpoint(path).contents["pipeline"]
    first_fold, second_fold = load_checkpoint(tmp_path / "folds.ckpt").folds
    assert first_fold.contents["pipeline"].equal(expected) and second_fold.contents["pipeline"].equal(expected)
