"""Subsample rows, and compute sampling weights that make the class independent of the site and the view."""

from collections import Counter

import numpy as np
import pandas as pd

from pneumo.config.problem import UNKNOWN_TARGET
from pneumo.config.schema import DataConfig
from pneumo.data.samples import select_labeled_rows
from pneumo.data.sources.listing import list_findings
from pneumo.data.splits import exclude_rows
from pneumo.utils.errors import PneumoError

# A small site is downweighted so that its images repeat at most this many times as often as another site's.
MAX_OVERSAMPLING = 4
# A view is balanced separately if it has this many images of each class of its site.
MIN_VIEW_CLASS_COUNT = 5


def subsample_evenly(indices: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` of `indices`, evenly spaced from the first to the last."""
    return indices[np.linspace(0, len(indices) - 1, min(max_count, len(indices))).round().astype(int)]


def subsample_stratified(rows: pd.DataFrame, count: int) -> pd.DataFrame:
    """Return about `count` of `rows`, equally many for each site and class, and in their order within each."""
    groups = rows.groupby(["site", "target"]).indices.values()
    return rows.iloc[np.concatenate([subsample_evenly(group, max(count // len(groups), 2)) for group in groups])]


def find_single_class_sites(rows: pd.DataFrame) -> pd.Index:
    """Return the sites that have a single class, unless `rows` as a whole have only one."""
    rows = select_labeled_rows(rows)
    class_counts = rows.groupby("site").target.nunique()
    return class_counts.index[class_counts < min(2, rows.target.nunique())]


def exclude_single_class_sites(table: pd.DataFrame, fitted_splits: tuple[str, ...] = ("train",)) -> pd.DataFrame:
    """Exclude the sites with one class in `fitted_splits`, which would reveal the label. Their test rows stay."""
    train = table[table.split.isin(fitted_splits)]
    sites = find_single_class_sites(train)
    if sites.empty:
        return table
    if select_labeled_rows(train).site.isin(sites).all():
        raise PneumoError(
            "each site has only one class, so a model could learn the site instead of the disease. To train anyway, "
            "add optim.balance_classes=false"
        )
    is_excluded = table.site.isin(sites) & table.split.isin(["train", "val"])
    return exclude_rows(table, is_excluded, "its site has only one class to train on")


def describe_undersampled_sites(rows: pd.DataFrame) -> list[str]:
    """Return a warning for each site of which an epoch samples only a small fraction of the training `rows`."""
    draw_counts = Counter[str]()
    for members, fraction in compute_sampling_weights(rows):
        draw_counts[rows.site[members[0]]] += round(fraction * len(rows))
    return [
        f"{site} has so few images of one class that an epoch samples only {draw_counts[site]} of its {count}."
        for site, count in rows.site.value_counts().items()
        if draw_counts[site] < count / MAX_OVERSAMPLING
    ]


def mask_views(rows: pd.DataFrame, config: DataConfig) -> pd.DataFrame:
    """Return `rows`, with unknown views unless `config.balance_views` is set."""
    return rows if config.balance_views else rows.assign(view="")


def assign_strata(rows: pd.DataFrame) -> np.ndarray:
    """Return an index for each of `rows`. The classes are balanced within the rows of one index.

    A stratum is one view of one site. A view that cannot be balanced joins the largest stratum of its site.
    """
    sites, views, targets = (pd.factorize(rows[column], sort=True)[0] for column in ("site", "view", "target"))
    strata = np.zeros(len(rows), int)
    for site in np.unique(sites):
        in_site = sites == site
        counts = np.zeros((views.max() + 1, targets.max() + 1), int)
        np.add.at(counts, (views[in_site], targets[in_site]), 1)
        is_separate = counts[:, counts.any(0)].min(1) >= MIN_VIEW_CLASS_COUNT
        largest_view = (counts.sum(1) * is_separate).argmax()
        strata[in_site] = site * len(counts) + np.where(is_separate[views[in_site]], views[in_site], largest_view)
    return strata


def compute_sampling_weights(rows: pd.DataFrame) -> list[tuple[np.ndarray, float]]:
    """Return the row labels and the sampling probability of each stratum and class of `rows`.

    The classes of one stratum have equal probability. Multi-label rows whose first finding is unknown keep their
    fraction of `rows`.
    """
    is_labeled = rows.target != UNKNOWN_TARGET
    labeled = rows[is_labeled]
    smallest_class = labeled.groupby(["site", "target"]).size().groupby("site").min()
    site_weights = (MAX_OVERSAMPLING * smallest_class / smallest_class.max()).clip(upper=1)
    if list_findings(rows):  # each image has targets for several findings, so a small site is not repeated
        site_weights = labeled.groupby("site").size()
    site_fractions = site_weights / site_weights.sum() * is_labeled.mean()

    groups = labeled.assign(stratum=assign_strata(labeled)).groupby(["site", "stratum", "target"])
    class_sizes = groups.size().groupby(["site", "stratum"])
    view_weights = class_sizes.sum().clip(upper=MAX_OVERSAMPLING * class_sizes.min() * class_sizes.size())
    fractions = view_weights / view_weights.groupby("site").transform("sum") / class_sizes.size()
    weights = [
        (members.to_numpy(), site_fractions[site] * fractions[site, stratum])
        for (site, stratum, _), members in groups.groups.items()
    ]
    unlabeled = rows[~is_labeled].groupby("site").groups.values()
    return weights + [(members.to_numpy(), len(members) / len(rows)) for members in unlabeled]
