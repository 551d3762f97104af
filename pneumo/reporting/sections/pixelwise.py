"""The summary, findings and sections of the models whose output is an image: the U-Net and the autoencoder."""

from pneumo.evaluation.reconstruction import ERROR_KEYS
from pneumo.evaluation.run_predictions import AutoencoderPredictions, RunInfo, SegmenterPredictions
from pneumo.evaluation.schema import ReconstructionMetrics, RunMetrics, SegmentationMetrics
from pneumo.reporting.findings import describe_ood_rate
from pneumo.reporting.formats import SPLIT_TITLES, format_estimate, format_metric, get_title
from pneumo.reporting.page import CaptionedImage, Gallery, Report, Section, Summary
from pneumo.reporting.sections.evaluated_sets import get_split_title, list_internal_populations
from pneumo.reporting.summary import summarize
from pneumo.reporting.tables import Table
from pneumo.transforms.perturbations import PERTURBATIONS

GOOD_DICE = 0.7
MIN_EXPLAINED_FRACTION = 0.1


def describe_segmenter(metrics: RunMetrics[SegmentationMetrics], predictions: SegmenterPredictions) -> Report:
    """Return the part of the report that is specific to a U-Net."""
    final, findings = metrics.final, []
    if final.empty_targets:
        findings.append(f"It predicts a mask on {final.false_alarms} of {final.empty_targets} images without a target.")
    findings += describe_ood_rate(final)

    sections = [_make_overlap_section(metrics, predictions.info)]
    if examples := predictions.examples.get("overlays"):
        images = [
            CaptionedImage(image, f"{row.rank_name}, Dice {format_metric('dice', row.dice)}: {row.path}")
            for image, row in examples
        ]
        note = "The contour of the target is green, and that of the prediction is orange."
        sections.append(Section("Best, median and worst", note, [Gallery(images)]))
    sections.append(_make_ood_section(metrics, predictions.info))
    return Report(_summarize_segmenter(metrics, predictions.info), findings, sections)


def describe_autoencoder(metrics: RunMetrics[ReconstructionMetrics], predictions: AutoencoderPredictions) -> Report:
    """Return the part of the report that is specific to an autoencoder."""
    val = metrics.splits["val"]
    beats_baseline = val.explained > MIN_EXPLAINED_FRACTION
    headline = (
        f"{'Better' if beats_baseline else 'Hardly better, or worse,'} than always giving the mean image: on "
        f"validation, the mean squared error is {format_metric('error', val.error)} against "
        f"{format_metric('error', val.mean_image_error)}."
    )
    findings = [f"PCA with {metrics.pca_components} components reaches {format_metric('error', val.pca_error)}."]

    rows = [
        [SPLIT_TITLES[split], *(format_metric(key, values.get_value(key)) for key in ERROR_KEYS)]
        for split, values in metrics.splits.items()
    ]
    table = Table(["", *map(get_title, ERROR_KEYS)], rows)
    sections = [Section("Reconstruction error", "Mean squared error per pixel.", [table])]
    if examples := predictions.examples.get("reconstructions"):
        images = [CaptionedImage(image, row.method) for image, row in examples]
        sections.append(Section("Input and output", "From the validation set.", [Gallery(images)]))
    return Report(summarize("autoencoder", headline, {"baseline_level": not beats_baseline}), findings, sections)


def _summarize_segmenter(metrics: RunMetrics[SegmentationMetrics], info: RunInfo) -> Summary:
    final = metrics.final
    assert final.constant_guess is not None
    baseline = final.constant_guess.dice.value
    beats_baseline = final.dice.low > baseline
    headline = (
        f"{'Better' if beats_baseline else 'Not clearly better'} than always predicting the average target: Dice is "
        f"{format_estimate('dice', final.dice)} against {format_metric('dice', baseline)}, on "
        f"{final.n - final.empty_targets} {get_split_title(metrics.final_split, info).lower()} images with a target."
    )
    for population, internal in list_internal_populations(info).items():
        headline += f" {population}: {format_metric('dice', internal.dice)}."
    conditions = {
        "baseline_level": not beats_baseline,
        "synthetic": info.synthetic,
        "low_dice": final.dice.value < GOOD_DICE,
    }
    return summarize("segmenter", headline, conditions)


def _make_overlap_section(metrics: RunMetrics[SegmentationMetrics], info: RunInfo) -> Section:
    rows = []
    for split, total in metrics.splits.items():
        assert total.constant_guess is not None
        sites = {f"U-Net at {site}": values for site, values in total.sites.items()}
        for name, values in {"U-Net": total, **sites, "average target": total.constant_guess}.items():
            dice, iou = format_estimate("dice", values.dice), format_estimate("iou", values.iou)
            false_positives = f"{values.false_alarms} of {values.empty_targets}"
            rows.append([f"{get_split_title(split, info)}: {name}", values.n, dice, iou, false_positives])
    note = (
        "Dice is twice the intersection of mask and target over the sum of their areas, and IoU the intersection over "
        "their union. Both are means over the images that have a target, with 95% CIs. A false positive is a "
        "non-empty mask on an image without a target."
    )
    return Section("Results", note, [Table(["", "Images", "Dice", "IoU", "False positives"], rows)])


def _make_ood_section(metrics: RunMetrics[SegmentationMetrics], info: RunInfo) -> Section:
    counts = {
        f"{get_split_title(split, info)} images": (each.unfamiliar, each.n) for split, each in metrics.splits.items()
    }
    counts |= {f"Images that are {PERTURBATIONS[name].title}": value for name, value in metrics.foreign.items()}
    rows = [
        [name, f"{flagged} of {total}", format_metric("fraction", flagged / total)]
        for name, (flagged, total) in counts.items()
    ]
    note = (
        "The metrics above include flagged images. The perturbed images should be flagged. Images from another "
        "hospital are harder to detect: run pneumo evaluate on them."
    )
    table = Table(["Images", "Flagged", "Fraction"], rows)
    return Section("Out-of-distribution detection", note, [table], file_name="unfamiliar_pictures")
