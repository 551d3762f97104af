import json
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from pydicom import Dataset, uid
from sklearn.metrics import roc_auc_score

from image_factory import draw_image, save_image, write_image_tree
from support import disable_plots, get_error_message, read_csv, run_cli


@pytest.fixture
def no_plots():
    """For one test, since others here look at the plots."""
    with disable_plots():
        yield


@pytest.fixture
def data(tmp_path):
    """The label is independent of the image."""
    for n in range(160):
        save_image(
            tmp_path / "data" / ["train", "test"][n // 80] / ["NORMAL", "PNEUMONIA"][n % 2] / f"p{n}/a.png",
            draw_image(n),
        )
    return tmp_path / "data"


def run_audit(data, output, *arguments):
    run_cli("audit", data, *arguments, "-o", output)
    result = json.loads((output / "audit.json").read_text())
    return {k: n for k, n in result["faults"].items() if n}, {k: s for k, s in result["shortcuts"].items() if s}


def test_clean_data_has_no_issues(data, tmp_path, no_plots):
    assert run_audit(data, tmp_path / "out") == ({}, {})
    assert 'class="summary good"' in (tmp_path / "out/report.html").read_text()


def test_injected_issues_are_detected(data, tmp_path, no_plots):
    normal = data / "train/NORMAL"
    shutil.copy(normal / "p0/a.png", normal / "p0/copy.png")
    shutil.copy(normal / "p2/a.png", data / "train/PNEUMONIA/p3/relabelled.png")
    save_image(data / "test/NORMAL/p80/resaved.jpg", Image.open(normal / "p4/a.png").resize((200, 180)), quality=80)
    save_image(data / "test/NORMAL/p6/visit.png", draw_image(999))
    save_image(normal / "p8/blank.png", np.zeros((50, 50), np.uint8))
    (normal / "p8/<script>.png").write_text("no image")
    single_kinds = [
        "unreadable",
        "blank",
        "near_copy",
        "conflicting_labels",
        "copy_across_splits",
        "patient_across_splits",
    ]
    assert run_audit(data, tmp_path / "out")[0] == {"exact_copy": 2, **dict.fromkeys(single_kinds, 1)}
    assert "test/NORMAL/p80/resaved.jpg" in read_csv(tmp_path / "out/findings.csv").path.tolist()
    assert "<script>" not in (tmp_path / "out/report.html").read_text()
    assert 'bad"><strong>The data has unreadable files, ' in (tmp_path / "out/report.html").read_text()
    assert (tmp_path / "out/tables/exact_copies_of_another_image.tex").exists()


def test_every_file_of_a_leak_is_listed(tmp_path):
    visits = [f"{split}/NORMAL/p1/{n}.png" for split in ("train", "test") for n in range(3)]
    copied = ["train/PNEUMONIA/p2/a.png", "train/PNEUMONIA/p2/b.png"]
    data = write_image_tree(tmp_path / "data", [*visits, *copied, "train/PNEUMONIA/p3/a.png"])
    save_image(data / "test/PNEUMONIA/p4/mirrored.png", draw_image(6)[:, ::-1])
    issues = run_audit(data, tmp_path / "out")[0]
    assert issues == dict.fromkeys(
        ["near_copy", "copy_across_splits", "patient_across_splits", "linked_across_splits"], 1
    )
    findings = read_csv(tmp_path / "out/findings.csv")
    assert {*findings.path, *findings.other_path} == {*visits, *copied, "test/PNEUMONIA/p4/mirrored.png"}


def draw_corner_marker(file):
    image = Image.open(file)
    image.paste(150, (0, 0, 10, 10))
    image.save(file)


SHORTCUT_INJECTORS = {
    "file size": lambda file: Image.open(file).save(file, compress_level=0),
    "dimensions": lambda file: Image.open(file).resize((140, 120)).save(file),
    "brightness": lambda file: Image.open(file).point(lambda v: 255 * (v / 255) ** 0.5).save(file),
    "border": draw_corner_marker,
}


@pytest.mark.parametrize("feature", SHORTCUT_INJECTORS)
def test_injected_shortcut_is_detected_in_its_split(data, tmp_path, feature, no_plots):
    for file in data.glob("train/PNEUMONIA/*/*"):
        SHORTCUT_INJECTORS[feature](file)
    assert run_audit(data, tmp_path / "out")[1][feature] == ["train"]


def test_site_is_a_shortcut_only_in_pooled_data(tmp_path, no_plots):
    label_table = pd.DataFrame({"path": [f"{n}.png" for n in range(120)], "site": ["north"] * 60 + ["south"] * 60})
    label_table["label"] = [int((n % 5 == 0) == (n < 60)) for n in range(120)]
    label_table["view"] = ["AP" if label != (n % 7 == 0) else "PA" for n, label in enumerate(label_table.label)]
    for n in range(120):
        save_image(tmp_path / f"{n}.png", Image.fromarray(draw_image(n)).resize((128 if n < 60 else 200, 128)))
    label_table.to_csv(tmp_path / "all.csv", index=False)
    assert run_audit(tmp_path / "all.csv", tmp_path / "out") == ({}, {})
    result = json.loads((tmp_path / "out/audit.json").read_text())
    assert list(result["auroc"]) == ["north/all", "south/all"]
    shortcuts, north = result["giveaways"], label_table[:60]
    assert shortcuts["all images"]["site"]["auroc"] == pytest.approx(
        roc_auc_score(label_table.label, label_table.site == "south")
    )
    assert shortcuts["north"]["view"]["auroc"] == pytest.approx(roc_auc_score(north.label, north.view == "AP"))
    assert "predicted from the site or the view alone" in (tmp_path / "out/report.html").read_text()


def test_shortcut_of_one_class_in_three_is_detected(tmp_path):
    write_image_tree(
        tmp_path / "data", [f"{name}/{n}.png" for name in ("bacterial", "normal", "viral") for n in range(15)]
    )
    for file in tmp_path.glob("data/viral/*"):
        SHORTCUT_INJECTORS["dimensions"](file)
    assert run_audit(tmp_path / "data", tmp_path / "out", "--no-images")[1]["dimensions"] == ["all"]
    assert len(list(tmp_path.glob("out/plots/*.pdf"))) == 4
    assert "image/jpeg" not in (tmp_path / "out/report.html").read_text()


def test_duplicates_and_patients_are_detected_across_roots(tmp_path):
    north = write_image_tree(tmp_path / "north", ["NORMAL/p1/a.png", "PNEUMONIA/person7_virus_1.png"])
    save_image(tmp_path / "south/NORMAL/p1/a.png", draw_image(50))  # another hospital's patient 1
    save_image(tmp_path / "south/NORMAL/p2/b.jpg", draw_image(0), quality=85)
    save_image(tmp_path / "south/PNEUMONIA/person7_virus_2.png", draw_image(51))
    assert run_audit(north, tmp_path / "out", tmp_path / "south")[0]["patient_across_sites"] == 2
    issues = run_audit(north, tmp_path / "out", tmp_path / "south", "--set", "patient_ids=per_site")[0]
    assert issues == {"near_copy": 1, "copy_across_sites": 1, "patient_across_sites": 1}
    first = read_csv(tmp_path / "out/findings.csv").iloc[0]
    assert [first.site, first.path, first.other_site] == ["north", "NORMAL/p1/a.png", "south"]


def test_output_inside_data_is_not_a_class_and_skipped_checks_are_reported(tmp_path):
    data = write_image_tree(tmp_path / "data", ["NORMAL/a.png", "PNEUMONIA/b.png"])
    (data / "made").mkdir()
    for output in ("made", "new/audit", "made", "."):
        run_audit(data, data / output)
        assert json.loads((data / output / "audit.json").read_text())["counts"] == {
            "all": {"NORMAL": 1, "PNEUMONIA": 1}
        }
    page = (data / "report.html").read_text()
    assert "Patients were not checked" in page
    assert "Too few patients of a class to look for shortcuts in: all images." in page
    assert 'class="summary mixed"' in page


@pytest.mark.parametrize(
    ("label_table", "expected_message"), [("findings.csv", "is an input"), ("labels.csv", "report.html")]
)
def test_existing_files_are_not_overwritten(tmp_path, label_table, expected_message):
    write_image_tree(tmp_path, ["a.png", "b.png"])
    files = {tmp_path / label_table: "path,label\na.png,0\nb.png,1\n", tmp_path / "report.html": "mine"}
    for file, text in files.items():
        file.write_text(text)
    assert expected_message in get_error_message("audit", tmp_path / label_table, "-o", tmp_path)
    assert {file: file.read_text() for file in files} == files


def test_data_without_readable_images_is_audited(tmp_path):
    for name in ("NORMAL", "PNEUMONIA"):
        (tmp_path / "data" / name).mkdir(parents=True)
        (tmp_path / "data" / name / "a.png").write_text("no image")
    assert run_audit(tmp_path / "data", tmp_path / "out")[0] == {"unreadable": 2}


def test_dicom_join_lists_its_exclusions(tmp_path):
    for number, (accession, view) in enumerate([("001", "PA"), ("001", "LL"), ("002", "AP")]):
        dataset = Dataset()
        dataset.SOPClassUID = uid.DigitalXRayImageStorageForPresentation
        dataset.set_pixel_data(draw_image(number), "MONOCHROME2", 8)
        dataset.update({"AccessionNumber": accession, "ViewPosition": view})
        dataset.save_as(tmp_path / f"{number}.dcm", enforce_file_format=True)
    (tmp_path / "cohort.csv").write_text("accession,label\n1,NORMAL\n2,PNEUMONIA\n3,NORMAL\n")
    run_audit(tmp_path / "cohort.csv", tmp_path / "out", "--set", f"images={tmp_path}")
    assert json.loads((tmp_path / "out/audit.json").read_text())["counts"] == {"all": {"NORMAL": 1, "PNEUMONIA": 1}}
    assert read_csv(tmp_path / "out/left_out.csv")[["path", "key"]].to_numpy().tolist() == [["", 3], ["1.dcm", 1]]


def test_kermany_has_duplicates_and_a_border_shortcut(real_data, tmp_path):
    issues, shortcuts = run_audit(real_data, tmp_path)
    assert issues["exact_copy"] == 32
    assert "train" in shortcuts["border"]
