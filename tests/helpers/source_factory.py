"""List a source without decoding it."""

from pneumo.config.schema import SourceConfig
from pneumo.data.sources.roots import open_roots


def make_source_config(**options):
    return SourceConfig(**options)


def read_listing(source, with_masks=False, **options):
    return open_roots([source], make_source_config(**options), with_masks)[0].listing


def create_empty_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def get_rows(listing, *columns):
    return listing.table[list(columns)].to_numpy().tolist()
