"""Compare fine-tuning builtin with other initializations: python benchmarks/fine_tuning.py SHENZHEN_IMAGES -o DIR

Each configuration is cross-validated on the same images and folds. Half of the images are normal (their names end in
_0), and half show tuberculosis (_1), on which builtin was not trained. A smaller set is a subset of a larger one.
"""

import argparse
from pathlib import Path

import pandas as pd

import pneumo
from pneumo.checkpoints.run_directory import RunDirectory
from pneumo.cli.arguments import quote_value
from pneumo.metrics.estimates import read_estimate
from pneumo.reporting.formats import format_estimate

LABELS = {"0": "NORMAL", "1": "TUBERCULOSIS"}


def write_label_table(images: Path, count: int, label_table: Path) -> None:
    parts = []
    for suffix, label in LABELS.items():
        table = pd.DataFrame({"path": sorted(images.absolute().glob(f"*_{suffix}.*")), "label": label})
        if len(table) < count // 2:
            raise SystemExit(f"{images} has only {len(table)} {label} images")
        parts.append(table.sample(frac=1, random_state=0).head(count // 2))
    label_table.parent.mkdir(parents=True, exist_ok=True)
    pd.concat(parts).to_csv(label_table, index=False)


def run_cross_validation(label_table: Path, overrides: list[str], directory: Path) -> dict[str, object]:
    paths = [f"data.root={quote_value(str(label_table))}", f"hydra.run.dir={quote_value(str(directory))}"]
    metrics = RunDirectory(pneumo.train("folds=5", *paths, *overrides)).read_metrics()
    row: dict[str, object] = {}
    for key in ("auroc", "sensitivity", "specificity"):
        row[key] = format_estimate(key, read_estimate(metrics["out_of_fold"], key))
    return row | {"seconds": round(metrics["seconds"])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True, help="for the label tables and the runs")
    parser.add_argument("--image-counts", type=int, nargs="+", default=[100, 300])
    parser.add_argument(
        "--configurations",
        nargs="+",
        default=["experiment=best", "init=builtin", "experiment=quick"],
        help="each is a space-separated list of overrides",
    )
    arguments = parser.parse_args()
    for count in arguments.image_counts:
        label_table = arguments.output / str(count) / "labels.csv"
        write_label_table(arguments.images, count, label_table)
        rows = {}
        for index, configuration in enumerate(arguments.configurations):
            rows[configuration] = run_cross_validation(
                label_table, configuration.split(), label_table.parent / str(index)
            )
        print(f"{count} images, out of fold")
        print(pd.DataFrame(rows).T.to_string(), flush=True)


if __name__ == "__main__":
    main()
