"""`pneumo predict`: score files in chunks, and write the table, the heatmaps or masks, and the page."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from pneumo.config.problem import get_finding_classes
from pneumo.inference.classifiers import Classifier
from pneumo.inference.inputs import find_inputs
from pneumo.inference.outputs import PredictionChunk
from pneumo.inference.pixelwise import Reconstructor, Segmenter
from pneumo.inference.predictor import Predictor
from pneumo.reporting.prediction_page import (
    Row,
    check_page_path,
    describe_predictions,
    format_probability,
    to_records,
    write_prediction_page,
)
from pneumo.utils.errors import PneumoError
from pneumo.utils.files import escape_formulas, write_atomically
from pneumo.utils.log import DISCLAIMER, SYNTHETIC_WARNING, iter_with_progress, log_table
from pneumo.utils.memory import enable_memory_reuse
from pneumo.utils.outputs import check_overwrite, make_output_directory, make_signature_check

log = logging.getLogger(__name__)

MAX_LOGGED_FILES = 10
# Matches an empty file, or a header that this command writes, without any column that a user has added.
CSV_SIGNATURE = (
    rb"\A\s*\Z|\Apath(,probability,prediction|,area)?,error,unfamiliar(,trained_on|,threshold|,use"
    rb'|,(?P<quote>"?)probability_(?P<name>[^,"\r\n]*|(?<="probability_)([^"]|"")*)(?P=quote)'
    rb"(,(?P=quote)prediction_(?P=name)(?P=quote))?)*\r?(\n|\Z)"
)
MAX_HEADER_BYTES = 100_000
# Follows the array in each .npy file that this command writes. NumPy ignores it, and the header takes no extra key.
NPY_SIGNATURE = b"pneumo embeddings"
# The text chunk of each PNG file that this command writes.
PNG_SIGNATURE = b"tEXtSoftware\x00pneumo"


def predict_files(
    model: Predictor,
    inputs: list[Path],
    output: Path | None,
    heatmaps: Path | None = None,
    masks: Path | None = None,
    report: Path | None = None,
    images: bool = True,
    embeddings: Path | None = None,
) -> None:
    """Score images. If a file cannot be read or written, finish the others and then raise.

    Args:
        model: The trained model.
        inputs: Image files and directories.
        output: The CSV file. Without one, the results are printed.
        heatmaps: The directory for a classifier's heatmaps.
        masks: The directory for a U-Net's masks.
        report: The HTML file for the prediction page.
        images: Whether that page embeds radiographs.
        embeddings: The .npy file for the embeddings, in the order of the rows.
    """
    enable_memory_reuse()
    _validate_options(model, heatmaps, masks, report, images)
    files, sources = find_inputs(inputs)
    if output:
        if output.is_dir():
            raise PneumoError(f"-o must be a CSV file, got the directory {output}")
        check_overwrite([output], "predict", make_signature_check(CSV_SIGNATURE, MAX_HEADER_BYTES), files)
    if embeddings:
        if embeddings.suffix != ".npy" or (output and embeddings.resolve() == output.resolve()):
            raise PneumoError(f"--embeddings must be the name of a separate .npy file, got {embeddings}")
        check_overwrite([embeddings], "predict", make_signature_check(NPY_SIGNATURE + rb"\Z", None), files)
    png_directory = heatmaps or masks
    if report:
        check_page_path(report, files, [path for path in (output, png_directory, embeddings) if path])
    png_paths = _choose_png_paths(inputs, files, png_directory) if png_directory else {}

    tables, write_errors = [], []
    logged_counts: Counter[str] = Counter()
    chunks = model.iter_predictions(files, sources, embed=embeddings is not None)
    with (
        _open_embedding_writer(embeddings) if embeddings else nullcontext() as write_embeddings,
        _open_csv_writer(output) if output else _open_terminal_writer(model) as write_rows,
    ):
        for chunk in iter_with_progress(chunks, "Predicting", len(files), lambda chunk: len(chunk.table)):
            write_rows(chunk.table)
            tables.append(chunk.table)
            if write_embeddings and chunk.outputs.embeddings is not None:
                write_embeddings(chunk.outputs.embeddings)
            if png_directory:
                write_errors += _write_pngs(model, chunk, png_directory, png_paths)
            if output:  # otherwise the printed table has the reasons
                logged_counts += _log_flagged_files(chunk.table, logged_counts)

    table = pd.concat(tables, ignore_index=True)
    error_count, ood_count = (int((table[column] != "").sum()) for column in ("error", "unfamiliar"))
    scored_count = len(files) - error_count
    destination = f" → {output}" if output else ""
    counts = _format_prediction_counts(table, ood_count, model.default_finding)
    log.info(f"{scored_count} of {len(files)} files scored{counts}{destination}")
    if len(model.findings) > 1:
        _log_finding_counts(model, table)
    if embeddings:
        log.info(f"Embeddings → {embeddings}")
    png_kind = "heatmaps" if heatmaps else "masks"
    if png_directory and len(write_errors) < scored_count:
        subject = f" of {model.default_finding}" if model.findings else ""
        log.info(f"{png_kind.capitalize()}{subject} → {png_directory}")
    for message in write_errors[1:MAX_LOGGED_FILES]:  # the exit message has the first
        log.info(message)
    messages = describe_predictions(model, scored_count, ood_count)
    if report:
        write_prediction_page(model, table, messages, report, images)
        log.info(f"Report: {report}")
    for message in messages:
        log.info(message)
    if ood_count:  # the page has this in its header
        log.info(f"The model was trained on {model.metadata.trained_on}.")
    log.info(DISCLAIMER)

    failures = []
    if error_count:
        hint = f": see the error column of {output}" if output else ""
        failures.append(f"{error_count} of the files could not be read{hint}")
    if write_errors:
        failures.append(f"{len(write_errors)} of the {png_kind} failed: {write_errors[0]}")
    if failures:
        raise PneumoError("; ".join(failures))


def _validate_options(
    model: Predictor, heatmaps: Path | None, masks: Path | None, report: Path | None, images: bool
) -> None:
    if heatmaps and not (isinstance(model, Classifier) and model.has_heatmaps):
        raise PneumoError(f"--heatmaps needs a convolutional or transformer classifier, got model={model.name}")
    if masks and not isinstance(model, Segmenter):
        raise PneumoError(f"--masks needs a run of model=unet, got model={model.name}")
    if report and isinstance(model, Reconstructor):
        raise PneumoError("an autoencoder predicts nothing, so --report has nothing to show")
    if not images and not report:
        raise PneumoError("--no-images omits the radiographs from a page, so it needs --report")


@contextmanager
def _open_csv_writer(output: Path) -> Iterator[Callable[[pd.DataFrame], object]]:
    with write_atomically(output) as partial, partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
        yield lambda table: escape_formulas(table).to_csv(
            file, header=file.tell() == 0, index=False, lineterminator="\n"
        )


@contextmanager
def _open_embedding_writer(output: Path) -> Iterator[Callable[[np.ndarray], object]]:
    """Open `output` before any image is scored, and save the collected chunks as one array at the end."""
    chunks: list[np.ndarray] = []
    with write_atomically(output) as partial, partial.open("wb") as file:
        yield chunks.append
        np.save(file, np.concatenate(chunks))
        file.write(NPY_SIGNATURE)


@contextmanager
def _open_terminal_writer(model: Predictor) -> Iterator[Callable[[pd.DataFrame], object]]:
    """Collect the rows, and print them as one table at the end."""
    rows: list[Row] = []
    yield lambda table: rows.extend(to_records(table))
    log_table(["File", "Result"], [[row["path"], _format_result(row, model)] for row in rows])


def _format_result(row: Row, model: Predictor) -> str:
    if row["error"]:
        return f"cannot be read: {row['error']}"
    if row["unfamiliar"]:  # without the probability, as on the page
        return f"abstained: {row['unfamiliar']}"
    if "area" in row:
        return f"mask covers {row['area']:.1%}"
    if "prediction" not in row:
        return "embedded"
    if model.default_finding:
        return _format_findings(row, model.default_finding, model.findings)
    if row["probability"] is None:  # there is no negative class
        return row["prediction"]
    return f"{row['prediction']}, probability of disease {format_probability(row['probability'])}"


def _format_findings(row: Row, finding: str, findings: tuple[str, ...]) -> str:
    """Format the prediction of `finding`, and name the others of `findings` that are positive."""
    prediction, probability = row[f"prediction_{finding}"], format_probability(row[f"probability_{finding}"])
    positives = [name for name in findings if row[f"prediction_{name}"] == get_finding_classes(name)[1]]
    others = ", ".join(name for name in positives if name != finding)
    return f"{prediction}, probability of {finding} {probability}" + (f"; also {others}" if others else "")


def _log_finding_counts(model: Predictor, table: pd.DataFrame) -> None:
    rows = [
        [name, table[f"prediction_{name}"].eq(get_finding_classes(name)[1]).sum(), format_probability(threshold)]
        for name, threshold in model.thresholds.items()
    ]
    log_table(["Finding", "Predicted positive", "Threshold"], rows)


def _log_flagged_files(table: pd.DataFrame, logged_counts: Counter[str]) -> Counter[str]:
    """Log unreadable and out-of-distribution files, up to MAX_LOGGED_FILES of each in total. Return the new counts."""
    counts: Counter[str] = Counter()
    for column, label in {"error": "error", "unfamiliar": "out of distribution"}.items():
        rows = table[table[column] != ""].head(MAX_LOGGED_FILES - logged_counts[column])
        for path, reason in zip(rows.path, rows[column], strict=True):
            log.info(f"{label}: {path}: {reason}")
        counts[column] = len(rows)
    return counts


def _format_prediction_counts(table: pd.DataFrame, ood_count: int, finding: str | None) -> str:
    if "prediction" not in table:
        return ""
    predictions = table[f"prediction_{finding}" if finding else "prediction"]
    counts = [*sorted(Counter(predictions.dropna()).items()), ("abstained", ood_count)]
    return "".join(f", {count} {name}" for name, count in counts if count)


def _choose_png_paths(inputs: list[Path], files: list[str], directory: Path) -> dict[str, Path]:
    """Map each of `files` to a PNG in `directory` with the same stem and relative directory, and check those paths."""
    roots = [path if path.is_dir() else path.parent for path in inputs]
    for path, root in zip(inputs, roots, strict=True):
        is_searched = path.is_dir() and directory.resolve().is_relative_to(root.resolve())
        if is_searched or directory.resolve() == root.resolve():
            raise PneumoError(f"{directory} is among the input images: choose a directory outside {root}")
    common_root = os.path.commonpath([os.path.abspath(root) for root in roots])  # noqa: PTH100 (keeps symlinks)
    relative_paths = {file: Path(os.path.relpath(file, common_root)) for file in files}
    stems = {file: str(path.with_suffix("")).casefold() for file, path in relative_paths.items()}
    stem_counts = Counter(stems.values())
    png_paths = {}
    for file, path in relative_paths.items():
        # a.jpg and a.png, or DICOM names that differ only after the last dot, keep their full name.
        name = path.name if stem_counts[stems[file]] > 1 else path.stem
        png_paths[file] = directory / path.with_name(f"{name}.png")
    check_overwrite(png_paths.values(), "predict", make_signature_check(PNG_SIGNATURE), files)
    return png_paths


def _write_pngs(model: Predictor, chunk: PredictionChunk, directory: Path, png_paths: dict[str, Path]) -> list[str]:
    """Write the overlay or the mask of each readable row of `chunk`. Return a message for each failed write."""
    with suppress(OSError):  # each file's write then reports the cause
        make_output_directory(directory)
    tags = PngInfo()
    tags.add_text("Software", "pneumo")
    tags.add_text("Disclaimer", DISCLAIMER)
    if model.default_finding:
        tags.add_text("Finding", model.default_finding)
    if model.metadata.synthetic:
        tags.add_text("Warning", SYNTHETIC_WARNING)
    errors = []
    for explanation in model.iter_explanations(chunk):
        is_mask = explanation.heatmap.dtype == bool
        image = Image.fromarray(explanation.heatmap.astype(np.uint8) * 255) if is_mask else explanation.overlay
        try:
            with write_atomically(png_paths[explanation.result["path"]]) as partial:
                image.save(partial, "PNG", compress_level=1, pnginfo=tags)
        except PneumoError as error:
            errors.append(str(error))
    return errors
