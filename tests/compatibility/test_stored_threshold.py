import shutil

import pytest

from pneumo import load
from support import STORED_RUNS, read_csv, read_metrics, run_cli, train

pytestmark = pytest.mark.usefixtures("no_plots")
STORED = STORED_RUNS / "format2"


def test_stored_run_keeps_its_threshold_until_recalibrated(tmp_path):
    stored = read_metrics(STORED / "svm")
    assert load(STORED / "svm").threshold == stored["threshold"]
    run = shutil.copytree(STORED / "svm", tmp_path / "run")
    run_cli("train", f"resume={run}", "report.images=false")
    assert read_metrics(run)["threshold"] == stored["threshold"]
    assert read_csv(run / "predictions.csv").prediction.equals(read_csv(STORED / "svm/predictions.csv").prediction)
    assert any("keeps its threshold" in note for note in read_metrics(run)["notes"])

    recalibrated = train(
        tmp_path / "recalibrated", f"init={run}", "trainer.max_epochs=0", "data=demo", "data.demo.patients=40"
    )
    assert read_metrics(recalibrated)["threshold"] < stored["threshold"]
    assert "it rests on only" in (recalibrated / "report.html").read_text()
