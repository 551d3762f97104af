"""Process ranks under SLURM, torchrun and Lightning, and the global state that a run changes."""

import os
import random
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from pneumo.config.schema import TrainerConfig
from pneumo.utils.memory import disable_memory_reuse

RANK_VARIABLES = ("RANK", "LOCAL_RANK", "NODE_RANK")
# SLURM's variables in a single-task job. With these, Lightning still requeues the job on a timeout.
SINGLE_TASK_VARIABLES = {"SLURM_NTASKS": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}


def is_main_process() -> bool:
    """Return whether this is rank 0, from the environment, so that it is known before the Trainer exists."""
    if "RANK" in os.environ:
        return os.environ["RANK"] == "0"
    return all(os.environ.get(name, "0") == "0" for name in ("LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))


def is_srun_task() -> bool:
    """Return whether srun has started this process as one of several tasks."""
    return "SLURM_STEP_ID" in os.environ and os.environ.get("SLURM_NTASKS", "1") != "1"


@contextmanager
def isolate_ranks(trainer: TrainerConfig) -> Iterator[None]:
    """Mask the rank variables that do not belong to `trainer`, so that a single-device run is rank 0 in any task."""
    from lightning.fabric.utilities import rank_zero

    rank_zero_only: Any = rank_zero.rank_zero_only
    previous_variables = {
        name: os.environ[name] for name in (*RANK_VARIABLES, *SINGLE_TASK_VARIABLES) if name in os.environ
    }
    previous_rank = rank_zero_only.rank  # read from the environment when Lightning was imported
    if not trainer.is_distributed:
        for name in RANK_VARIABLES:
            os.environ.pop(name, None)
    if not (trainer.is_distributed and is_srun_task()):
        os.environ.update({name: value for name, value in SINGLE_TASK_VARIABLES.items() if name in os.environ})
    if is_main_process():
        rank_zero_only.rank = 0
    try:
        yield
    finally:
        os.environ.update(previous_variables)
        rank_zero_only.rank = previous_rank


@contextmanager
def preserve_process_state() -> Iterator[None]:
    """Restore the random state, environment, warning filters, torch flags and SIGINT handler on exit."""
    import torch  # deferred, because a config error is reported through this module

    def get_determinism() -> tuple[bool, bool]:
        return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()

    def set_determinism(enabled: bool, warn_only: bool) -> None:
        if (enabled, warn_only) != get_determinism():  # setting it imports torch's compiler, which is slow
            torch.use_deterministic_algorithms(enabled, warn_only=warn_only)

    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        # Reading a GPU's random state would initialize CUDA, so it is saved only if CUDA is initialized already.
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
        stack.enter_context(torch.random.fork_rng(list(gpus)))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(_set_environment, dict(os.environ))
        stack.callback(disable_memory_reuse)
        # Lightning's Trainer sets these.
        stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        stack.callback(set_determinism, *get_determinism())
        handler = signal.getsignal(signal.SIGINT)  # after Ctrl-C, Lightning ignores any further one
        if handler is not None and threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGINT, handler)
        yield


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)
