"""The Hydra entry point: single runs, sweeps and fold jobs, from the command line or from Python."""

import atexit
import gc
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from hydra.utils import UNSAFE_DISABLE_EXECUTION_CHECKS
from omegaconf import DictConfig, OmegaConf

from pneumo.checkpoints.builtin import reject_builtin
from pneumo.checkpoints.run_directory import RunDirectory
from pneumo.cli.arguments import Arguments, find_swept_keys, get_key, is_sweep_override, parse_arguments, parse_values
from pneumo.cli.compose import FOLD_JOB_KEY, compose_config, convert_hydra_errors, dump_hydra_files, resolve_config
from pneumo.cli.terminal import configure_terminal, exit_on_error, exit_with_error, print_traceback
from pneumo.config.keys import JsonDict
from pneumo.config.schema import Config, TrainerConfig
from pneumo.training.launch import launch_fold, launch_run, resume_run
from pneumo.training.run_lock import Sweep, record_config_error
from pneumo.utils.errors import PneumoError, escape_lines
from pneumo.utils.files import CONFIG_DIRECTORY, get_cache_directory
from pneumo.utils.outputs import make_output_directory
from pneumo.utils.threads import enable_adaptive_child_threads

SINGLE_RUN_MESSAGE = "pneumo.train makes one run: call it in a loop, or sweep from the command line"
DDP_IN_SWEEP_MESSAGE = (
    "trainer=ddp cannot run inside a sweep. Start one command per run, or give each job a GPU with launcher=slurm_gpu"
)


def main(first_argument_index: int = 1) -> None:
    """Run the training command whose arguments start at `sys.argv[first_argument_index]`."""
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra re-raises errors instead of printing them
    os.environ["PNEUMO_CACHE"] = str(get_cache_directory())  # absolute, for hydra.job.chdir=true
    enable_adaptive_child_threads()
    sys.path.append(str(Path.cwd()))  # for custom `_target_` modules
    original_argv = list(sys.argv)
    with configure_terminal(), exit_on_error():
        arguments = parse_arguments(original_argv[first_argument_index:])

        # The user wrote this config, and it may name any class. Stored configs pass `check_trusted` instead.
        @hydra.main(str(CONFIG_DIRECTORY), "train", execution_whitelist=UNSAFE_DISABLE_EXECUTION_CHECKS)
        def task_function(hydra_config: DictConfig) -> float:
            sys.argv[:] = original_argv  # Lightning's DDP starts its processes with it
            return _run_job(hydra_config, arguments.overrides)

        with convert_hydra_errors(arguments.overrides):
            if arguments.is_resume:
                _resume_run(arguments)
                return
            multirun_overrides = _create_multirun_overrides(arguments) if arguments.starts_jobs else []
            sys.argv[1:] = [*arguments.overrides, *multirun_overrides, *arguments.flags]  # which Hydra parses
            task_function()


def train(argv: Sequence[str]) -> Path:
    """Train the run that the command-line arguments `argv` describe, in this process. Return its directory."""
    arguments = parse_arguments(argv)
    with convert_hydra_errors(arguments.overrides):
        if arguments.is_resume:
            return _resume_run(arguments)
        hydra_config = _compose_single_run(arguments)
        if hydra_config.hydra.mode == RunMode.MULTIRUN:
            raise PneumoError(SINGLE_RUN_MESSAGE)
        directory = RunDirectory(Path(hydra_config.hydra.run.dir).absolute())
        hydra_files = dump_hydra_files(hydra_config)
        config = resolve_config(hydra_config, arguments.overrides)
    if config.trainer.is_distributed:
        raise PneumoError("trainer=ddp starts the whole program once per device: use it from the command line")
    return launch_run(directory, config, hydra_files).directory


def load_config(*argv: str) -> Config:
    """Return the validated config for the command-line arguments `argv`, without training."""
    arguments = parse_arguments(argv)
    with convert_hydra_errors(arguments.overrides):
        return resolve_config(_compose_single_run(arguments), arguments.overrides)


