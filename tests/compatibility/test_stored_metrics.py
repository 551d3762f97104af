"""The typed metrics read the metrics.json of earlier releases."""

import json

import pytest

from pneumo.checkpoints.run_directory import RunDirectory
from pneumo.evaluation.schema import ClassificationMetrics, ReconstructionMetrics, RunMetrics, SegmentationMetrics
from support import STORED_RUNS, read_metrics

SPLIT_TYPES = {"segment": SegmentationMetrics, "reconstruct": ReconstructionMetrics}


@pytest.mark.parametrize(
    ("name", "task"),
    [("cnn2", "classify"), ("timm", "classify"), ("evaluation", "classify"), ("svm", "classical"), ("unet", "segment")],
)
def test_format_2_metrics_round_trip(name, task):
    stored = RunDirectory(STORED_RUNS / "format2" / name).read_metrics()
    typed = RunMetrics[SPLIT_TYPES.get(task, ClassificationMetrics)].model_validate(stored)
    key = "dice" if task == "segment" else "auroc"
    assert typed.test.get_estimate(key).low == stored["test"]["intervals"][key][0]
    written = json.loads(json.dumps(typed.model_dump()), parse_constant=lambda nan: None)
    written.get("evaluation", {}).pop("subject", None)  # migration drops it
    stored["test"].pop("margins", None)  # which is now among the checks
    assert written == stored


@pytest.mark.parametrize("name", ["cnn2", "logistic_gd", "unet", "autoencoder"])
def test_format_1_metrics_load(name):
    directory = RunDirectory(STORED_RUNS / "format1" / name)
    task = directory.read_config().model.task
    objective = {"segment": "dice", "reconstruct": "explained"}.get(task, "hard_auroc")
    typed = RunMetrics[SPLIT_TYPES.get(task, ClassificationMetrics)].model_validate(directory.read_metrics())
    assert typed.val.get_value(objective) == read_metrics(directory.path)["objective"]
