"""`pneumo evaluate`: external validation of a trained model on another labeled data set."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from pneumo.analysis.train_arguments import can_split, format_data_arguments, format_overrides, should_use_folds
from pneumo.checkpoints.builtin import get_stored_name
from pneumo.checkpoints.metadata import InternalMetrics
from pneumo.checkpoints.run_directory import RunDirectory
from pneumo.config.keys import format_value
from pneumo.config.schema import SourceConfig
from pneumo.data.class_mapping import map_to_model_classes, match_model_findings, move_finding_first
from pneumo.data.fingerprints import get_patient_patterns, match_training_fingerprints
from pneumo.data.samples import Samples, hash_rows, load_samples, select_labeled_rows
from pneumo.data.sources.columns import FINDING_PREFIX
from pneumo.data.sources.listing import list_findings
from pneumo.data.sources.roots import open_roots
from pneumo.data.stored_split import write_exclusions
from pneumo.evaluation.internal_metrics import select_comparable_metrics
from pneumo.evaluation.metrics import compute_metrics
from pneumo.evaluation.predict import describe_evaluation, predict_splits
from pneumo.evaluation.schema import EvaluatedModel
from pneumo.inference.classifiers import Classifier
from pneumo.inference.pixelwise import Segmenter
from pneumo.inference.predictor import Predictor
from pneumo.reporting.run_report import render_report, write_results
from pneumo.utils.errors import PneumoError, format_list
from pneumo.utils.files import compute_fingerprint
from pneumo.utils.memory import enable_memory_reuse
from pneumo.utils.outputs import REPORT_FILES, check_replaceable, lock_output_directory

log = logging.getLogger(__name__)

OUTPUT_FILES = (*REPORT_FILES, "predictions.csv", "metrics.json", "left_out.csv")
# A data set is the model's own if it has seen over this fraction of it, estimated from this many images.
MAX_EXTERNAL_OVERLAP, OVERLAP_SAMPLE_SIZE = 0.1, 200


@dataclass(frozen=True)
class Selection:
    """The images to evaluate."""

    sources: list[Path]
    source_config: SourceConfig
    split: str = "all"
    include_seen: bool = False
    skip_unreadable: bool = False


def evaluate_model(
    model: Predictor,
    run: Path,
    selection: Selection,
    output_directory: Path,
    lung_model: Segmenter | None,
    show_images: bool,
    trust: Sequence[str] = (),
) -> None:
    """Write the predictions, the metrics and the report of `model` on the selected images.

    Args:
        model: A classifier or a U-Net.
        run: The path from which `model` was loaded.
        selection: The data and how to read it.
        output_directory: It may hold an earlier evaluation only if that is of the same model and data.
        lung_model: A U-Net that replaces the shipped lung segmenter in the lung-masking test.
        show_images: Whether the report shows radiographs.
        trust: The modules that `model` was allowed to import, for the suggested commands.
    """
    enable_memory_reuse()
    if model.config.model.task == "reconstruct":
        raise PneumoError("evaluate requires a classifier or a U-Net, and this run is an autoencoder")
    if lung_model and isinstance(model, Segmenter):
        raise PneumoError("--lungs requires a classifier, and this run is a U-Net")
    check_replaceable(output_directory, "evaluate", OUTPUT_FILES, selection.sources)
    samples, source_config = _load_samples(model, selection)
    candidates = samples.table if selection.split == "all" else samples.rows(selection.split)
    rows, warnings = _select_scorable(replace(samples, table=candidates), selection)
    overlap = match_training_fingerprints(
        model.metadata.training_fingerprints, samples, rows, ask=not selection.include_seen
    )
    warnings += _describe_overlap(model, samples, rows, overlap, selection.include_seen)
    if not selection.include_seen:
        rows = rows[overlap == ""]
    described_model = model
    if isinstance(model, Classifier):
        if samples.findings:
            samples = _order_findings(model, samples, rows)
            source_config = source_config.model_copy(update={"findings": list(samples.findings)})
            rows, described_model = samples.table.loc[rows.index], model.select_finding(samples.findings[0])
        _check_both_classes(model, select_labeled_rows(rows))
    if (rows.patient == "").any():
        warnings.append("Where the patient is unknown, the intervals treat each image as one, and may be too narrow.")
    internal_metrics = select_comparable_metrics(described_model, rows.age)
    evaluation = _describe_model(model, run, samples, selection, internal_metrics)
    _check_same_evaluation(output_directory, evaluation, model, samples)

    excluded = candidates.drop(rows.index)
    reasons = pd.Series("the model has seen it, a duplicate of it or its patient", excluded.index)
    reasons = reasons.mask(excluded.unwanted_lateral, "it is a lateral view")
    reasons = reasons.mask(excluded.error != "", "it cannot be read")
    is_usable = (samples.table.error == "") & ~samples.table.unwanted_lateral
    unseen = replace(samples, table=samples.table[is_usable].drop(overlap.index[overlap != ""]))
    init_overrides: dict[str, object] = {"init": run} | ({} if model.config.calibrate else {"calibrate": True})
    data_arguments = format_data_arguments(selection.sources, source_config, selection.skip_unreadable)
    info = replace(
        describe_evaluation(described_model.metadata, samples, rows.assign(split="test"), reasons),
        title=f"{model.title} on {samples.name}",
        warnings=(*samples.warnings, *warnings),
        is_external=True,
        has_training_source=_has_training_source(model, samples, samples.table[is_usable], overlap),
        includes_seen=selection.include_seen and any(overlap != ""),
        internal_metrics=internal_metrics,
        init_argument=format_overrides(init_overrides | ({"trust": list(trust)} if trust else {})),
        data_arguments=data_arguments if can_split(unseen) else "",
        needs_folds=should_use_folds(unseen),
        can_fine_tune=model.config.model.task != "classical",
    )
    for warning in info.warnings:
        log.warning(warning)

    predictions = predict_splits(model, samples, {"test": rows}, info, draw_examples=show_images, lung_model=lung_model)
    metrics = compute_metrics(predictions)
    test = metrics.final.replace(trained_on=int((overlap == "train").sum()), tuned_on=int((overlap == "val").sum()))
    metrics = metrics.replace(test=test, evaluation=evaluation)
    report = render_report(metrics, predictions)
    with lock_output_directory(output_directory, "evaluate", OUTPUT_FILES):
        _check_same_evaluation(output_directory, evaluation, model, samples)  # another command may have written there
        directory = RunDirectory(output_directory)
        write_exclusions(directory, replace(samples, excluded=excluded.assign(reason=reasons)))
        write_results(directory, metrics, predictions, report)


def _load_samples(model: Predictor, selection: Selection) -> tuple[Samples, SourceConfig]:
    """Return the samples in the classes or findings of `model`, and the options with which training reads the same."""
    metadata, config, needs_masks = model.metadata, selection.source_config, isinstance(model, Segmenter)
    open_sources = partial(open_roots, selection.sources, with_masks=needs_masks, known_findings=metadata.findings)
    sources = open_sources(config)
    findings = list_findings(sources[0].listing.table)
    matches = findings if needs_masks else match_model_findings(findings, metadata)
    unmatched = format_list([name for name in findings if name not in matches], 20)
    if unmatched and (config.findings != "all" or not matches):
        outputs = format_list(metadata.findings or metadata.classes, 20)
        raise PneumoError(f"--set findings= selects {unmatched}, but the model predicts only {outputs}")
    config = config.model_copy(update={"findings": matches})
    if unmatched:
        log.info(f"Not evaluated, as the model does not predict them: {unmatched}")
        sources = open_sources(config)

    patterns = get_patient_patterns(metadata.training_fingerprints)
    samples = load_samples(sources, metadata.preprocessing, needs_masks, model.classes, patterns)
    if needs_masks or metadata.findings:
        return samples, config
    return map_to_model_classes(samples, model.classes, metadata.problem_type), config


def _order_findings(model: Classifier, samples: Samples, rows: pd.DataFrame) -> Samples:
    """Put first, as the subject of the report, the first finding that has both classes in `rows`."""
    first = next((name for name in samples.findings if rows[FINDING_PREFIX + name].nunique() == 2), samples.findings[0])
    selected = model.select_finding()
    stored = selected.stored_metadata
    has_overrides = (selected.threshold, selected.metadata.calibration) != (stored.threshold, stored.calibration)
    if has_overrides and model.default_finding not in samples.findings:
        raise PneumoError(
            f"--threshold and --prevalence apply to {model.default_finding}, which is not evaluated on this data: "
            "choose another --finding, or remove them"
        )
    return move_finding_first(samples, first)


def _check_both_classes(model: Classifier, rows: pd.DataFrame) -> None:
    labels = rows.target > 0 if model.metadata.problem_type.has_negative_class else rows.target
    if labels.nunique() < 2:
        label = next(iter(rows.label), "unlabeled")
        raise PneumoError(f"all the images to score are {label}, and evaluate needs both classes: use predict")


def _select_scorable(samples: Samples, selection: Selection) -> tuple[pd.DataFrame, list[str]]:
    """Return the readable frontal images, and a warning for each kind that is excluded."""
    if samples.table.empty:
        raise PneumoError(f"{samples.name} has no {selection.split} split")
    rows, warnings = samples.select_readable(selection.skip_unreadable, "--skip-unreadable"), []
    if len(rows) < len(samples.table):
        warnings.append(f"{len(samples.table) - len(rows)} files could not be read, and were excluded.")
    is_lateral = rows.unwanted_lateral
    if is_lateral.all():
        raise PneumoError("all the images are lateral views: --set laterals=keep scores them")
    if is_lateral.any():
        warnings.append(f"{is_lateral.sum()} lateral views were excluded; --set laterals=keep scores them.")
    return rows[~is_lateral], warnings


def _has_training_source(model: Predictor, samples: Samples, rows: pd.DataFrame, overlap: pd.Series) -> bool:
    """Return whether `model` has seen much of `rows`, which span all splits. `overlap` covers the selected split."""
    if len(overlap) < len(rows):
        rows = rows.sample(min(len(rows), OVERLAP_SAMPLE_SIZE), random_state=0)
        overlap = match_training_fingerprints(model.metadata.training_fingerprints, samples, rows, ask=False)
    return bool((overlap != "").mean() > MAX_EXTERNAL_OVERLAP)


def _describe_overlap(
    model: Predictor, samples: Samples, rows: pd.DataFrame, overlap: pd.Series, include_seen: bool
) -> list[str]:
    """Return warnings about `overlap`, which has "train" or "val" for each of `rows` that the model has seen."""
    warnings = []
    train_count, val_count = int((overlap == "train").sum()), int((overlap == "val").sum())
    if train_count + val_count:
        message = (
            f"The model was trained on {train_count} of these {len(rows)} images, or on their duplicates or patients, "
            f"and tuned on {val_count} more"
        )
        if include_seen:
            warnings.append(f"{message}. They inflate the metrics.")
        elif rows.target[overlap == ""].nunique() < min(2, rows.target.nunique()):
            raise PneumoError(f"{message}, which leaves too few to score: --include-seen counts them all")
        else:
            warnings.append(f"{message}. Those {train_count + val_count} are excluded; --include-seen counts them.")
    if not all(len(record.signatures) for record in model.metadata.training_fingerprints):
        warnings.append("This run stores no signatures, so near duplicates of its images are not recognized.")
    if any(source.path.suffix == ".npz" or "medmnist" in source.listing.root.parts for source in samples.sources):
        warnings.append("PneumoniaMNIST is cropped from the Kermany set. Its images are not recognized as duplicates.")
    return warnings


def _describe_model(
    model: Predictor, run: Path, samples: Samples, selection: Selection, internal: InternalMetrics | None
) -> EvaluatedModel:
    metadata = model.metadata
    home: dict[str, Any] = {}
    if internal is not None:
        site = {"site": internal.site} if internal.site else {}
        home = {"split": internal.split, "n": internal.n, **site, **internal.get_defined_values()}
    config = metadata.config.model_dump()
    model_state = [config, metadata.splits, metadata.calibration.model_dump(), metadata.threshold]
    model_state += [[other.calibration.model_dump(), other.threshold] for other in metadata.other_findings.values()]
    return EvaluatedModel(
        model=model.title,
        task=model.config.model.task,
        run=format_value("init", get_stored_name(run)),
        identity=compute_fingerprint([config, metadata.splits, model.threshold]),
        subject=compute_fingerprint([model_state, samples.name, hash_rows(samples.table), selection.split]),
        trained_on=metadata.trained_on,
        split=selection.split,
        include_seen=selection.include_seen,
        home=home,
    )


def _check_same_evaluation(
    output_directory: Path, evaluation: EvaluatedModel, model: Predictor, samples: Samples
) -> None:
    """Reject an `output_directory` that holds the evaluation of another model or data set."""
    directory = RunDirectory(output_directory)
    if not directory.is_finished:
        return
    metrics = directory.read_metrics()
    stored = metrics["evaluation"]
    if stored.get("subject"):
        is_same = stored["subject"] == evaluation.subject
    else:  # an earlier format, whose fingerprint cannot be recomputed
        is_same = (
            Path(stored["run"]).name == Path(evaluation.run).name
            and metrics.get("threshold", model.threshold) == model.threshold
            and metrics["data"] == samples.name
            and stored["split"] == evaluation.split
        )
    if not is_same:
        raise PneumoError(
            f"{output_directory} holds the evaluation of another model, threshold or data set ({stored['run']} on "
            f"{metrics['data']}): choose another -o, or delete that directory"
        )
