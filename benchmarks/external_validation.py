"""External validation: python benchmarks/external_validation.py HANNOVER_TABLE SHENZHEN_IMAGES RUN…

The positives are Hannover's images, whose label table has the columns path and patient. The negatives are Shenzhen's
images whose names end in _0. Images with an abstention are included. The 95% CIs are clustered by patient.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import pneumo
from pneumo.metrics.classification import compute_auroc
from pneumo.metrics.estimates import Estimate
from pneumo.metrics.intervals import compute_auroc_interval, estimate_proportion
from pneumo.reporting.formats import format_estimate


def list_images(label_table: Path, directory: Path) -> pd.DataFrame:
    positives = pd.read_csv(label_table, dtype=str)
    positives = positives.assign(file=[label_table.parent / path for path in positives.path], is_positive=True)
    files = sorted(directory.glob("*_0.*"))
    negatives = pd.DataFrame({"file": files, "patient": map(str, files), "is_positive": False})  # one per patient
    return pd.concat([positives, negatives], ignore_index=True)


def evaluate_run(run: str, images: pd.DataFrame) -> dict[str, str]:
    model = pneumo.load(run)
    table = model.predict(images.file.tolist())
    unreadable = table[table.error != ""]
    if len(unreadable):
        raise SystemExit(f"{unreadable.path.iloc[0]}: {unreadable.error.iloc[0]}")
    is_positive, patients = images.is_positive.to_numpy(), images.patient.factorize()[0]
    labels, probabilities = is_positive.astype(int), table.probability.to_numpy()
    above, abstained = probabilities >= model.threshold, (table.unfamiliar != "").to_numpy()

    def format_proportion(hits: np.ndarray, mask: np.ndarray) -> str:
        return format_estimate("sensitivity", estimate_proportion(hits[mask], patients[mask]))

    auroc = Estimate(compute_auroc(labels, probabilities), *compute_auroc_interval(labels, probabilities, patients))
    return {
        "AUROC": format_estimate("auroc", auroc),
        "Hannover: above the threshold": format_proportion(above, is_positive),
        "Hannover: above it, without abstentions": format_proportion(above, is_positive & ~abstained),
        "Hannover: abstained": format_proportion(abstained, is_positive),
        "Shenzhen: below the threshold": format_proportion(~above, ~is_positive),
        "Shenzhen: abstained": format_proportion(abstained, ~is_positive),
    }


def main(label_table: str, directory: str, *runs: str) -> None:
    images = list_images(Path(label_table), Path(directory))
    positives = images[images.is_positive]
    negative_count = len(images) - len(positives)
    print(f"{len(positives)} positive images of {positives.patient.nunique()} patients, and {negative_count} negatives")
    print(pd.DataFrame({run: evaluate_run(run, images) for run in runs}).to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])
