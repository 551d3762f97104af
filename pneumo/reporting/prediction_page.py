"""The prediction page, which `pneumo predict --report` saves and `pneumo serve` shows."""

import base64
import hashlib
import os
from collections.abc import Iterator
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import pandas as pd
from PIL import Image

from pneumo.checkpoints.run_ids import get_masks_name
from pneumo.data.io.decode import read_display_pixels
from pneumo.inference.classifiers import Classifier
from pneumo.inference.heatmaps import CONTOUR_COLOR, NEGATIVE_COLOR, POSITIVE_COLOR
from pneumo.inference.loading import get_internal_metrics
from pneumo.inference.ood import INCOMPLETE_LUNGS, NO_LUNGS, OUTLIER
from pneumo.inference.outputs import PredictionChunk
from pneumo.inference.pixelwise import Segmenter
from pneumo.inference.predictor import Predictor
from pneumo.reporting.formats import SPLIT_TITLES, format_metric, get_inline_title
from pneumo.reporting.page import encode_data_uri, encode_jpeg_uri, load_template
from pneumo.utils.errors import PneumoError
from pneumo.utils.files import write_text
from pneumo.utils.log import SYNTHETIC_WARNING, iter_with_progress
from pneumo.utils.outputs import MANIFEST, check_overwrite, make_signature_check

Row = dict[str, Any]

MAX_IMAGE_COUNT = 120
MAX_IMAGE_SIZE = 320
PAGE_SIGNATURE = b'<meta name="generator" content="pneumo predict">'
# If at least this fraction and this number of the images are flagged, the others are probably out of distribution too.
HIGH_OOD_FRACTION = 0.2
HIGH_OOD_COUNT = 3
OOD_DESCRIPTIONS = {
    "blank": "The image is blank.",
    "colour picture": "The image is in color, and radiographs are grayscale.",
    "lateral view": "Its tags give a lateral view, and the model was trained on frontal views.",
    "a view that training lacked": "Its tags give a view (AP or PA) that no training image had.",
    "an age that training lacked": "Its tags give an age well outside those of the training patients.",
    "inverted": "It appears to be inverted, with dark bones and bright lungs.",
    "upside down": "It appears to be upside down. Rotate it, and try again.",
    "on its side": "It appears to be rotated by 90°. Rotate it, and try again.",
    NO_LUNGS: "No lungs were found in it. It may be another part of the body, or not a radiograph.",
    INCOMPLETE_LUNGS: "Much of the lungs is outside the image, or only one lung was found.",
    OUTLIER: "It is unlike the training images: perhaps another hospital, age group or body part, or not a radiograph.",
    "CT slice": "Its tags identify a CT slice, and the model was trained on radiographs.",
}


def describe_predictions(model: Predictor, scored_count: int, ood_count: int) -> list[str]:
    """Return the messages that accompany `scored_count` results of `model`, of which `ood_count` are flagged."""
    messages = []
    if isinstance(model, Classifier) and model.postprocessor.has_threshold:
        selected = model.select_finding()
        threshold = format_probability(selected.threshold)
        message = f"The model predicts {_format_disease_names(selected)} from a probability of {threshold}."
        if prevalence := selected.metadata.calibration.prevalence:
            subject = "That finding's probabilities" if model.findings else "Probabilities"
            message += f" {subject} assume a prevalence of {prevalence:.3g}."
        messages.append(message)
    if ood_count:
        effect = "the model abstains" if isinstance(model, Classifier) else "the mask is unreliable"
        verb = "is" if ood_count == 1 else "are"
        messages.append(f"{ood_count} of the images {verb} out of distribution, so {effect}.")
    if HIGH_OOD_COUNT <= ood_count < scored_count and ood_count >= HIGH_OOD_FRACTION * scored_count:
        messages.append(
            f"That is {ood_count / scored_count:.0%} of them, so the rest are in doubt too: the model does not detect "
            "every out-of-distribution image. Measure it on labeled images from this source with pneumo evaluate."
        )
    if model.metadata.synthetic:
        messages.append(SYNTHETIC_WARNING)
    return messages


