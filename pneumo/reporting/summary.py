"""The summary at the top of the report of a run or an audit: its rules, and a classifier's conditions for them.

A classifier's summary rests on balanced accuracy and AUROC, which do not depend on the prevalence.
"""

from collections.abc import Mapping
from typing import NamedTuple

from pneumo.evaluation.run_predictions import RunInfo
from pneumo.evaluation.schema import ClassificationMetrics, RunMetrics
from pneumo.metrics.classification import MIN_CLASS_SIZE
from pneumo.reporting.findings import COMPARED_KEYS, GOOD_AUROC, NOTABLE_GAP, describe_weak_subgroups
from pneumo.reporting.formats import CI_LABEL, format_estimate, format_metric
from pneumo.reporting.page import Level, Summary
from pneumo.reporting.sections.evaluated_sets import (
    NOT_ABSTAINED,
    EvaluatedSet,
    get_evaluation_title,
    has_several_diseases,
    list_internal_populations,
)

MIN_CONCLUSIVE_SIZE, MIN_SET_SIZE = 30, 100
MAX_ABSTAINED_FRACTION = 0.2
REVIEW_ISSUES = "Review findings.csv before you train."
VALIDATE_EXTERNALLY = "A model can score well here without detecting disease: test it on other data too."


class Rule(NamedTuple):
    level: Level
    recommendation: str


SYNTHETIC_RULE = Rule("mixed", "This only shows that the pipeline works. Set data.root to train on radiographs.")

# Per kind of report: condition → rule. The first condition that holds applies.
RULES: dict[str, dict[str, Rule]] = {
    "classifier": {
        "inconclusive": Rule(
            "mixed",
            "{image_count} images settle nothing: "
            f"a result needs at least {MIN_SET_SIZE}, with {MIN_CLASS_SIZE} patients of each class.",
        ),
        "too_few_predictions": Rule("bad", "Do not use it here. {retrain}"),
        "single_class_sites": Rule("mixed", "Evaluate it at a site that has both classes before you rely on it."),
        "chance_level_external": Rule("bad", "Do not use it here. {retrain}"),
        "chance_level": Rule("bad", "Check the labels with pneumo audit, add images, or try experiment=quick."),
        "synthetic": SYNTHETIC_RULE,
        "seen_images": Rule("mixed", "The model has seen some of these images or patients: remove --include-seen."),
        "leakage": Rule("mixed", "Patients leak into validation: data.split=patients gives an unbiased test set."),
        "many_abstentions": Rule("mixed", "The model abstains on many of these images. {retrain}"),
        "few_images": Rule("mixed", "{image_count} images settle little: evaluate more before you rely on it."),
        "few_patients": Rule(
            "mixed", "With only {min_class_size} patients in one class, this settles little: evaluate more of them."
        ),
        "poor_threshold_external": Rule(
            "mixed", "It ranks the images well, but its threshold does not suit them. {recalibrate}"
        ),
        "poor_threshold": Rule(
            "mixed", "It ranks the images well, but its threshold does not suit them. See the operating points below."
        ),
        "worse_than_internal": Rule("mixed", "Its AUROC is clearly lower here. {retrain}"),
        "shifted_threshold": Rule(
            "mixed", "Its sensitivity or specificity is clearly lower here, but not its AUROC. {recalibrate}"
        ),
        "fails_one_class": Rule("mixed", "It is wrong on most images of one class. See the operating points below."),
        "weak_subgroup": Rule("mixed", "Its sensitivity is clearly lower in one subgroup: do not rely on it there."),
        "external": Rule("good", "Read the subgroups and the robustness test below before you rely on it."),
        "validation_only": Rule(
            "mixed",
            "Validation also selected the model, so it is optimistic: resume=RUN test=true evaluates the test set.",
        ),
        "default": Rule("good", "Expect worse at another hospital: pneumo evaluate runs an external validation."),
    },
    "segmenter": {
        "baseline_level": Rule("bad", "Do not use its masks. Check the targets, add images, or train for longer."),
        "synthetic": SYNTHETIC_RULE,
        "low_dice": Rule("mixed", "Read its masks as a rough region at best."),
        "default": Rule("good", "Look at the worst cases below, and at masks from any other hospital."),
    },
    "autoencoder": {
        "baseline_level": Rule("bad", "Train it for longer, or on more images."),
        "default": Rule("good", "Classify on its features with model=svm features=autoencoder features.run=RUN."),
    },
    "audit": {
        "serious_issues_and_shortcuts": Rule("bad", f"{REVIEW_ISSUES} {VALIDATE_EXTERNALLY}"),
        "serious_issues": Rule("bad", REVIEW_ISSUES),
        "shortcuts": Rule("mixed", VALIDATE_EXTERNALLY),
        "minor_issues": Rule("mixed", "See findings.csv. Training keeps duplicates in one split."),
        "skipped_checks": Rule("mixed", "Some checks were not possible: see below before you rely on it."),
        "default": Rule("good", "They cannot verify that the labels are correct. Go on to train."),
    },
}


