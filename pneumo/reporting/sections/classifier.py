"""The sections of a classifier's report."""

from collections.abc import Iterator

from pneumo.evaluation.run_predictions import ClassifierPredictions, RunInfo
from pneumo.evaluation.schema import ClassificationMetrics, PointMetrics, RunMetrics
from pneumo.reporting.classification_plots import (
    plot_calibration,
    plot_confusion_matrix,
    plot_decision_curve,
    plot_precision_recall,
    plot_roc,
    select_curves,
)
from pneumo.reporting.formats import (
    format_count_and_fraction,
    format_estimate,
    format_metric,
    format_signed_estimate,
    get_title,
)
from pneumo.reporting.page import Gallery, Section
from pneumo.reporting.sections.evaluated_sets import (
    EvaluatedSet,
    get_metric_title,
    has_several_diseases,
    list_internal_populations,
)
from pneumo.reporting.sections.examples import iter_example_sections, make_abstention_section
from pneumo.reporting.sections.groups import (
    make_class_section,
    make_finding_section,
    make_reader_section,
    make_site_section,
    make_subgroup_section,
    make_view_section,
)
from pneumo.reporting.tables import Table
from pneumo.transforms.perturbations import PERTURBATIONS

DEFINITIONS = {
    "accuracy": "Fraction of the predictions that are correct",
    "sensitivity": "Fraction of the positives that are detected",
    "specificity": "Fraction of the negatives that are predicted negative",
    "precision": "Precision: fraction of the positive predictions that are correct",
    "npv": "Fraction of the negative predictions that are correct",
    "positive_likelihood_ratio": "Factor by which a positive prediction multiplies the odds of disease",
    "negative_likelihood_ratio": "Factor by which a negative prediction multiplies them",
    "f1": "Harmonic mean of sensitivity and PPV",
    "auroc": "Probability that a positive image outscores a negative one; 0.5 is guessing",
    "pooled_auroc": "The same across sites, which rewards identifying the site",
    "auprc": "Area under the precision-recall curve; guessing gets the prevalence",
    "brier": "Mean squared error of the probabilities",
    "calibration_error": "Mean difference between predicted probability and observed frequency",
    "calibration_slope": "Ideally 1. Below 1, the probabilities are too extreme; above 1, too moderate",
    "calibration_intercept": "Ideally 0. Below 0, the probabilities are too high; above 0, too low",
}
INTERVALS_NOTE = "In parentheses are 95% CIs, which allow for several images of one patient."
THRESHOLD_GOALS = {
    "sensitivity": "a sensitivity of {target} overall, and in each {stratum} that has enough positive patients",
    "f1": "the highest F1",
    "youden": "the highest Youden index (sensitivity + specificity − 1)",
}


def iter_classifier_sections(
    sets: list[EvaluatedSet], metrics: RunMetrics[ClassificationMetrics], predictions: ClassifierPredictions
) -> Iterator[Section]:
    final, info = sets[-1], predictions.info
    whole = sets[0] if info.is_external else final  # the final split, with any abstentions
    if any(view.n < final.metrics.n for view in final.metrics.views.values()):
        yield make_view_section(sets)
    yield _make_results_section(sets, info)
    if any(each.metrics.findings for each in sets):
        yield make_finding_section(sets, predictions.findings, _describe_finding_thresholds(info))
    if info.is_external and whole.metrics.unfamiliar:
        yield make_abstention_section(predictions)
    if metrics.before is not None and metrics.difference is not None:
        yield _make_init_model_section(metrics.before, metrics.difference, final)
    if final.predictions.is_thresholded:
        yield _make_plots_section(sets)
    if metrics.folds:
        yield _make_folds_section(metrics.folds)
    if final.metrics.sites:
        yield make_site_section(sets)
    if final.metrics.by_class is not None:
        yield make_class_section(final, final.metrics.by_class)
    if final.metrics.subgroups or final.metrics.giveaways:
        yield make_subgroup_section(final)
    if final.metrics.readers:
        yield make_reader_section(final)
    if final.metrics.operating_points:
        yield _make_operating_points_section(sets)
    if whole.metrics.checks:
        yield _make_robustness_section(sets, whole)
    if whole.metrics.lungs or whole.metrics.boxes:
        yield _make_localization_section(whole)
    yield from iter_example_sections(predictions, whole.population)


def _describe_threshold_goal(rule: str, target_sensitivity: float | None, info: RunInfo) -> str:
    stratum = "site and view" if info.balances_views else "site"
    return THRESHOLD_GOALS[rule].format(target=format_metric("fraction", target_sensitivity), stratum=stratum)


