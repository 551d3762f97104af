"""Each quantity's title and format, for HTML, tables and the terminal."""

import math
from dataclasses import astuple

from pneumo.metrics.estimates import Estimate

SPLIT_TITLES = {"train": "Training", "val": "Validation", "out_of_fold": "Out-of-fold", "test": "Test"}
# All images of `evaluate`, and those on which the model does not abstain.
EXTERNAL_TITLE, INTERNAL_TITLE, NOT_ABSTAINED_TITLE = "External validation", "Internal evaluation", "Not abstained"
CI_LABEL = "95% CI "
PERCENT, FRACTION, SMALL = ".1%", ".3f", ".5f"
QUANTITIES = {
    "accuracy": ("Accuracy", PERCENT),
    "balanced_accuracy": ("Balanced accuracy", PERCENT),
    "sensitivity": ("Sensitivity", PERCENT),
    "specificity": ("Specificity", PERCENT),
    "precision": ("PPV", PERCENT),
    "npv": ("NPV", PERCENT),
    "positive_likelihood_ratio": ("Positive likelihood ratio", ".2f"),
    "negative_likelihood_ratio": ("Negative likelihood ratio", ".2f"),
    "f1": ("F1", FRACTION),
    "macro_f1": ("Macro F1", FRACTION),
    "auroc": ("AUROC", FRACTION),
    "auprc": ("AUPRC", FRACTION),
    "pooled_auroc": ("Pooled AUROC", FRACTION),
    "hard_auroc": ("Hard AUROC", FRACTION),
    "brier": ("Brier score", FRACTION),
    "calibration_error": ("Calibration error", FRACTION),
    "calibration_slope": ("Calibration slope", ".2f"),
    "calibration_intercept": ("Calibration intercept", ".2f"),
    "probability": ("Probability", FRACTION),
    "fraction": ("Fraction", PERCENT),
    "loss": ("Loss", ".4f"),
    "dice": ("Dice", FRACTION),
    "iou": ("IoU", FRACTION),
    "error": ("Autoencoder's error", SMALL),
    "pca_error": ("PCA's error", SMALL),
    "mean_image_error": ("Mean image's error", SMALL),
    "explained": ("Gain over the mean image", PERCENT),
}


def get_title(key: str) -> str:
    """Return the title of the quantity `key`."""
    return QUANTITIES[key][0]


def get_inline_title(key: str) -> str:
    """Return the title of the quantity `key` for use inside a sentence."""
    name = get_title(key)
    return name if name.isupper() or key in ("dice", "iou", "brier") else name[0].lower() + name[1:]


def format_metric(key: str, value: float | None) -> str:
    """Format a `value` of the quantity `key`. An undefined value is a dash."""
    if value is None or math.isnan(value):
        return "–"
    # Two computations of a tie such as 7/16 may differ in their last bit, and must round alike.
    return format(round(value, 10), f"z{QUANTITIES[key][1]}").replace("-", "−")


def format_count_and_fraction(count: int, total: int) -> str:
    """Format `count` of `total` as "12 (25.0%)"."""
    return f"{count} ({format_metric('fraction', count / total)})"


def format_interval(key: str, estimate: Estimate) -> str:
    """Format the 95% CI of an `estimate` of the quantity `key` as "93.5–97.1", or return "" if it has none."""
    low, high = format_metric(key, estimate.low).rstrip("%"), format_metric(key, estimate.high).rstrip("%")
    if math.isnan(estimate.low):
        return ""
    if math.isnan(estimate.high):
        return f"at least {low}"
    return f"{low} to {high}" if estimate.low < 0 else f"{low}–{high}"  # a dash would read as a minus


def format_estimate(key: str, estimate: Estimate, interval_label: str = "") -> str:
    """Format an `estimate` of the quantity `key` as "95.5% (93.5–97.1)", with `interval_label` before the bounds."""
    value, interval = format_metric(key, estimate.value), format_interval(key, estimate)
    has_value = estimate.defined or math.isnan(estimate.high)  # a ratio with a zero denominator has a lower bound
    return f"{value} ({interval_label}{interval})" if interval and has_value else value


def format_threshold(threshold: float | None) -> str:
    """Name a `threshold` inside a sentence. It is None if each fold has its own."""
    return "each fold's threshold" if threshold is None else f"threshold {format_metric('probability', threshold)}"


def format_difference(difference: Estimate) -> str:
    """Format a `difference` of two fractions in percentage points, as "+2.5 (−1.0 to +6.1)"."""
    if not difference.defined:
        return "–"
    value, low, high = (f"{100 * bound:+z.1f}".replace("-", "−") for bound in astuple(difference))
    return f"{value} ({low} to {high})"


def format_signed_estimate(key: str, estimate: Estimate) -> str:
    """Format an `estimate` of a difference in `key` as "+0.048 (−0.071 to +0.167)"."""
    if not estimate.defined:
        return "–"
    value, low, high = (
        ("−" if bound < 0 else "+" if bound > 0 else "") + format_metric(key, abs(bound)) for bound in astuple(estimate)
    )
    return f"{value} ({low} to {high})"
