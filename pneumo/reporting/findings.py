"""The findings at the top of a classifier's report: a sentence for each notable result."""

import math
from collections import defaultdict
from collections.abc import Iterator
from heapq import nlargest
from itertools import permutations

from pneumo.data.sources.listing import format_count
from pneumo.data.sources.public_formats import NO_FINDING
from pneumo.data.sources.selection import OTHER
from pneumo.evaluation.folds import select_suspect_labels
from pneumo.evaluation.predictions import Predictions
from pneumo.evaluation.run_predictions import ClassifierPredictions, RunInfo
from pneumo.evaluation.schema import ClassificationMetrics, RunMetrics, SplitMetrics
from pneumo.evaluation.subgroups import FINDING
from pneumo.metrics.classification import compute_null_auroc_error
from pneumo.metrics.estimates import Estimate
from pneumo.metrics.shortcuts import SHORTCUT_AUROC
from pneumo.metrics.thresholds import compute_target_cutoff
from pneumo.reporting.formats import (
    format_difference,
    format_estimate,
    format_metric,
    format_signed_estimate,
    get_inline_title,
)
from pneumo.reporting.sections.evaluated_sets import EvaluatedSet, list_internal_populations
from pneumo.transforms.perturbations import BORDER_ONLY, PERTURBATIONS
from pneumo.utils.errors import format_list

# No finding is reported for a difference of at most this many images.
NEGLIGIBLE_COUNT = 2
MIN_THRESHOLD_POSITIVES = 30
GOOD_AUROC = 0.8
MAX_SUBGROUP_FINDINGS = 2  # attributes are often correlated
NOTABLE_GAP, NOTABLE_FRACTION, NOTABLE_SUBGROUP_GAP = 0.02, 0.05, 0.1
NOTABLE_CALIBRATION_ERROR, NOTABLE_PREVALENCE_GAP = 0.05, 0.1
COMPARED_KEYS = ("auroc", "sensitivity", "specificity")


def list_report_findings(
    sets: list[EvaluatedSet], run: RunMetrics[ClassificationMetrics], predictions: ClassifierPredictions
) -> list[str]:
    """Return the findings that apply, by decreasing importance."""
    final, info = sets[-1].metrics, predictions.info
    return [
        *describe_weak_subgroups(final),
        *_describe_paired_difference(run, info),
        *_describe_internal_metrics(info),
        *_describe_validation_gap(run),
        *_describe_cross_validation(run),
        *_describe_suspect_labels(predictions),
        *_describe_classes(final, run.classes),
        *_describe_weak_findings(run.final),
        *_describe_missed_target(sets[-1], info),
        *_describe_readers(final),
        *_describe_other_findings(final),
        *_describe_shortcuts(final),
        *_describe_threshold(sets[0], info),
        *_describe_calibration(final, info),
        *_describe_masking(run.final),
        *_describe_robustness(run.final),
        *describe_ood_rate(run.final),
        *_describe_errors(final, run.classes),
    ]


def describe_ood_rate(metrics: SplitMetrics) -> Iterator[str]:
    """Yield a finding if notably many images of `metrics` are out of distribution."""
    if metrics.unfamiliar > NOTABLE_FRACTION * metrics.n + NEGLIGIBLE_COUNT:
        reasons = format_list(f"{reason} ({count})" for reason, count in metrics.abstentions.items())
        yield f"{metrics.unfamiliar} of all {metrics.n} images are out of distribution{reasons and ': '}{reasons}."