def _describe_finding_thresholds(info: RunInfo) -> str:
    """Return a sentence on how `finding_threshold` chose the thresholds, or "" if it chose none."""
    if info.config is None or not isinstance(rule := info.config.finding_threshold, str):
        return ""
    goal = _describe_threshold_goal(rule, info.config.target_sensitivity, info)
    return f" The thresholds of the other findings were chosen on validation for {goal}."


def _get_label_names(final: EvaluatedSet) -> list[str]:
    classes = final.predictions.classes
    return [classes[0], f"Not {classes[0]}"] if has_several_diseases(final.predictions) else list(classes)


def _make_results_section(sets: list[EvaluatedSet], info: RunInfo) -> Section:
    final, table = sets[-1], _make_results_table(sets, info)
    if not final.predictions.is_thresholded:
        return Section("Results", f"F1 and AUROC are macro averages, one class versus rest. {INTERVALS_NOTE}", [table])

    note = f"{' or '.join(_get_label_names(final))}, at {final.decision_rule}"
    note += "." if _has_common_threshold(sets) else " on test, and else at each fold's own."
    if info.threshold_rule and not info.is_external:
        goal = _describe_threshold_goal(info.threshold_rule, info.target_sensitivity, info)
        note += f" It was chosen on validation for {goal}."
    if info.prevalence is None:
        note += " The probabilities are the model's own outputs, without calibration."
    else:
        note += f" The probabilities are calibrated for a prevalence of {format_metric('fraction', info.prevalence)}."
    return Section("Results", f"{note} {INTERVALS_NOTE}", [table])


def _make_results_table(sets: list[EvaluatedSet], info: RunInfo) -> Table:
    predictions, internal = sets[-1].predictions, list_internal_populations(info)
    keys = [key for key in DEFINITIONS if any(each.metrics.has(key) for each in sets)]
    rows = []
    for key in keys:
        cells = [format_estimate(key, each.metrics.get_estimate(key)) for each in sets]
        cells += [format_metric(key, each.get_defined_values().get(key)) for each in internal.values()]
        rows.append([get_metric_title(key, predictions), *cells])
    header = ["", *(each.population for each in sets), *internal]
    if not predictions.is_thresholded:
        return Table(header, rows)

    hints, blanks = [DEFINITIONS[key] for key in keys], ["–"] * len(internal)
    prevalences = [format_count_and_fraction(each.metrics.positives, each.metrics.n) for each in sets]
    rows.append(["Positive images (prevalence)", *prevalences, *blanks])
    hints.append("PPV, NPV and AUPRC hold at this prevalence")
    if has_several_diseases(predictions):
        hints[keys.index("accuracy")] = "Counts a prediction of the wrong disease as correct"
        if by_class := [each.metrics.by_class for each in sets if each.metrics.by_class is not None]:
            cells = [format_estimate("accuracy", metrics.accuracy) for metrics in by_class]
            rows.insert(0, [f"Accuracy, all {len(predictions.classes)} classes", *cells, *blanks])
            hints.insert(0, DEFINITIONS["accuracy"])
    return Table(header, rows, hints=hints)


def _make_plots_section(sets: list[EvaluatedSet]) -> Section:
    final, labels, figures = sets[-1], _get_label_names(sets[-1]), []
    if curves := select_curves({each.title: each.predictions for each in sets}):
        figures = [plot_roc("roc", "ROC curve.", curves), plot_precision_recall(curves)]
        figures.append(plot_calibration("reliability", curves))
    if curve := final.metrics.decision_curve:
        caption = "Decision curve. The model is useful where it lies above both gray lines."
        figures.append(
            plot_decision_curve(final.title, caption, curve["thresholds"], curve["model"], curve["treat_all"])
        )
    for each in sets:
        name, caption = f"confusion_{each.name}", f"Confusion matrix. {each.population}."
        title = f"{each.title}, {each.decision_rule}"
        figures.append(plot_confusion_matrix(name, each.metrics.confusion, labels, each.title, caption, title))
    return Section("Curves and confusion matrices", "", [Gallery(figures, 3)])


def _make_folds_section(folds: list[PointMetrics]) -> Section:
    keys = [key for key in ("auroc", "accuracy", "sensitivity", "specificity") if folds[0].has(key)]
    rows = []
    for fold, metrics in enumerate(folds):
        cells = [format_metric(key, metrics.get_value(key)) for key in keys]
        rows.append([str(fold), metrics.n, *cells, format_metric("probability", metrics.threshold)])
    note = (
        "Each out-of-fold image was scored by its fold's model, which was neither trained nor tuned on that patient. "
        "Report the pooled metrics above: the folds differ mostly by chance, and their spread is not a confidence "
        f"interval. A test set, and any new image, is scored by the ensemble of all {len(folds)} models."
    )
    table = Table(["Fold", "Images", *map(get_title, keys), "Threshold"], rows)
    return Section(f"{len(folds)}-fold cross-validation", note, [table], file_name="folds")


