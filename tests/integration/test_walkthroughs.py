"""Run the commands of the getting-started page and of the walkthroughs, in order, on tiny synthetic data."""

import json
import re
import shlex
import sys
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
from PIL import Image

from image_factory import draw_image, make_dicom, save_dicom
from pneumo.cli.arguments import get_key
from pneumo.reporting.page import Figure
from pneumo.transforms.perturbations import PERTURBATIONS
from support import PLOT_METHODS, REPOSITORY, read_csv, run_cli

IMAGE_COUNT = 16
EXTERNAL_PROGRAMS = ("python3", "source", "pip", "tensorboard")
DEFAULT_OVERRIDES = "trainer.max_epochs=1 data.size=32 data.crop=none report.images=false"
DEMO_OVERRIDES = "data=demo data.demo.patients=20"
RANDOM_WEIGHTS = "model.network.pretrained=false"
# An argument of a training command → the overrides that make that command tiny and offline.
OVERRIDES_BY_ARGUMENT = {
    "model=cnn2,cnn4": "model=cnn2 data.split=patients model.network.width=4 model.network.hidden=[16]",
    "experiment=cnn2_reference,vit_reference": (
        f"experiment=vit_reference {RANDOM_WEIGHTS} model.network.depth=1 data.size=28 data.split=random_images"
    ),
    "model=timm": RANDOM_WEIGHTS,
    "model.network.name=convnext_tiny.fb_in22k": "model.network.name=test_convnext",
    "experiment=quick": f"{RANDOM_WEIGHTS} model.network.name=test_resnet",
    "experiment=study": "study=knn_pca,knn_autoencoder",
    "folds=5": "folds=2",
    "seed=0,1,2": "seed=0",
    "logger=[tensorboard,wandb,mlflow]": "logger=tensorboard",  # test_trackers.py covers the others
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, no_plots):
    """An empty working directory, with a mock of the Hugging Face Hub and a minimal robustness test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    hub_config = tmp_path / "config.json"
    hub_config.write_text(json.dumps({"architecture": "test_resnet", "pretrained_cfg": {}}))
    for module in ("huggingface_hub", "timm.models._hub"):
        monkeypatch.setattr(f"{module}.hf_hub_download", mock.Mock(return_value=str(hub_config)))
    perturbations = {name: PERTURBATIONS[name] for name in ("turned", "inverted")}
    monkeypatch.setattr("pneumo.evaluation.predict.PERTURBATIONS", perturbations)
    monkeypatch.setattr("pneumo.evaluation.robustness.IMAGES_PER_PERTURBATION", 2)
    monkeypatch.setattr("pneumo.training.ood_detector.IMAGES_PER_PERTURBATION", 1)
    yield
    sys.modules.pop("mine", None)


def read_page(name):
    return (REPOSITORY / "docs" / name).read_text()


def find_code_blocks(page, language):
    return [code for kind, code in re.findall(r"^```(\w*)\n(.*?)^```", page, re.S | re.M) if kind == language]


def add_tiny_overrides(arguments):
    """Return the `arguments` of a training command with overrides appended, which replace those of the same key."""
    keys = set(map(get_key, arguments))
    if keys & {"resume", "trainer.max_epochs"}:  # both keep the config of a stored model
        return arguments
    overrides = [DEFAULT_OVERRIDES, "" if "data.root" in keys else DEMO_OVERRIDES]
    overrides += [OVERRIDES_BY_ARGUMENT.get(argument, "") for argument in arguments]
    return {get_key(argument): argument for argument in [*arguments, *" ".join(overrides).split()]}.values()


def run_page(page, mocked_paths=()):
    """Run the commands of `page`, and assert that its paths under outputs/ exist, except `mocked_paths`."""
    expected_paths = {Path(path) for path in re.findall(r"outputs/[\w./-]*\w", page)} - set(mocked_paths)
    expected_plots = {path.absolute().with_suffix("") for path in expected_paths if path.parent.name == "plots"}

    def save_expected_plot(figure, directory):
        if directory.absolute() / figure.name in expected_plots:
            with mock.patch.multiple(Figure, **PLOT_METHODS):
                figure.save(directory)

    with mock.patch.object(Figure, "save", save_expected_plot):
        for line in "".join(find_code_blocks(page, "")).splitlines():
            match shlex.split(line):
                case ["python", "train.py", *arguments]:
                    run_cli("train", *add_tiny_overrides(arguments))
                case ["pneumo", *arguments]:
                    run_cli(*arguments)
                case [program, *_]:
                    assert program in EXTERNAL_PROGRAMS
    assert expected_paths
    assert sorted(str(path) for path in expected_paths if not path.exists()) == []


def write_scans(image_count):
    """Write PNG files to scans/, and return their paths. Those with an odd index are positive."""
    Path("scans").mkdir()
    paths = [f"scans/{index:03}.png" for index in range(image_count)]
    for index, path in enumerate(paths):
        Image.fromarray(draw_image(index, index % 2)).save(path)
    return paths


def write_pacs_export():
    """Write export/ and cohort.xlsx, and corrected.xlsx with one changed label. The last study has only a lateral."""
    rows = []
    for index in range(IMAGE_COUNT + 1):
        accession, label = f"{index + 500:05}", "Yes" if index % 2 else "No"
        view = "LL" if index == IMAGE_COUNT else "PA"
        tags = {"AccessionNumber": accession, "PatientID": f"P{index}", "ViewPosition": view, "Modality": "DX"}
        save_dicom(Path(f"export/{accession}/1.dcm"), make_dicom(draw_image(index, index % 2), **tags))
        rows.append((accession, label, "Ward" if index % 3 else "Room 2", label if index % 5 else "No"))
    table = pd.DataFrame(rows, columns=["Accession Number", "Pneumonia", "Scanner", "Resident"])
    table.to_excel("cohort.xlsx", index=False)
    table.loc[0, "Pneumonia"] = "Yes"
    table.to_excel("corrected.xlsx", index=False)


def test_getting_started_page():
    write_scans(2)
    with mock.patch("pneumo.serve.server.serve_model") as serve_model:  # it blocks until interrupted
        run_page(read_page("getting-started.md"))
    serve_model.assert_called_once()


def test_student_walkthrough():
    run_page(read_page("student.md"))
    assert len(read_csv("outputs/splits-table/comparison.csv")) == 2


def test_hospital_walkthrough():
    write_pacs_export()
    run_page(read_page("hospital.md"))
    assert sorted(read_csv("outputs/external/predictions.csv").key) == list(range(500, 500 + IMAGE_COUNT))


def test_engineer_walkthrough():
    page = read_page("engineer.md")
    header = find_code_blocks(page, "csv")[0].splitlines()[0]
    effusion_labels = ("0", "1", "0", "1", "")
    rows = [
        f"{path},{index},{index % 2},{effusion_labels[index % 5]}"
        for index, path in enumerate(write_scans(IMAGE_COUNT))
    ]
    Path("labels.csv").write_text("\n".join([header, *rows]))
    Path("mine.py").write_text("\n".join(find_code_blocks(page, "python")))
    onnx_path = Path("outputs/model.onnx")
    # An export takes half a minute for any network. test_onnx_export.py covers it.
    with mock.patch("pneumo.inference.export.export_onnx") as export_onnx:
        run_page(page, mocked_paths=[onnx_path])
    export_onnx.assert_called_once_with(mock.ANY, onnx_path)
    assert "test" in set(read_csv("outputs/sweep/0/predictions.csv").split)
    assert "test" not in set(read_csv("outputs/sweep/1/predictions.csv").split)
