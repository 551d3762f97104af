"""The tables of `compare`: a row per configuration, per finding, per held-out site, and per evaluation.

A configuration is a model with all its config keys but `seed` and `data.fold`. Beside the columns of its CSV file, a
table has the `INTERNAL_COLUMNS` that the report needs.
"""

from dataclasses import astuple
from itertools import chain, permutations

import numpy as np
import pandas as pd

from pneumo.analysis.compare.pairing import can_pair, find_common_split, has_same_validation_set, pair_runs
from pneumo.checkpoints.run_ids import get_compared_values
from pneumo.config.keys import JsonDict, format_value
from pneumo.evaluation.stored_results import TASKS, StoredEvaluation, StoredRun
from pneumo.metrics.estimates import read_estimate
from pneumo.utils.errors import format_list

INTERNAL_COLUMNS = [
    "results",  # the configuration's runs
    "result",  # the first of those runs, or the evaluation
    "config",  # the flat keys that define the configuration
    "task",
    "ranking",  # equal for configurations with the same task, data, kind of split, held-out site and classes
    "rank_metric",
    "split",  # which all runs of the ranking scored
    "held_out",  # whether that split is a held-out site
    "same_validation_set",  # as the leader's
    "overrides",  # its values of the config keys that differ within the ranking
    "learning_curve",  # its name without `data.train_share`
    "paired_split",
    "paired_metric",
    "min_patient_count",
    "excluded_count",
]


def build_configuration_table(runs: list[StoredRun], rank_by: str, baseline_id: str | None) -> pd.DataFrame:
    """Return a row per configuration, with each metric's mean and standard deviation, best first within a ranking.

    Args:
        runs: Finished runs, at least one. Of those with equal configuration, seed and fold, only the last counts.
        rank_by: The validation metric that ranks classifiers.
        baseline_id: The `ids.recipe` of the configuration that replaces its ranking's leader as the reference.
    """
    run_table = _build_run_table(runs, rank_by)
    table = run_table.groupby("configuration").agg(
        runs=("result", "size"),
        results=("result", list),
        **{column: (column, "first") for column in ("result", "task", "ranking", "rank_metric")},
    )
    metrics = pd.DataFrame(map(_flatten_metrics, run_table.result, run_table.rank_metric), run_table.index)
    statistics = metrics.groupby(run_table.configuration).agg(["mean", "std"])
    statistics.columns = [name if statistic == "mean" else f"{name}_sd" for name, statistic in statistics.columns]
    table = table.join(statistics.drop(columns=["seconds_sd", "train_images_sd"])).assign(
        config=[{"format": run.ids.format} | get_compared_values(run.config) for run in table.result]
    )
    table["train_images"] = table.train_images.round().astype(int)
    table["recipe"] = table.groupby("task").config.transform(_make_configuration_names)

    rankings = [_rank_configurations(group, baseline_id) for _, group in table.groupby("ranking")]
    # Classifiers come first, then segmenters; within a task, the larger ranking.
    rankings.sort(key=lambda group: (not group.result[0].classes, group.task[0] != TASKS["segment"].title, -len(group)))
    table = pd.concat(rankings, ignore_index=True)
    data_names = table[table["rank"] == 1].set_index("ranking").groupby("task").result.transform(_make_dataset_names)
    return table.assign(
        data=table.ranking.map(data_names),
        synthetic=[run.metrics["synthetic"] for run in table.result],
        folders=[" | ".join(str(run.directory.path) for run in group) for group in table.results],
    )


def expand_config_columns(configurations: pd.DataFrame) -> pd.DataFrame:
    """Return `configurations` with a column for each config key that differs, in the order of comparison.csv."""
    configs = configurations.config.tolist()
    values = {key: [str(config.get(key, "")) for config in configs] for key in _find_differing_keys(configs)}
    last_columns = ["seconds", "paired", "data", "synthetic", "folders", *values, "train_images"]
    last_columns += [*configurations.filter(regex="_(difference(_low|_high)?|outcome)$"), "one_seed"]
    table = configurations.assign(**values)
    first_columns = dict.fromkeys(["rank", "recipe", *(name for name in table if name not in last_columns)])
    return table.filter([*first_columns, *last_columns])


def _group_by_other_keys(configurations: pd.DataFrame, key: str) -> dict[str, pd.DataFrame]:
    """Return the groups of `configurations` that differ only in the config `key`, each named and sorted by `key`."""
    table = configurations.sort_values("config", key=lambda configs: configs.str.get(key), kind="stable")
    configs = table.config.map(lambda config: {name: value for name, value in config.items() if name != key})
    data_names = table.result.map(lambda run: run.metrics["data"])
    groups = [group for _, group in table.groupby([configs.map(repr), data_names], sort=False)]
    return dict(zip(_make_configuration_names(configs[[group.index[0] for group in groups]]), groups, strict=True))


