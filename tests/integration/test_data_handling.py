"""How runs account for excluded, duplicated and unreadable images."""

import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from image_factory import save_image, write_image_tree
from support import get_error_message, limit_perturbed_images, read_csv, read_metrics, run_cli, train

pytestmark = pytest.mark.usefixtures("no_plots")


@limit_perturbed_images()
def test_cohort_accounts_for_every_row(tmp_path, synthetic_data):
    files = sorted(synthetic_data.glob("images/*/*/*.*"))
    label_table = pd.DataFrame({"path": files, "label": [file.parent.name for file in files]})
    label_table = label_table.assign(
        split=[file.parts[-3] for file in files], age=range(len(label_table)), view="PA", A=label_table.label
    )
    label_table["scanner"] = np.where(label_table.index % 2, "GE", "Philips")
    label_table.loc[label_table.index[label_table.split == "test"][:2], "view"] = "lateral"
    label_table.loc[label_table.index[label_table.split == "train"][0], "path"] = tmp_path / "broken.png"
    (tmp_path / "broken.png").write_text("no picture")
    label_table.to_csv(tmp_path / "labels.csv", index=False)

    settings = ["data.subgroups=[scanner]", "data.readers=[A]", "data.skip_unreadable=true", "data.train_share=0.8"]
    run = train(tmp_path / "run", "model=logistic", f"data.root={tmp_path}/labels.csv", *settings)
    cohort, excluded = read_metrics(run)["cohort"], pd.DataFrame(read_metrics(run)["left_out"])
    assert cohort["all"]["images"] + excluded.images.sum() == len(label_table)
    assert ["in lateral view", "test", 2] in excluded.to_numpy().tolist()
    assert ["it cannot be read", "train", 1] in excluded.to_numpy().tolist()
    tested = label_table[(label_table.split == "test") & (label_table.view == "PA")]
    assert cohort["test"]["counts"]["scanner"] == tested.scanner.value_counts().to_dict()
    assert cohort["test"]["age_quartiles"][1] == tested.age.median()
    assert read_metrics(run)["test"]["readers"]["A"]["reader"]["accuracy"] == 1
    assert "| In lateral view | 0 | 2 | 2 |" in (run / "tables/left_out.md").read_text()

    run_cli("evaluate", run, tmp_path / "labels.csv", "--skip-unreadable", "--set", "readers=[A]", "-o", tmp_path / "e")
    evaluated = read_metrics(tmp_path / "e")
    assert evaluated["test"]["readers"]["A"]["n"] == evaluated["cohort"]["all"]["images"] == evaluated["test"]["n"]
    assert evaluated["test"]["n"] + sum(row["images"] for row in evaluated["left_out"]) == len(label_table)


def test_leaks_and_unknown_patients_are_reported(tmp_path, synthetic_data, capsys):
    data = shutil.copytree(synthetic_data / "images", tmp_path / "data")
    shutil.copy(next(data.glob("test/NORMAL/*")), data / "train/NORMAL/=<b>leak.png")
    run = train(tmp_path / "run", "model=knn", f"data.root={data}")
    assert read_csv(run / "left_out.csv").path.tolist() == ["train/NORMAL/=<b>leak.png"]
    for text in (capsys.readouterr().out, (run / "report.html").read_text()):
        assert "split is by image" in text
        assert "a duplicate is in the test set" in text


def test_unreadable_files_are_listed_together(tmp_path):
    data = write_image_tree(
        tmp_path / "data", [f"{label}/{n}.png" for label in ("NORMAL", "PNEUMONIA") for n in range(8)]
    )
    for name in ("NORMAL/x.png", "PNEUMONIA/y.jpg"):
        (data / name).write_text("no image")
    options = ["model=logistic", f"data.root={data}"]
    message = get_error_message("train", *options, f"hydra.run.dir={tmp_path}/run")
    assert "NORMAL/x.png" in message
    assert "PNEUMONIA/y.jpg" in message
    assert len(read_csv(train(tmp_path / "run", *options, "data.skip_unreadable=true") / "split.csv")) == 16


def test_near_duplicates_stay_in_one_split(tmp_path):
    names = [f"{['NORMAL', 'PNEUMONIA'][n % 2]}/{n}.png" for n in range(40)]
    data = write_image_tree(tmp_path / "data", names)
    for name in names:
        save_image((data / name).with_suffix(".jpg"), Image.open(data / name).resize((190, 170)), quality=85)
    save_image(data / "PNEUMONIA/relabelled.jpg", Image.open(data / "NORMAL/0.png"), quality=90)
    run = train(tmp_path / "run", "model=knn", f"data.root={data}")
    split = read_csv(run / "split.csv")
    assert split.groupby(split.path.str[:-4]).split.nunique().tolist() == [1] * 39
    assert set(read_csv(run / "left_out.csv").path) == {"NORMAL/0.jpg", "NORMAL/0.png", "PNEUMONIA/relabelled.jpg"}


def test_paths_need_no_quoting(tmp_path, synthetic_data):
    data = shutil.copytree(synthetic_data / "images", tmp_path / "Röntgen, [2] (José's)")
    assert read_metrics(train(tmp_path / "run, ü", "model=knn", f"data.root={data}"))["test"]["n"] == 16
