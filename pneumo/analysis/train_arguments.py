"""Format the arguments of the training commands that an external validation suggests."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

from pneumo.config.keys import flatten_config
from pneumo.config.label_overrides import quote_class_name
from pneumo.config.schema import DataConfig, SourceConfig
from pneumo.data.samples import Samples
from pneumo.data.splits import check_splits, split_table
from pneumo.reporting.summary import MIN_SET_SIZE
from pneumo.utils.errors import PneumoError

MIN_FOLD_PATIENTS = 10  # of each class, for five folds
# Hydra's grammar reads such a value as a string, without quotes.
BARE_STRING = re.compile(r"(?!(?:null|true|false|inf|nan)$)(?:[a-z_/]|\.+/)[\w./-]*", re.ASCII | re.IGNORECASE)


def format_overrides(values: Mapping[str, object]) -> str:
    """Return KEY=VALUE for each of `values`, quoted for Hydra's grammar and for a POSIX shell."""
    return shlex.join(f"{key}={_format_value(key, value)}" for key, value in values.items())


def format_data_arguments(sources: Sequence[Path], config: SourceConfig, skip_unreadable: bool) -> str:
    """Return the overrides with which training reads `sources` as `config` and `skip_unreadable` specify."""
    values = {"root": sources[0] if len(sources) == 1 else list(sources), **config.model_dump(exclude_defaults=True)}
    if skip_unreadable:
        values["skip_unreadable"] = True
    return format_overrides(flatten_config(values, "data."))


def can_split(samples: Samples) -> bool:
    """Return whether training's default split of `samples` has each class in training, validation and test."""
    try:
        table = split_table(samples.table, DataConfig(size=samples.preprocessing.image_size))
        check_splits(table, tuple(name for name in samples.table.label.unique() if name))
    except PneumoError:
        return False
    return True


def should_use_folds(samples: Samples) -> bool:
    """Return whether `samples` are too few for a held-out test set, and each class suffices for folds=5."""
    table = samples.table[samples.table.label != ""]
    patient_counts = table.groupby("label").group.nunique()
    has_split = (table.split != "").any()
    test_count = len(table) * DataConfig.model_fields["test_share"].default
    return bool(test_count < MIN_SET_SIZE and not has_split and patient_counts.min() >= MIN_FOLD_PATIENTS)


def _format_value(key: str, value: object) -> str:
    match value:
        case None:
            return "null"
        case bool():
            return str(value).lower()
        case list():
            return f"[{','.join(_format_value(key, item) for item in value)}]"
    text = str(value)
    if key.startswith("data.labels."):  # `encode_label_override` adds the remaining quotes
        return quote_class_name(text)
    return text if BARE_STRING.fullmatch(text) else QuotedString(text, Quote.double).with_quotes()