def describe_weak_subgroups(metrics: ClassificationMetrics) -> Iterator[str]:
    """Yield the attributes' largest gaps in sensitivity whose 95% CI (by MOVER) excludes 0, the view's first."""
    attributes: dict[str, dict[str, Estimate]] = defaultdict(dict)
    attributes["site"] = {name: site.sensitivity for name, site in metrics.sites.items()}
    for subgroup in metrics.subgroups:
        if subgroup.value != "unknown":
            attributes[subgroup.by][subgroup.value] = subgroup.sensitivity
    gaps = []
    for attribute, groups in attributes.items():
        candidates = [
            (attribute == "view", gap, attribute, low_name, high_name)
            for (low_name, low), (high_name, high) in permutations(groups.items(), 2)
            if (gap := high.value - low.value) >= NOTABLE_SUBGROUP_GAP
            and gap > math.hypot(high.value - high.low, low.high - low.value)
        ]
        gaps += nlargest(1, candidates)
    for _, _, attribute, *names in nlargest(MAX_SUBGROUP_FINDINGS, gaps):
        low_text, high_text = (format_metric("sensitivity", attributes[attribute][name].value) for name in names)
        yield f"Sensitivity is only {low_text} for {attribute} {names[0]}, against {high_text} for {names[1]}."


def _describe_paired_difference(run: RunMetrics[ClassificationMetrics], info: RunInfo) -> Iterator[str]:
    if (difference := run.difference) is not None and difference.auroc.defined:
        direction = "higher" if difference.auroc.value > 0 else "lower"
        result = "not shown to differ from" if difference.auroc.includes_zero else f"{direction} than"
        sentence = f"AUROC is {result} the init model's: {format_signed_estimate('auroc', difference.auroc)}, paired"
        if info.recalibrates and difference.auroc.value == 0:
            sentence = "Recalibration leaves AUROC unchanged"
        if difference.has("sensitivity"):
            sentence += f"; sensitivity changes by {format_difference(difference.sensitivity)} points"
            sentence += f", and specificity by {format_difference(difference.specificity)}"
        yield f"{sentence}." + (
            " That is on validation, which selected this model." if run.final_split == "val" else ""
        )


def _describe_internal_metrics(info: RunInfo) -> Iterator[str]:
    parts = []
    for population, internal in list_internal_populations(info).items():
        values = internal.get_defined_values()
        texts = [f"{get_inline_title(key)} {format_metric(key, values[key])}" for key in COMPARED_KEYS if key in values]
        parts.append(f"{population[0].lower()}{population[1:]}: {', '.join(texts)}")
    if parts:
        yield f"For comparison, the model's {'; '.join(parts)}."


def _describe_validation_gap(run: RunMetrics[ClassificationMetrics]) -> Iterator[str]:
    if run.val is None or run.test is None or not run.test.has("sensitivity"):
        return
    positives, negatives = run.test.positives, run.test.n - run.test.positives
    image_counts = {"auroc": min(positives, negatives), "specificity": negatives, "sensitivity": positives}
    drops = []
    for key, image_count in image_counts.items():
        val, test = run.val.get_estimate(key), run.test.get_estimate(key)
        gap = val.value - test.value
        is_outside_intervals = val.low > test.value and val.value > test.high
        if gap > NOTABLE_GAP and gap * image_count > NEGLIGIBLE_COUNT and is_outside_intervals:
            values = f"{format_metric(key, val.value)} to {format_metric(key, test.value)}"
            drops.append(f"{get_inline_title(key)} falls from {values}")
    if drops:
        yield f"Validation is optimistic: on the test set, {' and '.join(drops)}."


def _describe_cross_validation(run: RunMetrics[ClassificationMetrics]) -> Iterator[str]:
    if run.out_of_fold is not None and run.test is not None:
        yield (
            f"Cross-validation gives AUROC {format_estimate('auroc', run.out_of_fold.auroc)} on {run.out_of_fold.n} "
            f"out-of-fold images. The test set is scored by the ensemble of the {len(run.folds)} folds."
        )


def _describe_suspect_labels(predictions: ClassifierPredictions) -> Iterator[str]:
    ranked = predictions.suspects
    if ranked is not None and (count := len(select_suspect_labels(ranked, len(predictions.final.classes)))):
        yield f"{count} of {len(ranked)} labels are suspect: the out-of-fold score contradicts them (suspects.csv)."