def _make_init_model_section(
    before: ClassificationMetrics, difference: ClassificationMetrics, final: EvaluatedSet
) -> Section:
    rows = []
    for key in filter(before.has, DEFINITIONS):
        cells = [format_estimate(key, metrics.get_estimate(key)) for metrics in (before, final.metrics)]
        change = format_signed_estimate(key, difference.get_estimate(key))
        rows.append([get_metric_title(key, final.predictions), *cells, change])
    note = f"{final.population}; each model at its own threshold. The difference is paired by image, with its 95% CI."
    return Section("Before and after", note, [Table(["", "Init model", "This run", "Paired difference"], rows)])


def _has_common_threshold(sets: list[EvaluatedSet]) -> bool:
    """Return False for a cross-validation with a test set, which is scored at the threshold of the ensemble."""
    return len({each.predictions.threshold for each in sets}) == 1


def _make_operating_points_section(sets: list[EvaluatedSet]) -> Section:
    final, keys = sets[-1], ("sensitivity", "specificity", "accuracy")
    header = ["Threshold"]
    header += [f"{each.title}:\n{get_metric_title(key, final.predictions)}" for each in sets for key in keys]
    rows = []
    for threshold in [point.threshold for point in final.metrics.operating_points]:
        in_use = threshold == final.predictions.threshold
        row = ["Each fold's own" if threshold is None else format_metric("probability", threshold)]
        if in_use:
            row[0] += " (in use)" if _has_common_threshold(sets) else ", or each fold's own (in use)"
        for each in sets:
            points = {point.threshold: point for point in each.metrics.operating_points}
            point = points[each.predictions.threshold if in_use else threshold]
            row += [format_metric(key, point.get_value(key)) for key in keys]
        rows.append(row)

    predictive_values = [
        [format_metric("fraction", values[key]) for key in ("prevalence", "ppv", "npv")]
        for values in final.metrics.predictive_values
    ]
    note = (
        "A lower threshold misses fewer cases, and gives more false positives. To apply one, add --threshold 0.3, for "
        "example, to pneumo predict or pneumo evaluate. Its metrics are optimistic on the images by which you chose it."
        f" The second table gives PPV and NPV at other prevalences ({final.population}, {final.decision_rule})."
    )
    tables = [Table(header, rows), Table(["Prevalence", "PPV", "NPV"], predictive_values)]
    return Section("Operating points", note, tables)


def _make_robustness_section(sets: list[EvaluatedSet], whole: EvaluatedSet) -> Section:
    rows = []
    for name, check in whole.metrics.checks.items():
        label, changed = name, ""
        if perturbation := PERTURBATIONS.get(name):
            label = perturbation.title if perturbation.is_label_preserving else f"{perturbation.title} (should abstain)"
            changed = format_count_and_fraction(check.changed_calls, check.n)
        abstained = format_count_and_fraction(check.withheld, check.n)
        rows.append([label, check.n, changed, abstained, format_metric("auroc", check.auroc)])

    pooled = [
        f"{format_metric('auroc', each.metrics.hard_auroc)} on {each.title.lower()}"
        for each in sets
        if each.metrics.checks
    ]
    note = (
        f"{whole.population}. A perturbed image is processed like a new file. Perturbations of framing "
        "and intensity preserve the label, so the prediction should not change. An image that is flagged as out of "
        "distribution counts as abstained, not as changed. Each row has its own subsample, so AUROC also varies by "
        f"chance. Hard AUROC pools all label-preserving perturbations: it is {' and '.join(pooled)}."
    )
    table = Table(["Images that are", "Images", "Changed prediction", "Abstained", get_title("auroc")], rows)
    return Section("Robustness test", note, [table], file_name="changed_copies")


def _make_localization_section(whole: EvaluatedSet) -> Section:
    rows = []
    if lungs := whole.metrics.lungs:
        rows += [
            ["AUROC, unmasked", lungs.n, format_metric("auroc", lungs.auroc_unmasked)],
            ["AUROC of the same images, with the lungs masked", lungs.n, format_metric("auroc", lungs.auroc_hidden)],
            ["Heatmap inside the lungs", lungs.n, format_metric("fraction", lungs.heatmap_share)],
            ["Input area that is lung", lungs.n, format_metric("fraction", lungs.area_share)],
        ]
    if boxes := whole.metrics.boxes:
        rows += [
            ["Heatmap peak inside a box", boxes.n, format_estimate("fraction", boxes.peak_in_box)],
            ["The best constant coordinate inside a box", boxes.n, format_estimate("fraction", boxes.commonest_place)],
        ]
    note = (
        f"{whole.population}, or a subsample. If a model uses only the lungs, masking them lowers AUROC to about 0.5."
    )
    return Section("Localization", note, [Table(["", "Images", "Value"], rows)])
