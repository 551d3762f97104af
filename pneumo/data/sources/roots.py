"""Open the roots of a data config as named sources, and resolve their labels to one set of classes."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import pandas as pd

from pneumo.config.instantiate import instantiate_component
from pneumo.config.keys import JsonDict, validate_config
from pneumo.config.problem import ProblemType, get_finding_classes
from pneumo.config.schema import DataConfig, SourceConfig
from pneumo.data.sources.archives import extract_medmnist, fetch_kermany
from pneumo.data.sources.classes import merge_site_classes
from pneumo.data.sources.columns import FINDING_PREFIX
from pneumo.data.sources.directories import (
    METADATA_FILE,
    expand_imagefolder,
    get_split,
    get_table_stem,
    group_roots,
    locate_split,
    read_class_directories,
    read_mask_directories,
)
from pneumo.data.sources.findings import align_findings
from pneumo.data.sources.label_tables import convert_dataframe, normalize_column_name, read_label_table
from pneumo.data.sources.listing import Listing, join_listings, list_findings
from pneumo.data.sources.phantoms import demo_table
from pneumo.data.sources.public_formats import KNOWN_KEYS
from pneumo.data.sources.selection import reject_unused_options, select_rows
from pneumo.data.sources.tables import list_table_images
from pneumo.data.sources.vocabulary import LabelError, is_negative, normalize_label
from pneumo.utils.errors import PneumoError, format_list


@dataclass(frozen=True)
class DataSource:
    """One root of the data, or several roots that are the splits of one data set."""

    path: Path
    name: str  # the site of its images, unless it has a site column
    title: str  # for reports
    config: SourceConfig
    listing: Listing

    @cached_property
    def files(self) -> list[Path]:
        return [self.listing.root / path for path in self.listing.table.path]

    @property
    def sites(self) -> pd.Series:
        """The site of each image. Names that differ only in case get their first spelling."""
        sites = self.listing.table.site
        is_blank = sites == ""
        if is_blank.any() and not is_blank.all():
            example = self.listing.table.path[is_blank].iloc[0]
            raise PneumoError(f"{self.path} has no site in {is_blank.sum()} of its rows, such as that of {example}")
        return sites.groupby(sites.str.casefold()).transform("first").replace("", self.name)

    def get_warnings(self, with_name: bool) -> list[str]:
        """Return the listing's warnings, prefixed with the source's name if `with_name`."""
        return [f"{self.name}: {warning}" if with_name else warning for warning in self.listing.warnings]


def open_sources(data: DataConfig, with_masks: bool = False) -> list[DataSource]:
    """Open the sources that `data` specifies. `open_roots` describes `with_masks`."""
    if data.source.target:
        return _align_sources([_open_custom_source(data, with_masks)], data, ())
    if data.demo:
        paths = [demo_table(**data.demo.model_dump())]
        (source,) = open_roots(paths, data, with_masks, data.sites, data.test_site)
        return [replace(source, name="demo", title="the synthetic demo set")]
    if isinstance(data.root, list):
        paths = [Path(root) for root in data.root]
    elif data.root:
        paths = [Path(data.root)]
    elif data.download:
        paths = [fetch_kermany(data.download.url, data.download.sha256)]
    else:
        raise PneumoError("data.root is not set: name a directory, a label table or a list of them")
    return open_roots(paths, data, with_masks, data.sites, data.test_site)


def open_roots(
    paths: list[Path],
    config: SourceConfig,
    with_masks: bool = False,
    site_overrides: dict[str, JsonDict] | None = None,
    test_site: str | None = None,
    known_findings: tuple[str, ...] = (),
) -> list[DataSource]:
    """Return a source for each path. The splits of one data set, such as train.csv and test.csv, are one source.

    Args:
        paths: Directories, label tables or MedMNIST files.
        config: How rows become labeled samples.
        with_masks: Also list masks or boxes.
        site_overrides: The value of data.sites: for each site, the options that differ from `config`.
        test_site: The value of data.test_site. A root of this name remains a separate site.
        known_findings: A trained multi-label model's findings. The data is then multi-label too, with those of them
            that it has, in the model's order and spelling. `config.findings` overrides the selection.
    """
    site_overrides = site_overrides or {}
    groups = group_roots([path.expanduser().absolute() for path in paths], {*site_overrides, test_site or ""})
    names = _choose_site_names(groups)
    if unknown := [name for name in site_overrides if name not in names]:
        raise PneumoError(f"data.sites.{unknown[0]} matches no root; the roots are {format_list(names)}")

    sources = []
    for group, name in zip(groups, names, strict=True):
        prefix, overrides = f"data.sites.{name}.", site_overrides.get(name, {})
        if "findings" in overrides:
            raise PneumoError(f"{prefix}findings cannot differ between sites: set data.findings")
        site_config = _apply_overrides(
            config, overrides | {"findings": config.findings or list(known_findings)}, prefix
        )
        source = _open_group(group, name, site_config, with_masks)
        reject_unused_options(validate_config(SourceConfig, overrides, prefix), [source.listing], with_masks, prefix)
        sources.append(source)
    reject_unused_options(config, [source.listing for source in sources], with_masks)
    return _align_sources(sources, config, known_findings)


def resolve_classes(
    sources: list[DataSource], are_labels_optional: bool, model_classes: tuple[str, ...]
) -> tuple[pd.Series, tuple[str, ...], ProblemType, list[str]]:
    """Return each image's class name, the classes, the problem type, and warnings about renamed labels.

    Args:
        sources: All sources of the data.
        are_labels_optional: True for segmentation, where labels only stratify the split.
        model_classes: The classes of the trained model that the data is for, or ().
    """
    if findings := list_findings(sources[0].listing.table):
        values = pd.concat(
            [source.listing.table[FINDING_PREFIX + findings[0]] for source in sources], ignore_index=True
        )
        classes = get_finding_classes(findings[0])
        return values.map({0: classes[0], 1: classes[1]}).fillna(""), classes, ProblemType.MULTILABEL, []
    tables = [
        source.listing.table[["label", "raw_label"]].assign(site=source.sites, root=source.name) for source in sources
    ]
    rows = pd.concat(tables, ignore_index=True)
    declared = []
    for source in sources:
        for old, new in source.config.labels.items():
            # Renaming a label to NORMAL does not declare NORMAL and "No Finding" to be two classes.
            if new is not None and (not is_negative(new) or normalize_label(new) == normalize_label(old)):
                declared.append(new)
    if are_labels_optional:
        keys = set(map(normalize_label, rows.label.unique()))
        if len(keys) < 2 or "" in keys:
            return rows.label, (), ProblemType.MULTICLASS, []
        declared += keys
    positive = next((source.config.positive for source in sources if source.config.positive), None)
    try:
        return merge_site_classes(rows[["label", "site", "root"]], positive, declared, model_classes)
    except LabelError as error:
        raise error.map_to_raw_labels(rows.label, rows.raw_label) from None


def _align_sources(
    sources: list[DataSource], config: SourceConfig, known_findings: tuple[str, ...]
) -> list[DataSource]:
    """Give the listings of all `sources` the same finding columns, if the data is multi-label."""
    if not (config.findings or known_findings):
        return sources
    by_name = {source.name: source.listing for source in sources}
    listings = align_findings(by_name, [source.config for source in sources], config.findings, known_findings)
    return [replace(source, listing=listing) for source, listing in zip(sources, listings, strict=True)]


def _apply_overrides(config: SourceConfig, overrides: JsonDict, prefix: str) -> SourceConfig:
    options = config.model_dump(include=set(SourceConfig.model_fields))
    for key, value in overrides.items():
        options[key] = options[key] | value if key in ("columns", "labels") and isinstance(value, dict) else value
    return validate_config(SourceConfig, options, prefix)


def _read_listing(path: Path, config: SourceConfig, with_masks: bool) -> Listing:
    """Read a directory, a MedMNIST file or a label table."""
    if not path.is_dir() and path.suffix.lower() != ".npz":
        keys = KNOWN_KEYS | {normalize_column_name(name) for name in config.columns.values() if name}
        return list_table_images(read_label_table(path, keys), path.parent.resolve(), config, with_masks)
    root = (path if path.is_dir() else extract_medmnist(path)).resolve()
    listing = read_mask_directories(root) if with_masks else read_class_directories(root)
    return select_rows(listing, config, str(root)).normalize_columns()


def _open_group(paths: list[Path], name: str, config: SourceConfig, with_masks: bool) -> DataSource:
    """Open the roots of one site. Rows without a split get the one that their file or directory is named after."""
    directory = _get_site_directory(paths)
    parts = [part for path in paths for part in expand_imagefolder(path, any(config.columns.values()))]
    if len(parts) == 1:
        listing = _read_listing(parts[0], config, with_masks)
        table = listing.table
        if parts[0].name == METADATA_FILE and config.columns.get("split") != "":
            prefix = parts[0].relative_to(paths[0]).parent.parts  # ("train",) if that is the only split
            splits = [get_split((*prefix, *path.split("/"))[0]) for path in table.path]
            listing = listing.assign(split=table.split.mask(table.split == "", splits))
        title = directory.name if paths[0].is_dir() else f"{directory.name}/{parts[0].name}"
        return DataSource(paths[0].resolve(), name, title, config, listing)
    listings = []
    for part in parts:
        listing = _read_listing(part, config, with_masks)
        splits = listing.table.split.replace("", get_split(locate_split(part, parts)[1]))
        warnings = [f"{os.path.relpath(part, directory)}: {warning}" for warning in listing.warnings]
        listings.append(replace(listing.assign(split=splits), warnings=warnings))
    target_columns = {next(iter(listing.table.filter(["mask", "boxes"])), None) for listing in listings}
    if with_masks and len(target_columns) > 1:
        raise PneumoError(f"a U-Net needs a mask column in all of {format_list(parts)}, or boxes in all of them")
    return DataSource(directory.resolve(), name, directory.name, config, join_listings(listings, directory.resolve()))


def _open_custom_source(data: DataConfig, with_masks: bool) -> DataSource:
    if data.sites:
        raise PneumoError("data.sites configures one of several roots, but data.source has only one: remove it")
    dataframe = instantiate_component(data.source.model_dump(), "data.source", pd.DataFrame)
    if dataframe.empty:
        raise PneumoError(f"{data.source.target} returned no rows; it ran in {Path.cwd()}")
    root = Path(str(data.root or ".")).resolve()
    name = str(data.source.target).rpartition(".")[2]
    listing = list_table_images(convert_dataframe(dataframe), root, data, with_masks)
    reject_unused_options(data, [listing], with_masks)
    return DataSource(root / name, name, name, data, listing)


def _get_site_directory(group: list[Path]) -> Path:
    if len(group) > 1:
        return locate_split(group[0], group)[0]
    path = Path(os.path.abspath(group[0]))  # noqa: PTH100 (does not resolve links)
    return path if path.is_dir() else path.parent


def _choose_site_names(groups: list[list[Path]]) -> list[str]:
    """Name each site after its directory; if those collide, after its file, or else after two directory levels."""
    paths = [group[0] for group in groups]
    directories = [_get_site_directory(group) for group in groups]
    for names in (
        [directory.name for directory in directories],
        [get_table_stem(path) for path in paths],
        [f"{directory.parent.name}_{directory.name}" for directory in directories],
    ):
        if len(set(names)) == len(paths):
            return names
    raise PneumoError(f"data.root names each site after its directory, and these names collide: {format_list(paths)}")