def _describe_classes(metrics: ClassificationMetrics, classes: list[str]) -> Iterator[str]:
    if metrics.by_class is None:
        return
    yield (
        f"Among all {len(classes)} classes, accuracy is {format_estimate('accuracy', metrics.by_class.accuracy)} and "
        f"macro F1 {format_metric('macro_f1', metrics.by_class.macro_f1)}."
    )
    if between := metrics.by_class.between_diseases:
        yield (
            f"It separates {classes[1]} from {classes[2]} with accuracy {format_estimate('accuracy', between.accuracy)}"
            f" and AUROC {format_estimate('auroc', between.auroc)}."
        )


def _describe_weak_findings(metrics: ClassificationMetrics) -> Iterator[str]:
    aurocs = sorted((each.auroc.value, name) for name, each in metrics.findings.items() if each.auroc.defined)
    weak = [f"{name} ({format_metric('auroc', value)})" for value, name in aurocs if value < GOOD_AUROC]
    if weak and len(aurocs) > 1:
        yield f"AUROC is below {GOOD_AUROC} for {len(weak)} of {len(aurocs)} findings: {format_list(weak)}."


def _describe_missed_target(final: EvaluatedSet, info: RunInfo) -> Iterator[str]:
    target, missed = info.target_sensitivity, []
    if target is None or info.is_external:
        return
    for name, group in [*final.metrics.views.items(), *final.metrics.sites.items()]:
        shortfall = target - group.sensitivity.value
        if shortfall > NOTABLE_GAP and shortfall * group.positives > NEGLIGIBLE_COUNT:
            missed.append(f"{name} ({format_metric('sensitivity', group.sensitivity.value)})")
    if missed:
        yield f"Sensitivity is below the target of {format_metric('sensitivity', target)} for {format_list(missed)}."


def _describe_readers(metrics: ClassificationMetrics) -> Iterator[str]:
    for name, reader in metrics.readers.items():
        if not reader.n:
            yield f"Reader {name} read none of these {metrics.n} images."
            continue
        keys = ("sensitivity", "specificity") if reader.difference.has("sensitivity") else ("accuracy",)
        differences = {key: reader.difference.get_estimate(key) for key in keys}
        parts = [f"{format_difference(value)} points of {key}" for key, value in differences.items() if value.defined]
        yield f"Against reader {name}, on {reader.n} images, the model has {' and '.join(parts)}."


def _describe_other_findings(metrics: ClassificationMetrics) -> Iterator[str]:
    by_finding = {subgroup.value: subgroup for subgroup in metrics.subgroups if subgroup.by == FINDING}
    other, normal = by_finding.get(OTHER), by_finding.get(NO_FINDING)
    if other is None or other.positives:
        return
    sentence = f"It gives a false positive on {other.confusion[0][1]} of the {other.n} images with another finding"
    if normal is not None:
        sentence += f", and on {normal.confusion[0][1]} of the {normal.n} with none"
    yield f"{sentence}."


def _describe_shortcuts(metrics: ClassificationMetrics) -> Iterator[str]:
    for name, probe in metrics.giveaways.items():
        if probe.shortcut:
            auroc = format_metric("auroc", probe.auroc)
            yield f"The {name} alone predicts the label with AUROC {auroc}, so read the metrics within each {name}."


def _describe_threshold(validation: EvaluatedSet, info: RunInfo) -> Iterator[str]:
    predictions = validation.predictions
    if validation.name != "val" or info.threshold_rule is None or not predictions.is_thresholded:
        return
    count = info.min_fold_positives or predictions.rows.group[predictions.labels == 1].nunique()
    if count < MIN_THRESHOLD_POSITIVES:
        patients = format_count(count, "positive patient")
        if info.min_fold_positives:
            sentence = f"Each fold's threshold is imprecise: it rests on as few as {patients} in validation."
        else:
            sentence = f"The threshold is imprecise: it rests on only {patients} in validation."
            if (
                count
                and info.target_sensitivity
                and _has_margin(predictions, info.target_sensitivity, info.balances_views)
            ):
                sentence += " Its safety margin costs false positives."
        yield sentence