def summarize(kind: str, headline: str, conditions: Mapping[str, object], **values: object) -> Summary:
    """Apply the first rule whose condition holds.

    Args:
        kind: A key of RULES.
        headline: The main result, in one or two sentences.
        conditions: The truth value of each condition of that kind, except "default".
        **values: For the placeholders in the rule. A command follows a newline, at the end of the recommendation.
    """
    rule = next(rule for name, rule in RULES[kind].items() if name == "default" or conditions[name])
    recommendation, _, command = rule.recommendation.format(**values).partition("\n")
    return Summary(rule.level, headline, recommendation, command)


def summarize_classifier(final: EvaluatedSet, run: RunMetrics[ClassificationMetrics], info: RunInfo) -> Summary:
    """Summarize `final`, which in an external validation is the final split of `run` without the abstentions."""
    metrics, all_images = final.metrics, run.final
    sentences = [_describe_performance(final)]
    if info.is_external:
        sentences.insert(0, _describe_abstentions(all_images, info))

    beats_chance = metrics.balanced_accuracy.low > metrics.balanced_baseline
    ranks_well = metrics.auroc.value >= GOOD_AUROC and metrics.auroc.low > 0.5
    fails_one_class = metrics.sensitivity.value < 0.5 or metrics.specificity.value < 0.5
    chance_level = not beats_chance and not ranks_well
    poor_threshold = ranks_well and (fails_one_class or not beats_chance)
    min_class_size = final.predictions.rows.group.groupby(final.predictions.labels).nunique().min()
    internal = [each.get_defined_values() for each in list_internal_populations(info).values()]
    worse_keys = [
        [key for key in COMPARED_KEYS if metrics.get_estimate(key).high < values.get(key, 0) - NOTABLE_GAP]
        for values in internal
    ]
    is_worse = bool(worse_keys) and all(worse_keys)
    conditions = {
        "inconclusive": all_images.n < MIN_CONCLUSIVE_SIZE,
        "too_few_predictions": info.is_external and all_images.called is None,
        "single_class_sites": not metrics.balanced_accuracy.defined,
        "chance_level_external": chance_level and info.is_external,
        "chance_level": chance_level,
        "synthetic": info.synthetic,
        "seen_images": info.includes_seen,
        "leakage": info.config is not None and info.config.data.split == "random_images",
        "many_abstentions": info.is_external and all_images.unfamiliar > MAX_ABSTAINED_FRACTION * all_images.n,
        "few_images": metrics.n < MIN_SET_SIZE,
        "few_patients": min_class_size < MIN_CLASS_SIZE,
        "poor_threshold_external": poor_threshold and info.is_external,
        "poor_threshold": poor_threshold,
        "worse_than_internal": is_worse and any("auroc" in keys for keys in worse_keys),
        "shifted_threshold": is_worse,
        "fails_one_class": fails_one_class,
        "weak_subgroup": any(describe_weak_subgroups(metrics)),
        "external": info.is_external and not info.has_training_source,
        "validation_only": final.name == "val",
    }
    values = {"image_count": metrics.n, "min_class_size": min_class_size}
    return summarize("classifier", " ".join(sentences), conditions, **values, **_suggest_commands(info))


def _suggest_commands(info: RunInfo) -> dict[str, str]:
    """Return the values of the placeholders `retrain` and `recalibrate` of the summary rules."""
    if not info.data_arguments:
        return dict.fromkeys(("retrain", "recalibrate"), "Adapting it needs more labeled images of each class.")
    fine_tune = f"pneumo train {info.init_argument} {info.data_arguments}"
    folds = " folds=5" if info.needs_folds else ""
    retrain = f"Fine-tune it on this data:\n{fine_tune}{folds}"
    if info.synthetic or not info.can_fine_tune:
        retrain = f"Train a model on this data:\npneumo train experiment=quick {info.data_arguments}{folds}"
    return {"retrain": retrain, "recalibrate": f"Recalibrate it on this data:\n{fine_tune} trainer.max_epochs=0"}


def _describe_abstentions(metrics: ClassificationMetrics, info: RunInfo) -> str:
    count = f"{metrics.unfamiliar or 'none'} of {metrics.n} images"
    sentence = f"In {get_evaluation_title(info).lower()}, the model abstains on {count}."
    if metrics.unfamiliar and metrics.called is None:
        sentence += " That leaves too few to evaluate, so the metrics include the abstentions."
    return sentence


def _describe_performance(final: EvaluatedSet) -> str:
    metrics = final.metrics
    balanced, chance = metrics.balanced_accuracy, metrics.balanced_baseline
    if not balanced.defined:
        return "No site has two classes, so the site alone would predict the label."
    if balanced.low > chance:
        text = "Better than guessing"
    elif balanced.high < chance:
        text = "Worse than guessing"
    elif metrics.auroc.low > 0.5:
        text = "It ranks the images better than guessing, but its predictions are not clearly better"
    else:
        text = "Not shown to be better than guessing"
    if has_several_diseases(final.predictions):
        text += f" about “{final.predictions.classes[0]} or not”"
    subject = "the mean of sensitivity and specificity" if metrics.has("sensitivity") else "balanced accuracy"
    scope = " within sites" if final.predictions.rows.site.nunique() > 1 else ""
    images = f"the other {metrics.n}" if final.name == NOT_ABSTAINED else f"{metrics.n} {final.title.lower()} images"
    return (
        f"{text}: on {images}, {subject}{scope} is {format_estimate('balanced_accuracy', balanced, CI_LABEL)}, where "
        f"guessing gets {format_metric('fraction', chance)}."
    )
