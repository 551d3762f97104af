"""Patient patterns, ambiguous IDs and duplicates in `evaluate` and `init=`."""

from itertools import product

import pytest

from identity_support import CLASSES, write_label_table
from image_factory import draw_image, save_image
from support import get_error_message, limit_perturbed_images, read_csv, read_metrics, run_cli, train

pytestmark = pytest.mark.usefixtures("no_plots")


@limit_perturbed_images()
def test_evaluate_and_init_apply_stored_pattern_and_require_patient_ids(tmp_path):
    first = write_label_table(
        tmp_path / "a/a.csv", tmp_path / "a", range(40), [f"P{index}_a.png" for index in range(40)]
    )
    run = train(
        tmp_path / "run", "model=knn", "report.images=false", f"data.root={first}", "data.patient_pattern='(P[0-9]+)_'"
    )
    later = write_label_table(
        tmp_path / "b/b.csv", tmp_path / "b", range(100, 180), [f"P{index}_b.png" for index in range(80)]
    )
    assert "--set patient_ids=shared" in get_error_message("evaluate", run, later, "-o", tmp_path / "out")
    run_cli("evaluate", run, later, "-o", tmp_path / "out", "--set", "patient_ids=shared")
    assert read_metrics(tmp_path / "out")["test"]["n"] == 80 - (read_csv(run / "split.csv").split != "test").sum()
    overrides = [f"init={run}", f"data.root={later}", "trainer.max_epochs=0", f"hydra.run.dir={tmp_path / 'next'}"]
    assert "data.patient_ids=shared" in get_error_message("train", *overrides)


@limit_perturbed_images()
def test_duplicates_count_once_in_an_interval(tmp_path, svm_run):
    intervals = []
    for duplicate_count in (1, 5):
        for index, duplicate_index in product(range(30), range(duplicate_count)):
            save_image(
                tmp_path / "data" / CLASSES[index % 2] / f"{index}_{duplicate_index}.png",
                draw_image(500 + index, is_positive=index % 3 == 0),
            )
        run_cli("evaluate", svm_run, tmp_path / "data", "-o", tmp_path / f"out{duplicate_count}", "--no-images")
        intervals.append(read_metrics(tmp_path / f"out{duplicate_count}")["test"]["intervals"])
    for name in ("accuracy", "sensitivity", "auroc"):
        assert intervals[1][name] == pytest.approx(intervals[0][name], abs=0.01)
