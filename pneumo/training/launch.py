"""Start, resume or requeue a run: select its directory, lock it, and call `train`."""

import logging
import os
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from pneumo.checkpoints.run_directory import RunDirectory
from pneumo.config.keys import JsonDict
from pneumo.config.schema import Config
from pneumo.training.processes import is_main_process, isolate_ranks
from pneumo.training.reproducibility import log_rerun_agreement, record_code
from pneumo.training.run_config import create_resume_config
from pneumo.training.run_lock import RESULT_FILES, RUN_FILES, Sweep, lock_run_directory
from pneumo.utils.errors import PneumoError
from pneumo.utils.files import compute_fingerprint, write_text
from pneumo.utils.outputs import MANIFEST, check_overwrite, check_replaceable
from pneumo.utils.threads import limit_threads

log = logging.getLogger(__name__)


class LaunchResult(NamedTuple):
    directory: Path
    objective: float  # the validation metric that a sweeper maximizes


def launch_run(
    directory: RunDirectory, config: Config, hydra_files: dict[str, str] | None, sweep: Sweep | None = None
) -> LaunchResult:
    """Train one run.

    Args:
        directory: The run directory. A requeued SLURM job continues in the directory of its previous attempt instead.
        config: The validated config.
        hydra_files: The texts to write into .hydra/, by file name. None resumes the run in `directory`.
        sweep: The sweep of which this run is a job.
    """
    # torch and Lightning are imported only for a valid config, and before their loggers are redirected.
    from pneumo.inference.reference_outputs import check_stored_network
    from pneumo.training.cross_validation import cross_validate
    from pneumo.training.train import train

    job_id = _compute_job_id(hydra_files["overrides.yaml"], config) if hydra_files else None
    with isolate_ranks(config.trainer):  # which masks SLURM_PROCID, a part of job_id
        if job_id and (previous_attempt := _find_previous_attempt(directory, job_id)):
            directory = previous_attempt
            if directory.is_finished:
                log.info(f"{directory.path} is finished already")
                return LaunchResult(directory.path, directory.read_metrics()["objective"])
        elif hydra_files and is_main_process():
            _check_unused_directory(directory)
        roots = [config.data.root] if isinstance(config.data.root, str) else config.data.root or []
        check_overwrite([directory.path / name for name in RUN_FILES], "train", lambda file: True, inputs=roots)
        check_stored_network(directory, config)

        with lock_run_directory(directory), limit_threads(config.threads):
            if hydra_files and is_main_process():
                _write_run_record(directory, config, hydra_files)
                if job_id:
                    write_text(directory.slurm_job, job_id)
            objective = (cross_validate if config.folds else train)(directory, config, sweep)
            log_rerun_agreement(directory, config)
    return LaunchResult(directory.path, objective)


def launch_fold(directory: RunDirectory, config: Config, hydra_files: dict[str, str], fold_index: int) -> None:
    """Fit one fold in a launcher's job. The last job to finish evaluates all folds and writes the report.

    Args:
        directory: The run directory that the jobs share. One job at a time writes to it.
        config: The validated config.
        hydra_files: The texts to write into .hydra/, by file name.
        fold_index: The fold to fit.
    """
    from pneumo.training.cross_validation import CrossValidation

    shared_lock = FileLock(directory.get_fold_directory(fold_index).path.parent / ".lock")
    with isolate_ranks(config.trainer), limit_threads(config.threads):
        with shared_lock:
            check_replaceable(directory.path, "train", RUN_FILES, [])
            with lock_run_directory(directory):
                _write_run_record(directory, config, hydra_files)
                cross_validation = CrossValidation(directory, config)
        with lock_run_directory(directory.get_fold_directory(fold_index), part_of=directory):
            cross_validation.fit(fold_index)
        with shared_lock:
            if cross_validation.all_fitted and not directory.is_finished:
                with lock_run_directory(directory):
                    cross_validation.evaluate()
                    log_rerun_agreement(directory, config)


def resume_run(directory: RunDirectory, overrides: JsonDict) -> None:
    """Continue the run in `directory`, with the values of `overrides` by dotted key."""
    config = create_resume_config(directory, overrides)
    if directory.is_finished:
        if config.model_dump(exclude={"trust"}) == directory.read_config().model_dump(exclude={"trust"}):
            log.info(f"{directory.path} is finished already")
            return
        # Without last.ckpt, the run would train from the start and replace its model.
        for fit_directory in map(directory.get_fold_directory, range(config.folds)) if config.folds else [directory]:
            if not fit_directory.last.exists():
                raise PneumoError(
                    f"resume needs {fit_directory.last}, which is missing: "
                    "score the model with pneumo evaluate, or use init=RUN"
                )
    if (directory.path / MANIFEST).exists():  # without a manifest, edited files cannot be detected
        check_replaceable(directory.path, "train", RESULT_FILES, [])
    launch_run(directory, config, hydra_files=None)


def _check_unused_directory(directory: RunDirectory) -> None:
    if directory.is_started:
        raise PneumoError(
            f"{directory.path} already holds a run: choose another directory, or use resume={directory.path}"
        )
    check_replaceable(directory.path, "train", RUN_FILES, [])


def _write_run_record(directory: RunDirectory, config: Config, hydra_files: dict[str, str]) -> None:
    directory.write_config(config)
    for name, text in hydra_files.items():
        write_text(directory.hydra_directory / name, text)
    record_code(directory, config)


def _compute_job_id(overrides: str, config: Config) -> str | None:
    """Identify one run of a SLURM or submitit job across its requeues. Return None outside such a job."""
    job_ids = [os.environ.get(name) for name in ("SLURM_JOB_ID", "SLURM_ARRAY_TASK_ID", "SUBMITIT_LOCAL_JOB_ID")]
    if not any(job_ids):
        return None
    # The tasks of srun share one run under DDP. Otherwise each task trains a separate run.
    task_index = None if config.trainer.is_distributed else os.environ.get("SLURM_PROCID")
    return compute_fingerprint([*job_ids, task_index, overrides])


def _find_previous_attempt(directory: RunDirectory, job_id: str) -> RunDirectory | None:
    """Return the job's directory from before a requeue, and remove the empty sibling that Hydra has just created."""
    # submitit's local executor has no restart count.
    if os.environ.get("SLURM_RESTART_COUNT", "0") == "0" and "SUBMITIT_LOCAL_JOB_ID" not in os.environ:
        return None
    for candidate in map(RunDirectory, [directory.path, *sorted(directory.path.parent.glob("*/"))]):
        if candidate.slurm_job.is_file() and candidate.slurm_job.read_text() == job_id:
            if is_main_process() and directory.path.is_dir() and not any(directory.path.iterdir()):
                directory.path.rmdir()
            return candidate
    return None
