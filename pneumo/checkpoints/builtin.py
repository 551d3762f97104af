"""The name `builtin`, which denotes the shipped model wherever a run is accepted.

A run that starts from it stores a name such as builtin@3fa2c19d, with the start of the file's checksum. That name
holds in any working directory and installation, and tells if a later release ships other weights.
"""

import hashlib
import re
from pathlib import Path

from pneumo.utils.errors import PneumoError
from pneumo.utils.files import PACKAGE_DIRECTORY

NAME = "builtin"
FILE = PACKAGE_DIRECTORY / "weights" / "builtin.ckpt"
PINNED_NAME = re.compile(r"builtin@[0-9a-f]{8}")


def is_builtin(path: str | Path) -> bool:
    """Return whether `path` denotes the shipped model. A directory or a file named builtin takes precedence."""
    if str(path) == NAME:
        return not Path(NAME).exists()
    return PINNED_NAME.fullmatch(str(path)) is not None


def resolve_model_path(path: Path) -> Path:
    """Return the location of the run or checkpoint that `path` names."""
    if not is_builtin(path):
        return path.expanduser()
    if str(path) != NAME and str(path) != _compute_pinned_name(FILE):
        raise _make_mismatch_error(str(path), f"this pneumo ships {_compute_pinned_name(FILE)}")
    return FILE


def get_stored_name(path: Path) -> str:
    """Return a name for the model at `path` that is valid in any working directory."""
    if not is_builtin(path):
        return str(path.expanduser().absolute())
    return _compute_pinned_name(FILE) if str(path) == NAME else str(path)


def check_same_weights(stored: str, moved_to: str) -> None:
    """Check that the checkpoint at `moved_to` is the builtin model with the pinned name `stored`."""
    file = resolve_model_path(Path(moved_to))
    if not file.is_file() or _compute_pinned_name(file) != stored:
        raise _make_mismatch_error(stored, f"init={moved_to} is not that model")


def reject_builtin(path: str | Path, setting: str) -> None:
    """Reject builtin as the `path` of `setting`, which requires a run directory or another kind of model."""
    if is_builtin(path):
        raise PneumoError(
            f"{setting} cannot take builtin, which is a classifier without a run directory: use init=builtin to "
            "fine-tune it, or pneumo evaluate builtin to measure it"
        )


def _compute_pinned_name(file: Path) -> str:
    return f"{NAME}@{hashlib.sha256(file.read_bytes()).hexdigest()[:8]}"


def _make_mismatch_error(expected: str, actual: str) -> PneumoError:
    return PneumoError(
        f"this run began from {expected}, and {actual}: take pneumo/weights/builtin.ckpt from the release that the "
        "run's .hydra/code.yaml names, and add init=THAT_FILE"
    )