def format_probability(probability: float) -> str:
    """Format `probability` with three digits, or with up to six if it would round to 0 or 1, as the page does."""
    digits = 3
    while digits < 6 and round(probability, digits) in (0, 1):
        digits += 1
    return f"{probability:.{digits}f}"


def to_records(table: pd.DataFrame) -> list[Row]:
    """Convert `table` to rows for JSON, with None for NaN. `DataFrame.to_json` would round the numbers."""
    return table.astype(object).where(table.notna(), None).to_dict("records")


def iter_row_images(
    model: Predictor, chunk: PredictionChunk, max_size: int, finding: str | None = None, is_demonstration: bool = False
) -> Iterator[tuple[int, Row]]:
    """Yield the index of each readable row of `chunk`, and its images as data URIs of up to `max_size` pixels.

    The keys are those of the HTTP API. `overlay` is None if `model` has no heatmaps. `finding` and
    `is_demonstration` are as for `Predictor.iter_explanations`.
    """
    explanations = model.iter_explanations(chunk, max_size, finding, is_demonstration)
    for row in chunk.readable_rows.tolist():
        original = Image.fromarray(read_display_pixels(chunk.sources[row], max_size))
        overlay = encode_jpeg_uri(next(explanations).overlay) if model.has_heatmaps else None
        yield row, {"film": encode_jpeg_uri(original), "overlay": overlay}


