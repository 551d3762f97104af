"""Time each workflow on real images: python benchmarks/workflows.py FINDINGS_TABLE [COUNT...]

The table has a column per finding, and the columns path, patient and split. The model is cnn2 after one epoch, so that
the network hides no overhead. Each command reuses the cache of those before it.
"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pydicom
from measurement import measure_command
from PIL import Image

COUNTS = (300, 18_000)
PNEUMO = [sys.executable, "-m", "pneumo"]


def write_data(source_table: Path, directory: Path, count: int) -> int:
    """Write up to `count` images as links and as DICOM files, with a table for each. Return the image count."""
    table = pd.read_csv(source_table, dtype=str).drop_duplicates("path").drop(columns=["x", "y", "width", "height"])
    table = table.sample(min(count, len(table)), random_state=0)
    table["accession"] = [f"A{index:07d}" for index in range(len(table))]
    for name in ("images", "pacs"):
        (directory / name).mkdir()
    for path, accession in zip(table.path, table.accession, strict=True):
        (directory / path).symlink_to(source_table.parent / path)
        dataset = pydicom.Dataset()
        dataset.SOPClassUID, dataset.AccessionNumber = pydicom.uid.SecondaryCaptureImageStorage, accession
        dataset.set_pixel_data(np.asarray(Image.open(directory / path).convert("L")), "MONOCHROME2", 8)
        dataset.save_as(directory / "pacs" / f"{dataset.SOPInstanceUID}.dcm", enforce_file_format=True)
    table.drop(columns="accession").to_csv(directory / "findings.csv", index=False)
    table.drop(columns="path").to_csv(directory / "cohort.csv", index=False)
    return len(table)


def make_python_command(expression: str, *arguments: object) -> list[object]:
    return [sys.executable, "-c", f"import sys, pneumo; arguments = sys.argv[1:]; {expression}", *arguments]


def iter_commands(directory: Path) -> Iterator[tuple[str, list[object]]]:
    run, images, output = directory / "run", directory / "images", directory / "predictions.csv"
    training = [f"data.root={directory / 'findings.csv'}", "data.findings=all", "trainer.max_epochs=1"]
    yield "train, cold cache", [*PNEUMO, "train", *training, f"hydra.run.dir={run}"]
    yield "pneumo.train", make_python_command("pneumo.train(*arguments)", *training, f"hydra.run.dir={run}_python")
    yield "predict", [*PNEUMO, "predict", run, images, "-o", output]
    yield "model.predict", make_python_command("pneumo.load(arguments[0]).predict(arguments[1])", run, images)
    yield "predict --embeddings", [*PNEUMO, "predict", run, images, "-o", output, "--embeddings", directory / "out.npy"]
    yield "model.embed", make_python_command("pneumo.load(arguments[0]).embed(arguments[1])", run, images)
    evaluate = [*PNEUMO, "evaluate", run, "--include-seen"]
    yield "evaluate", [*evaluate, directory / "findings.csv", "-o", directory / "evaluation"]
    cohort, pacs = directory / "cohort.csv", directory / "pacs"
    yield "evaluate, DICOM join", [*evaluate, cohort, "--set", f"images={pacs}", "-o", directory / "joined"]
    setup = "pneumo.XrayDataModule(arguments[0], images=arguments[1], findings='all', crop='lungs').setup()"
    yield "XrayDataModule, cached DICOM join", make_python_command(setup, cohort, pacs)


if __name__ == "__main__":
    for count in list(map(int, sys.argv[2:])) or COUNTS:
        with tempfile.TemporaryDirectory() as directory:
            image_count = write_data(Path(sys.argv[1]).resolve(), Path(directory), count)
            for name, command in iter_commands(Path(directory)):
                result = measure_command(command, PNEUMO_CACHE=f"{directory}/cache")
                print(f"{image_count} images, {name}: {result.seconds:.1f} s, {result.peak_mb:.0f} MB", flush=True)