class SweepGuard(Callback):
    """Validates a sweep before it starts and after it ends. Hydra suppresses a callback's errors, but not its exit."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        sweep_directory = Path(config.hydra.sweep.dir)
        if any(RunDirectory(path).is_started for path in [sweep_directory, *sweep_directory.glob("*/")]):
            exit_with_error(f"{sweep_directory} already holds runs: choose another hydra.sweep.dir")
        trainer = TrainerConfig.model_construct(**cast(JsonDict, OmegaConf.to_container(config.trainer)))
        if trainer.is_distributed:
            exit_with_error(DDP_IN_SWEEP_MESSAGE)
        make_output_directory(sweep_directory)

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        """Replace the ValueError that Optuna raises when no trial has completed."""
        jobs = [RunDirectory(path) for path in sorted(Path(config.hydra.sweep.dir).glob("[!.]*/"))]
        if isinstance(sys.exception(), ValueError) and jobs and all(job.failure.is_file() for job in jobs):
            first_error = jobs[0].failure.read_text(encoding="utf-8").strip()
            exit_with_error(f"all {len(jobs)} trials failed. The error of the first: {first_error}")


def _run_job(job_config: DictConfig, command_overrides: list[str]) -> float:
    """Run one Hydra job, and return its objective. `command_overrides` lists all values of each swept key."""
    hydra_node = HydraConfig.get()
    overrides = list(hydra_node.overrides.task)
    directory = RunDirectory(Path(hydra_node.runtime.output_dir))
    is_multirun = hydra_node.mode == RunMode.MULTIRUN
    fold_index = job_config.get(FOLD_JOB_KEY)
    sweep = _create_sweep(hydra_node, command_overrides) if is_multirun and fold_index is None else None

    gc.collect()  # the previous job's Trainer has reference cycles
    # A launcher runs the job in a new process, whose terminal is not configured yet.
    with configure_terminal(), _report_job_failure() if is_multirun else exit_on_error():
        # Relative paths start at the command's working directory, even with hydra.job.chdir=true.
        with record_config_error(directory), chdir(hydra_node.runtime.cwd), convert_hydra_errors(overrides):
            config = resolve_config(job_config, overrides, is_sweep=sweep is not None)
            if sweep is not None and config.trainer.is_distributed:
                raise PneumoError(DDP_IN_SWEEP_MESSAGE)
        hydra_files = dump_hydra_files(cast(DictConfig, HydraConfig.instance().cfg))
        _import_training_code()
        if fold_index is None:
            return launch_run(directory, config, hydra_files, sweep).objective
        launch_fold(RunDirectory(directory.path.parent.parent), config, hydra_files, fold_index)  # RUN/folds/N
        return 0.0


@cache
def _import_training_code() -> None:
    """Import torch and Lightning, and exempt their objects from garbage collection, which saves over a second."""
    gc.disable()
    try:
        import_module("pneumo.training.cross_validation")
    finally:
        gc.freeze()
        gc.enable()
    atexit.register(gc.unfreeze)  # triton would print its frozen objects as leaks


def _resume_run(arguments: Arguments) -> Path:
    overrides = parse_values(arguments.overrides)
    reject_builtin(str(overrides["resume"]), "resume")
    path = Path(str(overrides.pop("resume"))).expanduser().absolute()
    if "hydra.run.dir" in overrides and Path(str(overrides["hydra.run.dir"])).resolve() == path.resolve():
        del overrides["hydra.run.dir"]
    if arguments.options.keys() - {"config_dir"}:
        raise PneumoError("resume continues one run, and takes no option such as -m or --cfg")
    resume_run(RunDirectory(path), overrides)
    return path


def _compose_single_run(arguments: Arguments) -> DictConfig:
    if "multirun" in arguments.options or any(map(is_sweep_override, arguments.overrides)):
        raise PneumoError(SINGLE_RUN_MESSAGE)
    if arguments.options.keys() - {"config_dir", "config_name"}:
        raise PneumoError("of Hydra's options, pneumo.train takes only --config-dir and --config-name")
    return compose_config(arguments.options, arguments.overrides)


def _create_multirun_overrides(arguments: Arguments) -> list[str]:
    """Repeat a preset's MULTIRUN as an override, because Hydra reads `hydra.mode` before it composes the config."""
    sweep_overrides = list(filter(is_sweep_override, arguments.overrides))
    fixed_overrides = [override for override in arguments.overrides if override not in sweep_overrides]
    hydra_config = compose_config(arguments.options, fixed_overrides)
    if "multirun" in arguments.options or hydra_config.hydra.mode == RunMode.MULTIRUN:
        return ["hydra.mode=MULTIRUN", *_create_fold_overrides(arguments.overrides, hydra_config)]
    if sweep_overrides:
        raise PneumoError(
            f"{sweep_overrides[0]} has several values: add -m to sweep over them, or write a list as [a,b]"
        )
    return []


def _create_fold_overrides(overrides: Sequence[str], hydra_config: DictConfig) -> list[str]:
    """Return the overrides that give a launcher one job per fold. In a sweep, each job fits all its folds instead."""
    is_sweep = find_swept_keys(overrides, ()) or hydra_config.hydra.sweeper.get("params")
    if is_sweep or hydra_config.hydra.runtime.choices["hydra/launcher"] == "basic":
        return []
    fold_count = hydra_config.get("folds")
    if hydra_config.get("rerun") and (original := RunDirectory(Path(hydra_config.rerun).expanduser())).config.is_file():
        fold_count = original.read_config().folds
    if not isinstance(fold_count, int) or fold_count < 2:
        return []
    fold_overrides = [f"+{FOLD_JOB_KEY}=range({fold_count})", f"hydra.sweep.subdir='folds/${{{FOLD_JOB_KEY}}}'"]
    if "hydra.sweep.dir" not in map(get_key, overrides):
        fold_overrides.append("hydra.sweep.dir=${hydra.run.dir}")
    return fold_overrides


def _create_sweep(hydra_node: Any, command_overrides: list[str]) -> Sweep:
    """Collect this job's values of the swept keys. Floats are rounded, because the values name the job."""
    swept_keys = find_swept_keys(command_overrides, getattr(hydra_node.sweeper, "params", None) or ())
    swept_values = {
        key: float(f"{value:.4g}") if isinstance(value, float) else value
        for key, value in parse_values(hydra_node.overrides.task).items()
        if key in swept_keys
    }
    return Sweep(Path(hydra_node.runtime.cwd) / hydra_node.sweep.dir, swept_values)


@contextmanager
def _report_job_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        print_traceback(error)  # Hydra re-raises only a sweep's first error, and Optuna none
        print(escape_lines(f"This job failed, and the sweep continues: {error}"), file=sys.stderr)
        traceback.clear_frames(error.__traceback__)  # Hydra keeps the error, and would keep its tensors
        raise