def render_prediction_page(
    model: Predictor,
    messages: list[str],
    report: Row | None = None,
    upload_config: Row | None = None,
    demo_images: dict[str, bytes] | None = None,
) -> str:
    """Return the page as HTML.

    Args:
        model: The model that made the predictions.
        messages: The result of `describe_predictions`.
        report: The rows and images of a saved page.
        upload_config: The values that upload.js needs on the served page.
        demo_images: The PNG images that the served page offers, by title.
    """
    mask_target = _describe_mask_target(model) if isinstance(model, Segmenter) else ""
    script_names = ["prediction.js", "viewer.js", *(["upload.js"] if upload_config else [])]
    script = "\n".join(load_template(name).render() for name in script_names)
    selected = model.select_finding()
    script_data = {
        "classes": selected.classes,
        "finding": model.default_finding,
        "findings": list(model.thresholds.items()),
        "hasThreshold": model.postprocessor.has_threshold,
        "diseases": _format_disease_names(selected),
        "hasPatchHeatmaps": model.has_patch_heatmaps,
        "isSynthetic": model.metadata.synthetic,
        "isSegmenter": bool(mask_target),
        "reasons": OOD_DESCRIPTIONS,
        "messages": messages,
    }
    # The template gets values and not the model, because its attribute accesses are not type-checked.
    return load_template("prediction.html").render(
        title=model.title,
        trained_on=model.metadata.trained_on,
        mask_target=mask_target,
        internal_metrics=_describe_internal_metrics(selected, model.default_finding),
        colors={"positive": POSITIVE_COLOR, "negative": NEGATIVE_COLOR, "contour": CONTOUR_COLOR},
        has_heatmaps=model.has_heatmaps,
        has_patch_heatmaps=model.has_patch_heatmaps,
        has_overlays=model.has_heatmaps and bool(upload_config or (report and report["images"])),
        upload_config=upload_config,
        demo_images={title: encode_data_uri("image/png", png) for title, png in (demo_images or {}).items()},
        report=report,
        data=script_data | (upload_config or report or {}),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def check_page_path(path: Path, inputs: list[str], other_outputs: list[Path]) -> None:
    """Reject a `path` that is not writable, or would replace `inputs`, `other_outputs` or another command's file."""
    if any(other.resolve().is_relative_to(path.resolve()) for other in other_outputs):
        raise PneumoError(f"{path} is used by another result of this command: choose another --report")
    if path.is_dir() or path.suffix.lower() not in (".html", ".htm"):
        raise PneumoError(f"--report must be the name of an .html file, got {path}")
    # A run that is still training has not written its report yet.
    if path.name.lower() == "report.html" and any((path.parent / name).exists() for name in (".hydra", MANIFEST)):
        raise PneumoError(f"{path} is reserved for the report of that directory: choose another --report")
    check_overwrite([path], "predict", make_signature_check(PAGE_SIGNATURE), inputs)
    directory = next(parent for parent in path.absolute().parents if parent.exists())
    if not (directory.is_dir() and os.access(directory, os.W_OK)):
        raise PneumoError(f"cannot write {path}: {directory} is not a writable directory")


def write_prediction_page(
    model: Predictor, table: pd.DataFrame, messages: list[str], path: Path, include_images: bool
) -> None:
    """Save a page with every prediction.

    Args:
        model: The model that made the predictions.
        table: The rows of `predict`.
        messages: The result of `describe_predictions`.
        path: The HTML file.
        include_images: Whether to embed the images of the most informative rows.
    """
    ranked_table = table
    if finding := model.default_finding:
        ranked_table = table.assign(
            probability=table[f"probability_{finding}"], threshold=model.select_finding().threshold
        )
    ranked_rows = _rank_rows(ranked_table)
    image_rows = ranked_rows[:MAX_IMAGE_COUNT] if include_images else []
    files = table.path[image_rows].tolist()
    images: dict[str, Row] = {}
    # The ranking needs all scores. Reading the selected files again keeps memory use constant.
    for chunk in model.iter_predictions(files, files):
        for row, uris in iter_with_progress(iter_row_images(model, chunk, MAX_IMAGE_SIZE), "Drawing", len(files)):
            images[chunk.table.path[row]] = uris
    report = {
        "columns": list(table),
        "rows": [list(row.values()) for row in to_records(table)],
        "ranked": sorted(ranked_rows, key=lambda row: table.unfamiliar[row] != ""),  # abstentions come last
        "images": [[row, images[file]] for row, file in zip(image_rows, files, strict=True) if file in images],
    }
    write_text(path, render_prediction_page(model, messages, report))


def _rank_rows(table: pd.DataFrame) -> list[int]:
    """Interleave the readable rows with the highest, the least confident and the lowest scores, and the OOD rows."""
    readable = table[table.error == ""]
    accepted = readable[readable.unfamiliar == ""]
    if "area" in table:
        keys = [-accepted.area, accepted.area]
    elif "threshold" in table:
        keys = [-accepted.probability, (accepted.probability - accepted.threshold).abs(), accepted.probability]
    else:
        by_class = accepted.filter(regex="^probability_")
        keys = [by_class.max(axis=1), *(-by_class[name] for name in by_class)]
    # The first row of each reason precedes the second row of any.
    ood_key = readable[readable.unfamiliar != ""].groupby("unfamiliar").cumcount()
    orders = [key.sort_values(kind="stable").index.tolist() for key in (*keys, ood_key)]
    interleaved = chain.from_iterable(zip_longest(*orders))
    return [row for row in dict.fromkeys(interleaved) if row is not None]


def _format_disease_names(model: Predictor) -> str:
    return " or ".join(model.classes[1:])


def _describe_mask_target(model: Segmenter) -> str:
    masks_name = get_masks_name(model.config)
    if model.config.data.demo:
        return f"the {masks_name}"
    return f"the kind of region that the masks or boxes of {masks_name} show"


def _describe_internal_metrics(model: Predictor, finding: str | None) -> str:
    metrics = get_internal_metrics(model)
    if metrics is None or not (values := metrics.get_defined_values()):
        return "This checkpoint stores no metrics."
    if model.postprocessor.has_threshold and model.postprocessor.is_multiclass:
        values.pop("accuracy", None)  # it counts a prediction of the wrong disease as correct
    formatted_values = [f"{get_inline_title(key)} {format_metric(key, value)}" for key, value in values.items()]
    source = model.config.data.test_site or "that data"
    if metrics.split == "val":
        source = "that data, which also tuned it"
    condition = ", at the threshold in use" if model.threshold != model.stored_metadata.threshold else ""
    subject = f", for {finding}" if finding else ""
    return (
        f"On {metrics.n:,} {SPLIT_TITLES[metrics.split].lower()} images of {source}{subject}{condition}: "
        f"{', '.join(formatted_values)}. Expect lower performance on images from any other source."
    )
