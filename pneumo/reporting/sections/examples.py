"""The sections that list single images: abstentions, suspect labels, confident errors and lung crops."""

from collections.abc import Iterator

import pandas as pd

from pneumo.data.splits import OUT_OF_FOLD
from pneumo.evaluation.folds import MAX_SUSPECT_EXAMPLES, select_suspect_labels
from pneumo.evaluation.run_predictions import ClassifierPredictions, Example
from pneumo.reporting.formats import format_metric
from pneumo.reporting.page import CaptionedImage, Gallery, Section
from pneumo.reporting.tables import Table

MAX_LISTED_ABSTENTIONS = 100
ABSTENTION_COLUMNS = {"path": "Image", "key": "Key", "label": "Label", "unfamiliar": "Reason"}


def make_abstention_table(predictions: ClassifierPredictions, max_count: int) -> Table:
    """List up to `max_count` images on which the model abstains, with the reasons."""
    rows = predictions.abstained_rows.head(max_count)
    return Table([ABSTENTION_COLUMNS[column] for column in rows], rows.to_numpy().tolist(), len(rows.columns))


def make_abstention_section(predictions: ClassifierPredictions) -> Section:
    counts = predictions.abstained_rows.unfamiliar.value_counts()
    note = (
        f"The model abstains on {counts.sum()} of the {len(predictions.final)} images, as out of distribution. Up to "
        f"{MAX_LISTED_ABSTENTIONS} are listed here. In predictions.csv, the column unfamiliar has every reason."
    )
    tables = [
        Table(["Reason", "Images"], list(counts.items())),
        make_abstention_table(predictions, MAX_LISTED_ABSTENTIONS),
    ]
    return Section("Abstentions", note, tables)


def iter_example_sections(predictions: ClassifierPredictions, population: str) -> Iterator[Section]:
    """Yield the galleries that have images. `population` names the final split."""
    if predictions.suspects is not None:
        yield _make_suspects_section(predictions.suspects, predictions)
    if errors := predictions.examples.get("errors"):
        yield _make_errors_section(errors, predictions, population)
    if crops := predictions.examples.get("crops"):
        yield _make_crops_section(crops, predictions.splits.get(OUT_OF_FOLD, predictions.final).rows)


def _make_suspects_section(ranked: pd.DataFrame, predictions: ClassifierPredictions) -> Section:
    suspects = select_suspect_labels(ranked, len(predictions.final.classes))
    if suspects.empty:
        return Section("Suspect labels", "No out-of-fold score contradicts its label. suspects.csv ranks all.", [])
    note = (
        f"For {len(suspects)} of the {len(ranked)} images, the out-of-fold score contradicts the label. These are the "
        "worst, and suspects.csv ranks all. Either the label is wrong or the image is difficult, which only a reader "
        "can decide. Correct a label from the image, never from the score alone: that would bias every later metric."
    )
    if "suspects" not in predictions.examples:
        rows = [
            [row.path, row.label, row.other, format_metric("probability", row.label_probability)]
            for row in suspects.head(MAX_SUSPECT_EXAMPLES).itertuples()
        ]
        table = Table(["Image", "Label", "Most probable class", "Probability of the label"], rows, 3)
        return Section("Suspect labels", note, [table])
    images = []
    for image, row in predictions.examples["suspects"]:
        label = f"{row.label} (probability {format_metric('probability', row.label_probability)})"
        images.append(CaptionedImage(image, f"{label}, but predicted {row.other}: {row.path}"))
    return Section("Suspect labels", note, [Gallery(images)])


def _make_errors_section(errors: list[Example], predictions: ClassifierPredictions, population: str) -> Section:
    images = []
    for image, row in errors:
        probability = format_metric("probability", row.probability)
        caption = f"{row.label}, predicted {predictions.final.classes[row.predicted]}, probability {probability}"
        if row.unfamiliar:
            caption += " (pneumo predict would abstain)"
        images.append(CaptionedImage(image, f"{caption}: {row.path}"))
    note = f"{population}."
    if predictions.info.has_patch_heatmaps:
        note += " Red shows the evidence of disease, and is fainter where the probability is low."
    elif predictions.info.has_heatmaps:
        note += " Color shows the evidence for the wrong prediction: red for positive, blue for negative."
    return Section("The most confident errors", note, [Gallery(images)])


def _make_crops_section(crops: list[Example], rows: pd.DataFrame) -> Section:
    images = [
        CaptionedImage(image, f"{'No lungs found' if row.no_lungs else row.label}: {row.path}") for image, row in crops
    ]
    note = (
        "Each image stands beside the crop that the model receives. "
        f"The lungs were found in {int((~rows.no_lungs).sum())} of these {len(rows)} images."
    )
    return Section("The crop to the lungs", note, [Gallery(images)])
