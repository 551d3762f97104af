"""The report of a comparison: its summary, its warnings and the order of its sections."""

import pandas as pd

from pneumo.data.sources.listing import format_count
from pneumo.evaluation.stored_results import Results
from pneumo.metrics.shortcuts import MIN_PATIENTS
from pneumo.reporting.formats import (
    SPLIT_TITLES,
    format_estimate,
    format_metric,
    format_signed_estimate,
    get_inline_title,
    get_title,
)
from pneumo.reporting.page import KeyMetric, Level, Report, Section, Summary
from pneumo.reporting.sections.compare import (
    BETTER,
    NOT_SHOWN,
    WORSE,
    build_evaluation_sections,
    build_held_out_section,
    build_ranking_sections,
    get_estimate,
)
from pneumo.reporting.tables import Table


def render_comparison_report(
    results: Results,
    configurations: pd.DataFrame,
    by_finding: pd.DataFrame,
    held_out: pd.DataFrame,
    evaluations: pd.DataFrame,
) -> Report:
    """Render the tables of `results`, as pneumo.analysis.compare.tables builds them. Each may be empty."""
    rankings = _split_table(configurations, "ranking")
    # A single configuration at a held-out site appears only in the held-out table.
    displayed = [ranking for ranking in rankings if len(ranking) > 1 or not ranking.held_out.all()]
    sections = [] if held_out.empty else [build_held_out_section(held_out)]
    for index, ranking in enumerate(displayed):
        sections += build_ranking_sections(ranking, by_finding, suffix=f"_{index + 1}" if index else "")
    for group in _split_table(evaluations, "task"):
        sections += build_evaluation_sections(group)
    if results.excluded:
        sections.append(Section("Not compared", "", [Table(["Job", "Status"], results.excluded, 2)]))

    sentences = [_summarize_held_out(group) for group in _split_table(held_out, "recipe")]
    evaluation_sentences = _summarize_evaluations(evaluations)
    key_metrics, population = [], ""
    if rankings and held_out.empty and _split_table(configurations, "task")[0].ranking.nunique() == 1:
        summary, leader = _summarize_ranking(displayed.pop(0)), rankings[0].iloc[0]
        population = f"{SPLIT_TITLES[leader.split]} set, mean over the runs of {leader.recipe}"
        key_metrics = [
            KeyMetric(get_title(key), format_metric(key, leader[f"{leader.split}_{key}"]), "")
            for key in leader.result.reported_metrics
        ]
    elif not rankings:
        headline = evaluation_sentences.pop(0) if evaluation_sentences else ""
        summary = Summary(
            "mixed", headline, "No leader is named: choose a model by validation, not by these test sets."
        )
    elif len(sentences) == 1 and configurations.held_out.all():
        summary = Summary("mixed", sentences.pop(), "Expect the held-out metrics at a new hospital, not validation's.")
    else:
        headline = (
            "These runs differ in their data, split, classes or held-out site, so no leader is named across them."
        )
        summary = Summary("mixed", headline, "To compare them, score each on one set with pneumo evaluate.")
    sentences += [f"{_format_title(ranking)}: {_summarize_ranking(ranking).headline}" for ranking in displayed]

    counts = {"run": sum(ranking.runs.sum() for ranking in rankings), "evaluation": len(results.evaluations)}
    subject = " and ".join(format_count(count, noun) for noun, count in counts.items() if count)
    warnings = _collect_warnings(results, rankings, evaluations, repeat_count=len(results.runs) - counts["run"])
    sentences += evaluation_sentences
    title, about = f"Comparison of {subject}", _describe_data(results)
    return Report(summary, sentences, sections, title, about, warnings, key_metrics=key_metrics, population=population)


