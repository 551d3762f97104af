"""The result of an audit, and its report."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from pneumo.config.preprocessing import CACHE_IMAGE_SIZE
from pneumo.data.patients import describe_patients
from pneumo.data.samplers import find_single_class_sites
from pneumo.data.samples import Samples, select_labeled_rows
from pneumo.data.sources.columns import FINDING_PREFIX
from pneumo.data.splits import SPLITS
from pneumo.evaluation.schema import ShortcutMetrics
from pneumo.evaluation.subgroups import get_attributes
from pneumo.metrics.shortcuts import MIN_PATIENTS, SHORTCUT_AUROC, Probe
from pneumo.reporting.formats import format_metric
from pneumo.reporting.page import CaptionedImage, Gallery, KeyMetric, Report, Section, Summary
from pneumo.reporting.plots import plot_histograms
from pneumo.reporting.summary import summarize
from pneumo.reporting.tables import Table, make_counts_table
from pneumo.utils.errors import format_list


class IssueKind(NamedTuple):
    title: str
    file_name: str
    is_serious: bool = True  # whether it biases a metric, or stops training


ISSUE_KINDS = {
    "unreadable": IssueKind("Unreadable files", "files_that_cannot_be_read"),
    "blank": IssueKind("Blank images", "blank_images", is_serious=False),
    "exact_copy": IssueKind("Exact duplicates", "exact_copies_of_another_image", is_serious=False),
    "near_copy": IssueKind("Near-duplicate pairs", "pairs_of_nearly_the_same_picture", is_serious=False),
    "conflicting_labels": IssueKind("Duplicate pairs with different labels", "pairs_of_copies_with_different_labels"),
    "copy_across_splits": IssueKind("Duplicate pairs in different splits", "pairs_of_copies_in_different_splits"),
    "copy_across_sites": IssueKind("Duplicate pairs at different sites", "pairs_of_copies_at_different_sites"),
    "patient_across_splits": IssueKind("Patients in several splits", "patients_in_more_than_one_split"),
    "patient_across_sites": IssueKind("Patients at several sites", "patients_at_more_than_one_site"),
    "linked_across_splits": IssueKind(
        "Images that a duplicate links to a later split", "further_images_that_a_copy_links_to_a_later_split"
    ),
}
# The candidate shortcut features, each with the axis label of its histogram.
FEATURES = {
    "file size": "File size, kB",
    "dimensions": "Width ÷ height",
    "brightness": "Mean brightness",
    "border": "Border classifier score",
}
UNSPLIT = "all"  # the split of a site that names none
SPLIT_ORDER = (*SPLITS, UNSPLIT)
ALL_IMAGES = "all images"
MAX_LISTED_ISSUES, MAX_SHOWN_PAIRS, MAX_PLOTTED_SUBSETS = 8, 3, 4
FEATURES_NOTE = (
    "Logistic regression on one feature, cross-validated over patients within each site and split. An AUROC of 0.5 is "
    f"chance, and 1 predicts every label. A feature is a shortcut from {SHORTCUT_AUROC}, if that is also three "
    f"standard errors above chance. A split needs {MIN_PATIENTS} patients of each class. Brightness and border are "
    "measured after margins are cropped and intensities normalized, as for a model; brightness may reflect disease."
)
ATTRIBUTES_NOTE = (
    "Images with a known value are ranked by that value's class rate. Values whose rates do not differ significantly "
    "are tied."
)


@dataclass
class FeatureProbes:
    """How well each of the `FEATURES` predicts the label in one subset."""

    labels: np.ndarray
    probes: dict[str, Probe]  # by feature
    plotted_values: dict[str, np.ndarray]  # by feature, a value per image
    mean_images: dict[str, np.ndarray]  # by class

    @property
    def aurocs(self) -> dict[str, float]:
        return {feature: probe.auroc for feature, probe in self.probes.items()}


@dataclass
class AuditResult:
    """A subset is named SPLIT, or SITE/SPLIT if there are several sites."""

    samples: Samples
    table: pd.DataFrame  # the sample table, with a split for every row
    valid_rows: pd.DataFrame  # those that are readable and not blank
    issues: pd.DataFrame
    feature_probes: dict[str, FeatureProbes]  # by subset
    skipped_subsets: list[str]  # with too few patients for a probe
    attribute_probes: dict[str, dict[str, ShortcutMetrics]]  # for ALL_IMAGES, each site and each further finding

    @property
    def is_multisite(self) -> bool:
        return len(self.samples.sites) > 1

    @cached_property
    def issue_counts(self) -> dict[str, int]:
        """The count of each kind. A patient counts once, however many of their files are listed."""
        counted = self.issues[self.issues.person.isna() | ~self.issues.duplicated(["kind", "person"])]
        return {kind: int((counted.kind == kind).sum()) for kind in ISSUE_KINDS}

    @property
    def finding_counts(self) -> dict[str, dict[str, dict[str, int]]]:
        """The images that are positive, negative and unknown, by finding and split."""

        def count_values(values: pd.Series) -> dict[str, int]:
            masks = {"positive": values == 1, "negative": values == 0, "unknown": values.isna()}
            return {name: int(mask.sum()) for name, mask in masks.items()}

        splits = {split: rows for split in SPLIT_ORDER if len(rows := self.table[self.table.split == split])}
        return {
            finding: {split: count_values(rows[FINDING_PREFIX + finding]) for split, rows in splits.items()}
            for finding in self.samples.findings
        }

    @property
    def shortcut_subsets(self) -> dict[str, list[str]]:
        """For each feature, the subsets in which it predicts the label."""
        return {
            feature: [subset for subset, each in self.feature_probes.items() if each.probes[feature].is_shortcut]
            for feature in FEATURES
        }


def render_audit_report(audit: AuditResult, show_images: bool) -> Report:
    """Build the report of `audit`, which includes radiographs if `show_images`."""
    samples, shortcuts = audit.samples, _describe_shortcuts(audit)
    counts = {ISSUE_KINDS[kind]: count for kind, count in audit.issue_counts.items() if count}
    findings = [f"{kind.title}: {count}." for kind, count in counts.items() if kind.is_serious]
    for name, aurocs in shortcuts.items():
        findings.append(f"Shortcut feature: {name} alone predicts the label, with AUROC {format_list(aurocs)}.")
    findings += [f"{kind.title}: {count}." for kind, count in counts.items() if not kind.is_serious]
    findings += [*_describe_leak_checks(audit), *_describe_shortcut_checks(audit)]
    sections = [*_iter_overview_sections(audit, show_images), *_iter_issue_sections(audit, show_images)]
    if len(exclusions := samples.list_exclusions()):
        rows = [(reason[0].upper() + reason[1:], count) for reason, count in exclusions.reason.value_counts().items()]
        sections.insert(1, Section("Excluded", "left_out.csv lists them all.", [Table(["Reason", "Count"], rows)]))
    about = [f"Data: {samples.name}"]
    if audit.is_multisite:
        about.append(f"Sites: {', '.join(samples.sites)}")
    warnings = [*samples.warnings, *describe_patients(audit.valid_rows)]
    for site in find_single_class_sites(select_labeled_rows(audit.valid_rows)):
        warnings.append(f"{site} has only one class, so the site alone predicts the label there.")
    summary = _summarize_audit(audit, list(shortcuts))
    totals = {
        "Images": len(audit.table),
        "Known patients": audit.table.group[audit.table.patient != ""].nunique(),
        "Serious issues": sum(count for kind, count in counts.items() if kind.is_serious),
        "Shortcut features": len(shortcuts),
    }
    key_metrics = [KeyMetric(title, f"{total:,}", "") for title, total in totals.items()]
    return Report(summary, findings, sections, f"Audit of {samples.name}", about, warnings, key_metrics=key_metrics)


def _summarize_audit(audit: AuditResult, shortcuts: list[str]) -> Summary:
    kinds = [ISSUE_KINDS[kind] for kind, count in audit.issue_counts.items() if count]
    serious_kinds = [kind for kind in kinds if kind.is_serious]
    sentences = []
    if kinds:
        sentences.append(f"The data has {_join_words([kind.title.lower() for kind in serious_kinds or kinds], 'and')}.")
    if shortcuts:
        sentences.append(f"The label can be predicted from {_join_words(shortcuts, 'or')} alone.")
    conditions = {
        "serious_issues_and_shortcuts": serious_kinds and shortcuts,
        "serious_issues": serious_kinds,
        "shortcuts": shortcuts,
        "minor_issues": kinds,
        "skipped_checks": not audit.feature_probes or (audit.valid_rows.patient == "").any(),
    }
    headline = " ".join(sentences) or f"The checks detected no issue in {len(audit.valid_rows)} images."
    return summarize("audit", headline, conditions)


def _describe_shortcuts(audit: AuditResult) -> dict[str, list[str]]:
    """Return each feature or attribute that predicts the label, with its AUROC wherever it does."""
    shortcuts: dict[str, list[str]] = {}
    for feature, subsets in audit.shortcut_subsets.items():
        for subset in subsets:
            auroc = format_metric("auroc", audit.feature_probes[subset].aurocs[feature])
            shortcuts.setdefault(f"the {feature}", []).append(f"{auroc} in {_format_subsets([subset])}")
    site_probes = [probes for scope, probes in audit.attribute_probes.items() if scope != ALL_IMAGES]
    for scope, probes in audit.attribute_probes.items():
        for attribute, metrics in probes.items():
            # An attribute that only one site records has the same metrics there and in all images.
            is_repeated = scope == ALL_IMAGES and any(site.get(attribute) == metrics for site in site_probes)
            if metrics.shortcut and not is_repeated:
                auroc = format_metric("auroc", metrics.auroc)
                shortcuts.setdefault(f"the {attribute}", []).append(f"{auroc} in {scope}")
    return shortcuts


def _describe_leak_checks(audit: AuditResult) -> Iterator[str]:
    counts, rows = audit.issue_counts, audit.valid_rows
    if not counts["exact_copy"] and not counts["near_copy"]:
        yield "No duplicates were found: exact, resized, mirrored, slightly cropped or slightly rotated."
    yield "Duplicates that were strongly cropped or rotated may go undetected."
    checked = rows[(rows.patient != "") & (rows.split != UNSPLIT)]
    if checked.split.nunique() < 2:
        yield "Patients were not checked across splits, as fewer than two splits have known patients."
    elif not counts["patient_across_splits"]:
        yield f"No patient is in two splits, among the {len(checked)} images with a patient and a split."
    if rows.site.nunique() > 1 and (rows.patient_ids == "per_site").any():
        yield "Patient IDs are taken as local to each site, so one person at two sites may go undetected."


def _describe_shortcut_checks(audit: AuditResult) -> Iterator[str]:
    if audit.feature_probes and not any(audit.shortcut_subsets.values()):
        subsets = _format_subsets(audit.feature_probes)
        yield f"No shortcut was detected in file size, dimensions, brightness or border ({subsets})."
    if audit.skipped_subsets:
        yield f"Too few patients of a class to look for shortcuts in: {_format_subsets(audit.skipped_subsets)}."
    probed = set().union(*audit.attribute_probes.values())
    if skipped := [attribute for attribute in get_attributes(audit.valid_rows).columns if attribute not in probed]:
        yield f"Not checked as shortcuts, as they are unknown, constant or too rare: {format_list(skipped)}."


def _iter_overview_sections(audit: AuditResult, show_images: bool) -> Iterator[Section]:
    classes = audit.samples.classes
    class_note = " Each class is compared with the rest, and the highest AUROC is shown." if len(classes) > 2 else ""
    yield Section("Counts", "", [make_counts_table(audit.table, classes, SPLIT_ORDER)])
    if findings := audit.samples.findings:
        class_note = f" Unless a row names a finding, the label is {findings[0]}."
        yield Section("Counts by finding", "", [_make_finding_table(audit.finding_counts)])
    if audit.attribute_probes:
        aurocs = {
            scope: {attribute: metrics.auroc for attribute, metrics in probes.items()}
            for scope, probes in audit.attribute_probes.items()
        }
        yield Section("Site, view, sex and age", ATTRIBUTES_NOTE + class_note, [_make_auroc_table(aurocs)])
    if audit.feature_probes:
        table = _make_auroc_table({subset: probes.aurocs for subset, probes in audit.feature_probes.items()})
        galleries = _iter_feature_galleries(audit, show_images)
        note = FEATURES_NOTE + class_note
        yield Section("Shortcut features", note, [table, *galleries], file_name="shortcuts_in_the_files")


def _make_finding_table(finding_counts: dict[str, dict[str, dict[str, int]]]) -> Table:
    rows = []
    for finding, splits in finding_counts.items():
        counts = pd.DataFrame(splits)
        by_split = counts.loc["positive"].tolist() if len(splits) > 1 else []
        rows.append([finding, *counts.sum(axis=1), *by_split])
    split_titles = [f"Positive\nin {split}" for split in splits if len(splits) > 1]
    return Table(["Finding", "Positive", "Negative", "Unknown", *split_titles], rows)


def _make_auroc_table(aurocs: dict[str, dict[str, float]]) -> Table:
    columns = list(dict.fromkeys(column for values in aurocs.values() for column in values))
    rows = [[name, *(format_metric("auroc", values.get(key)) for key in columns)] for name, values in aurocs.items()]
    return Table(["AUROC in", *columns], rows)


def _iter_feature_galleries(audit: AuditResult, show_images: bool) -> Iterator[Gallery]:
    """Yield the histograms and the mean images of the subsets with the highest AUROCs."""
    ranked = sorted(audit.feature_probes, key=lambda subset: -max(audit.feature_probes[subset].aurocs.values()))
    plots, mean_images = [], []
    for number, (subset, probes) in enumerate(audit.feature_probes.items(), 1):
        if subset not in ranked[:MAX_PLOTTED_SUBSETS]:
            continue
        for feature, values in probes.plotted_values.items():
            by_class = {name: values[probes.labels == name] for name in probes.mean_images}
            caption = f"{subset}, {feature}: AUROC {format_metric('auroc', probes.aurocs[feature])}"
            plots.append(plot_histograms(f"{number}_{subset[:60]}_{feature}", by_class, FEATURES[feature], caption))
        for name, mean in probes.mean_images.items():
            image = Image.fromarray((mean * 255).astype(np.uint8)).resize((CACHE_IMAGE_SIZE, CACHE_IMAGE_SIZE))
            mean_images.append(CaptionedImage(image, f"{subset}: the mean {name} image"))
    yield Gallery(plots)
    if show_images:
        yield Gallery(mean_images, 6 if len(audit.samples.classes) == 3 else 4)


def _iter_issue_sections(audit: AuditResult, show_images: bool) -> Iterator[Section]:
    for kind, count in audit.issue_counts.items():
        if not count:
            continue
        issues = audit.issues[audit.issues.kind == kind].head(MAX_LISTED_ISSUES)
        if audit.is_multisite:
            other_paths = (issues.other_site + ": " + issues.other_path).where(issues.other_path != "", "")
            issues = issues.assign(path=issues.site + ": " + issues.path, other_path=other_paths)
        cells = issues[["path", "other_path", "detail"]].set_axis(["File", "Other file", "Detail"], axis=1)
        cells = cells.loc[:, cells.ne("").any()]
        blocks: list[Table | Gallery] = [Table(list(cells), cells.to_numpy().tolist(), 3)]
        if show_images and kind in ("exact_copy", "near_copy", "conflicting_labels"):
            pairs = issues.head(MAX_SHOWN_PAIRS)
            pixels = audit.samples.uncropped_pixels[pairs[["row", "other_row"]].to_numpy(int).ravel()]
            paths = pairs[["path", "other_path"]].to_numpy().ravel()
            images = [CaptionedImage(Image.fromarray(image), path) for image, path in zip(pixels, paths, strict=True)]
            blocks.append(Gallery(images, 6))
        title, file_name, _ = ISSUE_KINDS[kind]
        yield Section(f"{title}: {count}", "findings.csv lists them all.", blocks, file_name=file_name)


def _format_subsets(subsets: Iterable[str]) -> str:
    return format_list([ALL_IMAGES if subset == UNSPLIT else subset for subset in subsets])


def _join_words(items: list[str], conjunction: str) -> str:
    if len(items) == 1:
        return items[0]
    return f"{', '.join(items[:-1])} {conjunction} {items[-1]}"
