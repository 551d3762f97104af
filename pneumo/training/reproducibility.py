"""Reproducibility: record a run's code, and repeat a run with `rerun=RUN`."""

from __future__ import annotations

import logging
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from pneumo.checkpoints.run_directory import RunDirectory, read_table
from pneumo.config.instantiate import iter_targets, locate
from pneumo.config.schema import Config
from pneumo.training.processes import is_main_process
from pneumo.utils import VERSION
from pneumo.utils.files import PACKAGE_DIRECTORY, write_atomically, write_text

if TYPE_CHECKING:
    from pneumo.checkpoints.checkpoint import Checkpoint

log = logging.getLogger(__name__)

# The prefixes of the score columns in predictions.csv, for a classifier, a U-Net and an autoencoder.
SCORE_PREFIXES = ("probability", "area", "error")
SCORE_TOLERANCE = 1e-6
INSTALL_DIRECTORY_NAMES = {"site-packages", "dist-packages"}
STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


def load_original_checkpoint(directory: RunDirectory, config: Config) -> Checkpoint | None:
    """Load the checkpoint of `config.rerun`, and copy its split.csv to `directory`, so that the split is kept."""
    from pneumo.checkpoints.checkpoint import load_checkpoint  # imports torch

    if config.rerun is None:
        return None
    original = RunDirectory(Path(config.rerun))
    if not original.best.exists():  # it failed in its first epoch, and left only its config
        return None
    if original.split.exists() and is_main_process():
        _copy_file(original.split, directory.split)
    return load_checkpoint(original.best)


def log_rerun_agreement(directory: RunDirectory, config: Config) -> None:
    """Log whether the predictions in `directory` equal those of `config.rerun`, if that run had the same seed."""
    import pandas as pd

    if config.rerun is None or not is_main_process():
        return
    original = RunDirectory(Path(config.rerun))
    if not original.is_finished or config.seed != original.read_config().seed:
        return
    new, old = read_table(directory.predictions), read_table(original.predictions)
    paired = new.merge(old, on=["path", "site"], suffixes=("", "_old"))
    if paired.empty:
        return
    max_difference = pd.concat(
        (pd.to_numeric(paired[column], "coerce") - pd.to_numeric(paired[f"{column}_old"], "coerce")).abs()
        for column in new
        if column.startswith(SCORE_PREFIXES) and column in old
    ).max()
    changed_count = (paired.prediction != paired.prediction_old).sum() if "prediction" in new else 0
    if max_difference <= SCORE_TOLERANCE and changed_count == 0:
        log.info(f"The predictions for {len(paired)} images are those of {original.path}")
        return
    changes = f", and {changed_count} of {len(paired)} predictions differ" if "prediction" in new else ""
    log.warning(
        f"The scores differ from those of {original.path} by up to {max_difference:.2g}{changes}. The cause can be "
        "other hardware, fewer free cores, another version of pneumo or of your code, or a run that was extended with "
        "resume=."
    )


def record_code(directory: RunDirectory, config: Config) -> None:
    """Write the git commits to .hydra/code.yaml of `directory`, and copy `config`'s custom modules to .hydra/code/."""
    files = _find_custom_files(config)
    commits = {parent: _get_git_commit(parent) for parent in {file.parent for file in files.values()}}
    package_commit = None if _is_installed(PACKAGE_DIRECTORY) else _get_git_commit(PACKAGE_DIRECTORY)
    record = {
        "pneumo": {"version": VERSION, "commit": package_commit},
        "working_folder": {"path": str(Path.cwd()), "commit": _get_git_commit(Path.cwd())},
        "own_files": {name: {"path": str(file), "commit": commits[file.parent]} for name, file in files.items()},
    }
    write_text(directory.hydra_directory / "code.yaml", yaml.safe_dump(record, sort_keys=False, allow_unicode=True))
    for name, file in files.items():
        _copy_file(file, directory.hydra_directory / "code" / name)
        if config.rerun:
            original = RunDirectory(Path(config.rerun)).hydra_directory / "code" / name
            if original.is_file() and original.read_bytes() != file.read_bytes():
                log.warning(f"{file} has changed since that run, which used {original}")


def _copy_file(source: Path, destination: Path) -> None:
    with write_atomically(destination) as temporary_file:
        temporary_file.write_bytes(source.read_bytes())


def _get_git_commit(directory: Path) -> str | None:
    """Return the commit hash, with -dirty if tracked files have changed. None outside a repository or without git."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        result = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True, timeout=20)
    except (OSError, subprocess.SubprocessError):
        return None
    return result.stdout.strip()


def _find_custom_files(config: Config) -> dict[str, Path]:
    """Return the modules that `config` names, and the imported ones under the same import roots, by relative path."""
    packages = set()
    for key, target in iter_targets(config.model_dump()):
        if not target.startswith("pneumo."):
            locate(target, key)  # imports the module
            packages.add(target.partition(".")[0])
    if not packages:
        return {}
    files = _find_custom_modules()
    roots = {name: _get_import_root(name, file) for name, file in files.items()}
    target_roots = {root for name, root in roots.items() if name.partition(".")[0] in packages}
    return {
        file.relative_to(roots[name]).as_posix(): file for name, file in files.items() if roots[name] in target_roots
    }


def _find_custom_modules() -> dict[str, Path]:
    """Return the source file of each imported module that is neither part of pneumo nor installed."""
    files = {}
    for name, module in sorted(sys.modules.items()):
        source = getattr(module, "__dict__", {}).get("__file__")  # getattr would trigger a lazy module's import
        if not isinstance(source, str) or name == "__mp_main__":
            continue
        file = Path(source).absolute()
        is_custom = not _is_installed(file) and not file.is_relative_to(PACKAGE_DIRECTORY)
        if is_custom and file.suffix == ".py" and file.is_file():
            files[name] = file
    return files


def _get_import_root(module_name: str, file: Path) -> Path:
    module_path = file.parent if file.name == "__init__.py" else file
    return module_path.parents[min(module_name.count("."), len(module_path.parents) - 1)]


def _is_installed(path: Path) -> bool:
    return not INSTALL_DIRECTORY_NAMES.isdisjoint(path.parts) or path.is_relative_to(STANDARD_LIBRARY)