def _summarize_ranking(ranking: pd.DataFrame) -> Summary:
    """Compare the leader with the baseline, or else with the second best."""
    leader = ranking.iloc[0]
    metric = leader.rank_metric
    criterion, score = f"validation {get_inline_title(metric)}", format_metric(metric, leader[f"val_{metric}"])
    if len(ranking) == 1:
        headline = f"{leader.recipe} is the only configuration on this data, with {criterion} {score}."
        return Summary("mixed", headline, "Add a run of another configuration to compare it with.")

    leader_is_reference = leader.paired in ("leader", "baseline")
    other = ranking.iloc[1] if leader_is_reference else ranking[ranking.paired == "baseline"].iloc[0]
    other_name = other.recipe if leader_is_reference else f"the baseline, {other.recipe}"
    other_score = format_metric(metric, other[f"val_{metric}"])
    headline = f"{leader.recipe} ranks first by {criterion}, with {score} against {other_score} for {other_name}."
    pair = other if leader_is_reference else leader
    if pair.paired == "not paired":
        headline += " The two cannot be paired on the same images, so the margin has no CI and may be chance."
        return Summary("mixed", headline, "Train both with the same split, and compare again.")

    def format_margin(key: str) -> str:
        difference = get_estimate(pair, f"{key}_difference")
        return format_signed_estimate(key, -difference if leader_is_reference else difference)

    headline += f" Its margin in {SPLIT_TITLES[pair.paired_split].lower()} {get_inline_title(pair.paired_metric)}"
    headline += f" is {format_margin(pair.paired_metric)}"
    if len(ranking) > 2:
        headline += f", adjusted for selecting the best of {len(ranking)}"
    if pair.excluded_count:
        excluded = format_count(int(pair.excluded_count), "image")
        headline += f", without the {excluded} that the two do not have under the same label"
    leader_outcomes = {BETTER: WORSE, WORSE: BETTER} if leader_is_reference else {}
    outcomes = {
        key: leader_outcomes.get(outcome, outcome)
        for key in (pair.paired_metric, "auroc", "f1", "accuracy")
        if pd.notna(outcome := pair.get(f"{key}_outcome"))
    }
    contrary = [
        f"{outcome} in {get_inline_title(key)}, by {format_margin(key)}"
        for key, outcome in outcomes.items()
        if outcome not in (outcomes[pair.paired_metric], NOT_SHOWN)
    ]
    level, conclusion, recommendation = _select_conclusion(
        pair, outcomes[pair.paired_metric], other.recipe, bool(contrary)
    )
    if contrary:
        conclusion += f" But {leader.recipe} is {'; '.join(contrary)}."
    return Summary(level, f"{headline}. {conclusion}", recommendation)


def _select_conclusion(pair: pd.Series, outcome: str, other: str, has_contrary: bool) -> tuple[Level, str, str]:
    """Return the level, the conclusion and the recommendation for the leader's `outcome` against `other`."""
    if pair.min_patient_count < MIN_PATIENTS:
        return "mixed", "There are too few patients to show that either is better.", "Score more images."
    conclusion = {
        BETTER: "That 95% CI is above zero.",
        WORSE: f"By that metric, {other} is the better one.",
        NOT_SHOWN: "That 95% CI includes zero, so the two are not shown to differ in that metric.",
    }[outcome]
    if has_contrary:
        recommendation = "They are not interchangeable: choose by the metric that matters, and check the thresholds."
    elif outcome == NOT_SHOWN:
        recommendation = "That does not show that they are equal: add seeds and images."
    elif pair.one_seed:
        conclusion = "That may be seed variance, which the CI omits with one seed."
        recommendation = "Repeat both with -m seed=0,1,2. Runs that share an autoencoder or an init model count as one."
    elif pair.result.config.data.split == "random_images":
        recommendation = (
            "Patients leak in this split, which rewards memorizing: compare again with data.split=patients."
        )
    elif outcome == WORSE:
        recommendation = "Validation and test disagree: compare them on other data, with pneumo evaluate."
    elif pair.paired_split == "val":
        recommendation = "Validation also chose the leader: resume=RUN test=true scores the test set."
    elif pair.paired_metric != pair.rank_metric:
        conclusion += f" But {get_inline_title(pair.rank_metric)} cannot be paired, as some runs lack changed.csv."
        recommendation = "Compare with --rank-by auroc, or score them again with resume=RUN report.images=false."
    else:
        return "good", conclusion, "Check that it holds at another hospital, with pneumo evaluate."
    return "mixed", conclusion, recommendation