def _has_margin(validation: Predictions, target_sensitivity: float, balances_views: bool) -> bool:
    """Return whether the threshold causes false positives that reaching `target_sensitivity` does not require."""
    labels, probabilities = validation.labels, validation.probabilities
    sites, views = validation.sites, validation.rows.view.to_numpy(str) if balances_views else None
    cutoff = compute_target_cutoff(labels, probabilities, target_sensitivity, validation.groups, sites, views)
    return bool(((labels == 0) & (validation.predicted_labels == 1) & (probabilities < cutoff)).any())


def _describe_calibration(metrics: ClassificationMetrics, info: RunInfo) -> Iterator[str]:
    error = metrics.calibration_error
    limit = max(NOTABLE_CALIBRATION_ERROR, metrics.chance_calibration_error)
    if not (metrics.has("mean_probability") and error > limit and error * metrics.n > NEGLIGIBLE_COUNT):
        return
    mean, prevalence = metrics.mean_probability, metrics.positives / metrics.n
    if abs(mean - prevalence) < error / 2:
        yield f"The probabilities differ from the observed frequencies by {100 * error:.1f} points on average."
        return
    sentence = (
        f"The probabilities are too {'high' if mean > prevalence else 'low'}: they average "
        f"{format_metric('fraction', mean)}, but {format_metric('fraction', prevalence)} of the images are positive."
    )
    if info.prevalence is not None:
        # The assumed prevalence is the cause only if it deviates in the same direction, and far enough.
        excess = info.prevalence - prevalence
        if (excess > 0) == (mean > prevalence) and abs(excess) > max(NOTABLE_PREVALENCE_GAP, error / 2):
            assumed = format_metric("fraction", info.prevalence)
            sentence += f" They assume {assumed}: pneumo predict --prevalence sets another prevalence."
    yield sentence


def _describe_masking(metrics: ClassificationMetrics) -> Iterator[str]:
    def is_above_chance(auroc: float, image_count: int) -> bool:
        class_size = max(min(image_count // 2, metrics.positives, metrics.n - metrics.positives), 1)
        threshold = max(SHORTCUT_AUROC, 0.5 + 2 * compute_null_auroc_error(class_size, class_size))
        return metrics.has("sensitivity") and auroc >= threshold

    if (lungs := metrics.lungs) and is_above_chance(lungs.auroc_hidden, lungs.n):
        yield (
            f"With the lungs masked, AUROC is still {format_metric('auroc', lungs.auroc_hidden)}, against "
            f"{format_metric('auroc', lungs.auroc_unmasked)} on the same {lungs.n} images unmasked."
        )
    if (border := metrics.checks.get(BORDER_ONLY)) and is_above_chance(border.auroc, border.n):
        auroc = format_metric("auroc", border.auroc)
        yield f"With all but the border masked, AUROC is still {auroc}, so the border is a shortcut feature."


def _describe_robustness(metrics: ClassificationMetrics) -> Iterator[str]:
    names = [name for name, value in PERTURBATIONS.items() if value.is_label_preserving and name in metrics.checks]
    if names:
        name = max(names, key=lambda name: metrics.checks[name].changed_calls / metrics.checks[name].n)
        worst = metrics.checks[name]
        if worst.changed_calls > max(NEGLIGIBLE_COUNT, NOTABLE_FRACTION * worst.n):
            title = PERTURBATIONS[name].title
            yield f"The prediction changes for {worst.changed_calls} of {worst.n} images that are {title}."


def _describe_errors(metrics: ClassificationMetrics, classes: list[str]) -> Iterator[str]:
    if metrics.has("sensitivity"):
        negatives, positives = metrics.confusion
        positive_images = f"{classes[1]} images" if len(classes) == 2 else f"images that are not {classes[0]}"
        yield (
            f"It misses {positives[0]} of {sum(positives)} {positive_images}, and gives a false positive on "
            f"{negatives[1]} of {sum(negatives)} {classes[0]} images."
        )
