"""Training on several sites."""

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, recall_score, roc_auc_score

from image_factory import draw_image, save_image
from pneumo import PneumoError, XrayDataModule
from support import TINY, limit_perturbed_images, read_csv, read_metrics, train

pytestmark = pytest.mark.usefixtures("no_plots")


@pytest.fixture(scope="module")
def hospitals(tmp_path_factory):
    """The images say nothing but which hospital they are from, and most of south's patients are positive."""
    root = tmp_path_factory.mktemp("hospitals")
    for n in range(100):
        save_image(root / "north" / ("PNEUMONIA" if n % 5 == 0 else "NORMAL") / f"{n}/a.png", draw_image(n))
        save_image(root / f"south/{n}.png", 255 - draw_image(1000 + n))
    rows = "".join(f"{n}.png;{'sick' if n % 5 else 'healthy'};{n}\n" for n in range(100))
    (root / "south/labels.csv").write_text("File;label;MRN\n" + rows)
    columns = ["data.sites.south.columns.path=File", "data.sites.south.columns.patient=MRN"]
    return [f"data.root=[{root}/north,{root}/south/labels.csv]", *columns]


def write_label_tables(directory, *contents):
    """For each label table, its (site, label) rows, ten times over."""
    for number, rows in enumerate(contents):
        lines = [
            f"{save_image(directory / f'{number}/{n}.png', draw_image(99 * number + n))},{site},{label}"
            for n, (site, label) in enumerate(rows * 10)
        ]
        (directory / f"{number}/labels.csv").write_text("\n".join(["path,site,label", *lines]))
    return [directory / f"{number}/labels.csv" for number in range(len(contents))]


@pytest.mark.parametrize("model", [(*TINY[2:], "trainer.max_epochs=4"), ("model=logistic",)])
@limit_perturbed_images()
def test_site_is_not_learned_as_shortcut(tmp_path, hospitals, model):
    run = train(tmp_path / "run", *hospitals, *model)
    rows, metrics = read_csv(run / "predictions.csv").query("split == 'test'"), read_metrics(run)["test"]
    within = {site: roc_auc_score(part.label, part.probability) for site, part in rows.groupby("site")}
    assert set(rows.label) == {"NORMAL", "PNEUMONIA"}
    assert {site: f["auroc"] for site, f in metrics["sites"].items()} == pytest.approx(within)
    assert metrics["auroc"] == pytest.approx(np.mean(list(within.values())))
    assert metrics["pooled_auroc"] == pytest.approx(roc_auc_score(rows.label, rows.probability))
    assert np.ptp(rows.groupby("site").probability.mean()) < 0.25  # learning the site would give 0.6
    south = rows.site == "south"
    assert metrics["giveaways"]["site"]["auroc"] == pytest.approx(roc_auc_score(rows.label, south))
    assert metrics["baseline"] == pytest.approx(accuracy_score(rows.label == "PNEUMONIA", south))
    assert metrics["baseline"] > 0.7
    assert len(read_csv(run / "split.csv")) == 200  # patient 7 of north is not south's
    assert "sick at south is mapped to PNEUMONIA" in (run / "report.html").read_text()


@limit_perturbed_images()
def test_held_out_site_is_test_set(tmp_path):
    run = train(
        tmp_path / "run", *TINY[:1], "data.demo.patients=150", "data.demo.sites=3", "model=knn", "data.test_site=east"
    )
    split = read_csv(run / "split.csv")
    assert ((split.split == "test") == (split.site == "east")).all()
    assert (list(read_metrics(run)["val"]["sites"]), list(read_metrics(run)["test"]["sites"])) == (
        ["north", "south"],
        ["east"],
    )
    rows = read_csv(run / "predictions.csv").query("site == 'south'")
    sensitivity = recall_score(rows.label, rows.prediction, pos_label="PNEUMONIA")
    assert read_metrics(run)["val"]["sites"]["south"]["sensitivity"] == pytest.approx(sensitivity)


@pytest.mark.parametrize(
    ("contents", "classes"),
    [
        ([[("a", "NORMAL"), ("a", "PNEUMONIA")], [("b", "0"), ("b", "1"), ("c", "0")]], ("NORMAL", "PNEUMONIA")),
        ([[("a", "NORMAL"), ("a", "PNEUMONIA"), ("b", "healthy"), ("b", "sick")]], ("NORMAL", "PNEUMONIA")),
        ([[("a", "NORMAL"), ("a", "bacterial"), ("b", "NORMAL"), ("b", "viral")]], ("NORMAL", "bacterial", "viral")),
    ],
)
def test_class_names_are_matched_across_sites(tmp_path, contents, classes):
    data = XrayDataModule(write_label_tables(tmp_path, *contents), size=32)
    data.setup()
    assert data.samples.classes == classes
    assert set(data.samples.table.query("site == 'c'").split) <= {"test"}  # its one class would give it away


def test_single_class_sites_are_rejected(tmp_path):
    with pytest.raises(PneumoError, match="each site has only one class"):
        XrayDataModule(write_label_tables(tmp_path, [("a", "NORMAL"), ("b", "PNEUMONIA")])).setup()