def _summarize_held_out(sites: pd.DataFrame) -> str:
    metric = sites.result.iloc[0].main_metric
    test_scores = sites.set_index("test_site")[f"test_{metric}"]
    details = ", ".join(f"{format_metric(metric, score)} at {site}" for site, score in test_scores.items())
    return (
        f"At a site that it was not trained on, {sites.recipe.iloc[0]} has {get_inline_title(metric)} "
        f"{format_metric(metric, test_scores.mean())} ({details}), against "
        f"{format_metric(metric, sites[f'val_{metric}'].mean())} "
        "on the validation images of the others."
    )


def _summarize_evaluations(evaluations: pd.DataFrame) -> list[str]:
    sentences = []
    for group in _split_table(evaluations, "test_set", "task"):
        metric = group.result.iloc[0].main_metric
        rows = group[group.site == ""].dropna(subset=metric).drop_duplicates("model", keep="last").sort_values(metric)
        scores = [f"{format_estimate(metric, get_estimate(row, metric))} for {row.model}" for _, row in rows.iterrows()]
        if scores:
            span = f"ranges from {scores[0]} to {scores[-1]}" if len(scores) > 1 else f"is {scores[0]}"
            sentences.append(f"On {group.test_set.iloc[0]}, {get_inline_title(metric)} {span}.")
    return sentences


def _collect_warnings(
    results: Results, rankings: list[pd.DataFrame], evaluations: pd.DataFrame, repeat_count: int
) -> list[str]:
    warnings = []
    if any(result.metrics["synthetic"] for result in [*results.runs, *results.evaluations]):
        warnings.append("SYNTHETIC: some of these results are on synthetic images, and do not apply to radiographs.")
    if any(run.config.data.split == "random_images" for run in results.runs):
        warnings.append(
            "Runs with data.split=random_images have no test set, and their patients leak into validation. Their "
            "metrics are optimistic, so they are ranked only among themselves."
        )
    for ranking in rankings:
        if not ranking.same_validation_set.all():
            title = _format_title(ranking)
            warnings.append(f"{title} were validated on different images or labels, so their ranking is approximate.")
    if repeat_count:
        warnings.append(f"Runs excluded for a later one with the same configuration and seed: {repeat_count}.")
    if results.excluded:
        warnings.append(f"Jobs excluded as failed, unfinished or damaged: {len(results.excluded)}.")
    for _, row in evaluations.iterrows():
        seen_count = row.result.seen_count
        if not row.site and seen_count and row.result.metrics["evaluation"]["include_seen"]:
            warnings.append(
                f"{row.model} on {row.test_set}: it was trained or tuned on {seen_count} of these images, "
                "which inflates its metrics."
            )
    return warnings


def _describe_data(results: Results) -> list[str]:
    stored = [*results.runs, *results.evaluations]
    names = dict.fromkeys(result.metrics["data"] for result in stored)
    sites = {site for result in stored for split in result.splits for site in result.metrics[split].get("sites", ())}
    return [f"Data: {'; '.join(names)}", *([f"Sites: {', '.join(sorted(sites))}"] if sites else [])]


def _format_title(ranking: pd.DataFrame) -> str:
    return f"{ranking.task.iloc[0]} on {ranking['data'].iloc[0]}"


def _split_table(table: pd.DataFrame, *columns: str) -> list[pd.DataFrame]:
    return [] if table.empty else [group for _, group in table.groupby(list(columns), sort=False)]
