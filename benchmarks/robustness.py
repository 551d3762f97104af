"""Run the report's robustness test on every image: python benchmarks/robustness.py DIRECTORY_OR_LABEL_TABLE RUN…

If a label table has a split, only its test rows are used. "Crossed threshold" includes the images with an abstention.
"""

import sys
from pathlib import Path

import pandas as pd
from PIL import Image

import pneumo
from pneumo.data.io.decode import read_display_pixels
from pneumo.data.sources.files import iter_image_files
from pneumo.transforms.perturbations import PERTURBATIONS


def list_files(source: Path) -> list[Path]:
    if source.is_dir():
        return list(iter_image_files(source))
    table = pd.read_csv(source)
    paths = table.path[table.split == "test"] if "split" in table else table.path
    return [source.parent / path for path in paths.unique()]


def main(source: str, *runs: str) -> None:
    files = list_files(Path(source))
    images = [Image.fromarray(read_display_pixels(file, 1024)) for file in files]
    for run in runs:
        model = pneumo.load(run)
        clean = model.predict(files)
        rows = [("unchanged", 0, (clean.unfamiliar != "").sum(), 0)]
        for name, perturbation in PERTURBATIONS.items():
            perturbed = model.predict([perturbation.apply(image) for image in images])
            has_crossed = (perturbed.probability >= model.threshold) != (clean.probability >= model.threshold)
            abstained = perturbed.unfamiliar != ""
            rows.append((name, (has_crossed & ~abstained).sum(), abstained.sum(), has_crossed.sum()))
        columns = ["Perturbation", "Changed prediction", "Abstained", "Crossed threshold"]
        print(f"{run}, on {len(files)} images")
        print(pd.DataFrame(rows, columns=columns).to_string(index=False))


if __name__ == "__main__":
    main(*sys.argv[1:])