def build_finding_table(configurations: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each finding of a ranking, and each of `configurations` that predicts it on the same images.

    The reference of a finding is the baseline, or else the ranking's first configuration that predicts it.
    """
    rows = []
    for ranking, members in configurations.groupby("ranking", sort=False):
        members = members.sort_values("paired", key=lambda roles: roles != "baseline", kind="stable")
        findings = dict.fromkeys(name for run in chain(*members.results) for name in run.findings)
        for finding in findings:
            views = _select_finding_runs(members, configurations.drop(members.index), finding)
            split, reference = members.split.iloc[0], next(iter(views), "")
            for name, runs in views.items():
                row = {"data": members["data"].iloc[0], "finding": finding, "recipe": name, "reference": reference}
                row |= {key: round(np.mean([run.get_metric(split, key) for run in runs])) for key in ("n", "positives")}
                for metric in ("auroc", "f1"):
                    values = pd.Series([run.get_metric(split, metric) for run in runs])
                    row |= {f"{split}_{metric}": values.mean(), f"{split}_{metric}_sd": values.std()}
                if name != reference:
                    row |= pair_runs(runs, views[reference], split, "auroc", len(findings) * (len(views) - 1))
                rows.append(row | {"ranking": ranking})
    return pd.DataFrame(rows)


def _select_finding_runs(members: pd.DataFrame, others: pd.DataFrame, finding: str) -> dict[str, list[StoredRun]]:
    """Return binary runs for `finding` by name: of a ranking's `members`, and of the `others` that pair with them."""
    split, split_kind = members.split.iloc[0], members.result.iloc[0].config.data.split
    views: dict[str, list[StoredRun]] = {}
    for index, row in pd.concat([members, others]).iterrows():
        runs = [view for run in row.results if (view := run.select_finding(finding)) and split in view.splits]
        if not runs or row.result.config.data.split != split_kind:
            continue
        if index in members.index or (views and can_pair(runs, next(iter(views.values())), split)):
            views[row.recipe] = runs
    return views


def build_held_out_table(configurations: pd.DataFrame) -> pd.DataFrame:
    """Return the `configurations` that were tested on a held-out site, named without `data.test_site`."""
    rows = []
    for name, group in _group_by_other_keys(configurations[configurations.held_out], "data.test_site").items():
        for row in group.to_dict("records"):
            run = row["result"]
            metrics = [f"val_{run.main_metric}", *(f"test_{metric}" for metric in run.reported_metrics)]
            rows.append(
                {"recipe": name, "test_site": run.config.data.test_site, "runs": row["runs"]}
                | {"n": run.metrics["test"]["n"], "result": run}
                | {column: row[column] for metric in metrics for column in (metric, f"{metric}_sd")}
            )
    return pd.DataFrame(rows)


def build_evaluation_table(evaluations: list[StoredEvaluation]) -> pd.DataFrame:
    """Return a row for each of `evaluations`, whose `site` is empty, and a row for each of its sites."""
    model_names = _make_model_names(evaluations)
    test_sets: list[list[StoredEvaluation]] = []
    for result in evaluations:
        matches = [group for group in test_sets if all(_has_same_test_set(result, other) for other in group)]
        if matches:
            matches[0].append(result)
        else:
            test_sets.append([result])
    rows = []
    for group, name in zip(test_sets, _make_unique([_get_test_set_name(group[0]) for group in test_sets]), strict=True):
        for result in group:
            model, test = result.metrics["evaluation"], result.metrics["test"]
            for site, metrics in {"": test, **test.get("sites", {})}.items():
                row = {"model": model_names[model["identity"]], "trained_on": model["trained_on"], "test_set": name}
                row |= {"site": site, "n": metrics["n"], "task": result.task.title, "result": result}
                for metric in result.task.compared:
                    columns = metric, f"{metric}_low", f"{metric}_high"
                    row |= zip(columns, astuple(read_estimate(metrics, metric)), strict=True)
                if by_class := metrics.get("by_class"):
                    row |= {"classes_accuracy": by_class["accuracy"], "macro_f1": by_class["macro_f1"]}
                row |= {f"finding_{key}_auroc": each["auroc"] for key, each in metrics.get("findings", {}).items()}
                rows.append(row | {"synthetic": result.metrics["synthetic"], "folder": str(result.directory.path)})
    return pd.DataFrame(rows)


def _find_differing_keys(configs: list[JsonDict]) -> list[str]:
    """Return the keys whose value is not the same in all the flat `configs`."""
    keys = dict.fromkeys(chain(*configs))
    return [key for key in keys if any(config.get(key) != configs[0].get(key) for config in configs)]


def _format_overrides(config: JsonDict, keys: list[str]) -> list[str]:
    """Return "key=value" for those of `keys` that the flat `config` has."""
    return [f"{key}={format_value(key, config[key])}" for key in keys if key in config]


def _make_configuration_names(configs: pd.Series) -> list[str]:
    """Name each of the flat `configs` by its model, and by the fewest overrides that distinguish it."""
    models = configs.map(lambda config: " + ".join(filter(None, map(config.get, ("model.name", "features.name")))))
    keys = {model: _select_distinguishing_keys(group.tolist()) for model, group in configs.groupby(models)}
    pairs = zip(models, configs, strict=True)
    return _make_unique([" ".join([model, *_format_overrides(config, keys[model])]) for model, config in pairs])


def _match_data_ids(runs: list[StoredRun]) -> dict[StoredRun, str]:
    """Return an ID for the data of each of `runs`."""
    # Runs of format 2 and earlier have no `ids.data`, and are matched by their test files.
    known = {run.ids.test_files: run.ids.data for run in runs if run.ids.data}
    ids = {run: run.ids.data or known.get(run.ids.test_files, run.ids.test_files) for run in runs}
    # `ids.data` of a multi-label run covers all its findings, but it is ranked by the first.
    for run, other in permutations(runs, 2):
        is_candidate = run.findings and ids[run] != ids[other] and run.class_key == other.class_key
        if is_candidate and can_pair([run], [other], find_common_split([run, other])):
            ids = {key: ids[other] if data_id == ids[run] else data_id for key, data_id in ids.items()}
    return ids


def _build_run_table(runs: list[StoredRun], rank_by: str) -> pd.DataFrame:
    data_ids = _match_data_ids(runs)
    table = pd.DataFrame(
        {
            "result": run,
            "task": run.task.title,
            "data_id": data_ids[run],
            "split_kind": run.config.data.split,
            "test_site": run.config.data.test_site or "",
            "classes": repr((run.has_negative_class, run.class_key)),
            "configuration_id": run.ids.recipe,
            "seed": run.config.seed,
            "fold": run.config.data.fold,
            "rank_metric": rank_by if run.classes else run.task.objective,
            "has_perturbations": run.directory.perturbations.exists(),
        }
        for run in runs
    )
    table["ranking"] = table.groupby(["task", "data_id", "split_kind", "test_site", "classes"], sort=False).ngroup()
    table["configuration"] = table.groupby(["ranking", "configuration_id"], sort=False).ngroup()
    # Runs without changed.csv measured hard AUROC on other perturbations.
    is_mixed = table.groupby("ranking").has_perturbations.transform("nunique") > 1
    table.loc[is_mixed & (table.rank_metric == "hard_auroc"), "rank_metric"] = "auroc"
    # A repeated seed is no new evidence, and would shrink the standard deviation.
    return table.drop_duplicates(["configuration", "seed", "fold"], keep="last")


def _flatten_metrics(run: StoredRun, rank_metric: str) -> dict[str, float]:
    """Return the numbers of `run`, by their columns in comparison.csv."""
    values: dict[str, float] = {}
    for split in run.splits:
        paths: dict[str, tuple[str, ...]] = {metric: (metric,) for metric in (rank_metric, *run.reported_metrics)}
        if len(run.classes) > 2:
            paths |= {"classes_accuracy": ("by_class", "accuracy"), "macro_f1": ("by_class", "macro_f1")}
            paths |= {f"class_{name}_accuracy": ("by_class", "classes", name, "sensitivity") for name in run.classes}
        for site in sorted(run.metrics[split].get("sites", ())):
            paths |= {f"site_{site}_{metric}": ("sites", site, metric) for metric in run.reported_metrics}
        values |= {f"{split}_{name}": run.get_metric(split, *keys) for name, keys in paths.items()}
    train_count, data = (run.images.split == "train").sum(), run.config.data
    if run.config.folds:  # approximately the count of each fold's model
        train_count *= (1 - 1 / run.config.folds) * (1 - data.val_share) * data.train_share
    return values | {"seconds": run.get_metric("seconds"), "train_images": train_count}


def _rank_configurations(table: pd.DataFrame, baseline_id: str | None) -> pd.DataFrame:
    """Sort the rows of one ranking by validation, and pair each with the baseline, or else with the leader."""
    metric = table.rank_metric.iloc[0]
    table = table.sort_values(f"val_{metric}", ascending=False, kind="stable", ignore_index=True)
    ids = [run.ids.recipe for run in table.result]
    reference_index, role = (ids.index(baseline_id), "baseline") if baseline_id in ids else (0, "leader")
    split, rows = find_common_split(list(chain(*table.results))), []
    for index, runs in enumerate(table.results):
        if index == reference_index:
            rows.append({"paired": role if len(table) > 1 else "not paired"})
        else:
            reference = table.results[reference_index]
            row = pair_runs(runs, reference, find_common_split([*runs, *reference]), metric, len(table) - 1)
            rows.append(row | {"paired": f"on {row['paired_split']}" if row else "not paired"})
    curves = _group_by_other_keys(table, "data.train_share")
    return table.join(pd.DataFrame(rows)).assign(
        rank=table.index + 1,
        overrides=_list_differing_overrides(table.config.tolist()),
        learning_curve=pd.Series({index: name for name, group in curves.items() for index in group.index}),
        split=split,
        held_out=split == "test" and table.result[0].config.data.test_site is not None,
        same_validation_set=[has_same_validation_set(runs, table.results[0]) for runs in table.results],
    )


def _list_differing_overrides(configs: list[JsonDict]) -> list[list[str]]:
    """Return the overrides of each of `configs`, for the keys that all of them have, with different values."""
    keys = [key for key in _find_differing_keys(configs) if all(key in config for config in configs)]
    if "model.name" in keys:  # the names of the configurations already distinguish the models
        keys = [key for key in keys if not key.startswith(("model.", "features."))]
    return [_format_overrides(config, keys) for config in configs]


def _select_distinguishing_keys(configs: list[JsonDict]) -> list[str]:
    def count_names(keys: list[str]) -> int:
        return len({tuple(_format_overrides(config, keys)) for config in configs})

    selected: list[str] = []
    for key in sorted(_find_differing_keys(configs), key=lambda key: key == "test"):  # the least informative key
        if count_names([*selected, key]) > count_names(selected):
            selected.append(key)
    return selected


def _make_dataset_names(runs: pd.Series) -> list[str]:
    classes_differ, names = len({run.class_key for run in runs}) > 1, []
    for run in runs:
        classes = f" as {format_list(run.classes)}" if classes_differ else ""
        held_out = f", with {run.config.data.test_site} held out" if run.config.data.test_site else ""
        split_kind = ", split by image" if run.config.data.split == "random_images" else ""
        names.append(run.metrics["data"] + classes + held_out + split_kind)
    return _make_unique(names)


def _make_model_names(evaluations: list[StoredEvaluation]) -> dict[str, str]:
    """Return a unique name for each model identity."""
    models = {result.metrics["evaluation"]["identity"]: result.metrics["evaluation"] for result in evaluations}
    names = [model["model"] for model in models.values()]
    qualified_names = [
        f"{name}, {model['run']}" if names.count(name) > 1 and model["run"] else name
        for name, model in zip(names, models.values(), strict=True)
    ]
    return dict(zip(models, _make_unique(qualified_names), strict=True))


def _get_test_set_name(evaluation: StoredEvaluation) -> str:
    data, split = evaluation.metrics["data"], evaluation.metrics["evaluation"]["split"]
    name = data if split == "all" else f"{data}, {split}"
    # The main metrics of a multi-label evaluation describe its first finding.
    finding = next(iter(evaluation.findings), "Pneumonia")
    return name if finding.casefold() == "pneumonia" else f"{name}, {finding}"


def _has_same_test_set(first: StoredEvaluation, second: StoredEvaluation) -> bool:
    """Image hashes depend on a model's preprocessing and training set, so between models paths and counts decide."""

    def count_images(result: StoredEvaluation) -> int:
        excluded_count = 0 if result.metrics["evaluation"]["include_seen"] else result.seen_count
        return result.metrics["test"]["n"] + excluded_count

    if _get_test_set_name(first) != _get_test_set_name(second):
        return False
    if first.metrics["evaluation"]["identity"] == second.metrics["evaluation"]["identity"]:
        return first.metrics["test"]["images"] == second.metrics["test"]["images"]
    return count_images(first) == count_images(second) and not first.image_paths.isdisjoint(second.image_paths)


def _make_unique(names: list[str]) -> list[str]:
    """Append (1), (2) and so on to equal names."""
    return [
        f"{name} ({names[: index + 1].count(name)})" if names.count(name) > 1 else name
        for index, name in enumerate(names)
    ]
