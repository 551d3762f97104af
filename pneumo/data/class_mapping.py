"""Map the labels of an external data set to the classes of a trained model."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from pneumo.checkpoints.metadata import ModelMetadata
from pneumo.config.problem import UNKNOWN_TARGET, ProblemType, get_finding_classes
from pneumo.data.samples import Samples
from pneumo.data.sources.columns import FINDING_PREFIX, READER_PREFIX
from pneumo.data.sources.vocabulary import LabelError, get_positive_name, match_class, normalize_label, suggest_class
from pneumo.utils.errors import PneumoError, format_list


def map_to_model_classes(samples: Samples, classes: tuple[str, ...], problem_type: ProblemType) -> Samples:
    """Return `samples` with targets in a model's `classes`, of the type `problem_type`. `label` is unchanged.

    If the data does not distinguish the model's diseases, the classes are reduced to negative and positive. Multi-label
    `samples` must have only the finding that `match_model_findings` returns, and become binary.

    Raises:
        PneumoError: If a label matches none of the model's classes.
    """
    matches = _match_classes(samples, classes, problem_type)
    if samples.findings:
        samples = samples.select_finding(samples.findings[0])
        matches = dict(zip(samples.classes, (classes[0], get_positive_name(classes)), strict=True))
    if None in matches.values():
        raise _make_mismatch_error(samples, matches, classes, problem_type)

    if not set(matches.values()) <= set(classes):
        classes = (classes[0], get_positive_name(classes))
        matches = {label: name if name == classes[0] else classes[1] for label, name in matches.items()}
    warnings = [
        f"{label} is mapped to the model's “{name}”."
        for label, name in matches.items()
        if normalize_label(label) != normalize_label(str(name))
    ]
    table = samples.table.assign(target=samples.table.label.map(matches).map(classes.index))
    if problem_type.has_negative_class:
        matches.setdefault(get_positive_name(samples.classes), get_positive_name(classes))
    for column in table.columns:
        if column.startswith(READER_PREFIX):
            table[column] = table[column].replace(matches)
    return replace(samples, table=table, classes=classes, warnings=(*samples.warnings, *warnings))


def match_model_findings(findings: Sequence[str], metadata: ModelMetadata) -> list[str]:
    """Return the data's `findings` that the model with `metadata` predicts; several only if multi-label."""
    if metadata.findings or not metadata.problem_type.has_negative_class:
        return [name for name in findings if name in metadata.findings]
    positive = get_positive_name(metadata.classes)
    return [name for name in findings if match_class(name, metadata.classes, metadata.problem_type) == positive][:1]


def move_finding_first(samples: Samples, finding: str) -> Samples:
    """Return all rows of multi-label `samples`, with `finding` as the first finding, which `target` describes."""
    first, findings = samples.select_finding(finding), tuple(dict.fromkeys([finding, *samples.findings]))
    columns = [column for column in first.table.columns if not column.startswith(FINDING_PREFIX)]
    table = samples.table[[*columns, *(FINDING_PREFIX + name for name in findings)]]
    table = table.assign(
        target=first.table.target.reindex(table.index, fill_value=UNKNOWN_TARGET),
        label=first.table.label.reindex(table.index, fill_value=""),
    )
    return replace(samples, table=table, classes=first.classes, findings=findings)


def has_model_classes(samples: Samples, classes: tuple[str, ...], problem_type: ProblemType) -> bool:
    """Return whether each label of `samples` matches one of a model's `classes`, of the type `problem_type`."""
    return None not in _match_classes(samples, classes, problem_type).values()


def find_model_finding(samples: Samples, findings: tuple[str, ...]) -> str | None:
    """Return the one of a model's `findings` that the classes of `samples` name, or None.

    Classes that name no disease, such as "negative" and "positive", belong to the first finding.
    """
    matches = [name for name in findings if has_model_classes(samples, get_finding_classes(name), ProblemType.BINARY)]
    positive = samples.classes[-1]
    named = [name for name in matches if match_class(positive, (name,), ProblemType.MULTICLASS)]
    return next(iter(named + matches), None)


def check_same_classes(samples: Samples, classes: tuple[str, ...], problem_type: ProblemType) -> None:
    """Require the classes of `samples` to be the model's `classes`, since recalibration keeps the model's outputs."""
    if max(len(classes), len(samples.classes)) == 2:
        map_to_model_classes(samples, classes, problem_type)
    elif tuple(match_class(label, classes, problem_type) for label in samples.classes) != classes:
        raise PneumoError(
            f"the init model has the classes {format_list(classes)}, but the data has {format_list(samples.classes)}: "
            "rename them with data.labels.OLD=NEW, or fine-tune, with trainer.max_epochs above 0"
        )


def _match_classes(samples: Samples, classes: tuple[str, ...], problem_type: ProblemType) -> dict[str, str | None]:
    """Map each class of the data to the model's class, or to None."""
    is_positive_set = any(source.config.positive for source in samples.sources)
    if problem_type.has_negative_class and is_positive_set:
        return {samples.classes[0]: classes[0], samples.classes[1]: get_positive_name(classes)}
    return {label: match_class(label, classes, problem_type) for label in samples.classes}


def _make_mismatch_error(
    samples: Samples, matches: dict[str, str | None], classes: tuple[str, ...], problem_type: ProblemType
) -> PneumoError:
    suggestions = {
        label: suggest_class(label, classes, problem_type) for label, name in matches.items() if name is None
    }
    if problem_type is samples.problem_type is ProblemType.BINARY:
        # Excluding one of two classes would not fix the mismatch.
        suggestions = {label: classes[samples.classes.index(label)] for label in suggestions}

    problem = f"the data's classes ({format_list(samples.classes)}) are not the model's ({format_list(classes)})"
    raw_labels = pd.concat([source.listing.table.raw_label for source in samples.sources], ignore_index=True)
    return LabelError(problem, suggestions).map_to_raw_labels(samples.table.label, raw_labels[samples.table.index])
