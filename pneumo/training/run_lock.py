"""Lock a run directory for the duration of a job, and write its train.log and error.txt."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from pneumo.checkpoints.run_directory import RunDirectory
from pneumo.config.keys import JsonDict
from pneumo.training.processes import is_main_process
from pneumo.utils.errors import PneumoError
from pneumo.utils.files import write_text
from pneumo.utils.log import PACKAGE_LOGGER, set_progress
from pneumo.utils.outputs import REPORT_FILES, check_replaceable, make_output_directory, record_outputs

log = logging.getLogger(__name__)

RESULT_FILES = (
    *REPORT_FILES,
    "validation.csv",
    "suspects.csv",
    "left_out.csv",
    "predictions.csv",
    "changed.csv",
    "metrics.json",
)
RUN_FILES = (*RESULT_FILES, ".hydra/*.yaml", "train.log", "error.txt", "split.csv", "hparams.yaml", "fit-profile.txt")
# The root logger, and those that have separate handlers.
LIBRARY_LOGGERS = ("", "lightning", "lightning.pytorch", "lightning.fabric")
# Lightning converts SIGTERM and Ctrl-C to SystemExit with these codes.
LIGHTNING_EXIT_CODES = (None, 1)


@dataclass
class Sweep:
    directory: Path
    swept: JsonDict  # this job's values of the swept keys


@contextmanager
def record_config_error(directory: RunDirectory) -> Iterator[None]:
    """Write a `PneumoError` to error.txt, which `compare` reads, if `directory` is unused. Then re-raise it."""
    try:
        yield
    except PneumoError as error:
        if is_main_process() and not directory.is_started:
            with suppress(PneumoError):
                check_replaceable(directory.path, "train", RUN_FILES, [])
                with lock_run_directory(directory):
                    raise error
        raise


@contextmanager
def lock_run_directory(directory: RunDirectory, part_of: RunDirectory | None = None) -> Iterator[None]:
    """Lock a directory, log to its train.log, and write any exception to its error.txt. Other ranks are silenced.

    Args:
        directory: The directory of a run or of a fold.
        part_of: For a fold, its run, which the message after an interrupt names.
    """
    if not is_main_process():
        set_progress(None)
        with _redirect_logs(logging.NullHandler()):
            yield
        return
    make_output_directory(directory.path)
    directory.hydra_directory.mkdir(exist_ok=True)
    try:
        lock = FileLock(directory.lock).acquire(blocking=False)
    except Timeout:
        raise PneumoError(f"another process is training in {directory.path}") from None
    with lock, record_outputs(directory.path, "train", RUN_FILES):
        directory.failure.unlink(missing_ok=True)
        try:
            with _redirect_logs(logging.FileHandler(directory.log, encoding="utf-8", errors="backslashreplace")):
                yield
        except Exception as error:
            if not directory.is_finished:
                with suppress(PneumoError):  # the disk may be full
                    write_text(directory.failure, f"{error}\n")
            raise
        except (KeyboardInterrupt, SystemExit) as interrupt:
            if isinstance(interrupt, SystemExit) and interrupt.code not in LIGHTNING_EXIT_CODES:
                raise  # submitit exits after it has requeued the job, and reads the code
            log.info(f"Stopped. Continue with resume={(part_of or directory).path}")
            raise KeyboardInterrupt from None


@contextmanager
def _redirect_logs(handler: logging.Handler) -> Iterator[None]:
    """Add `handler` to the package's logger, and send library logs and Python warnings only to it."""
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    with ExitStack() as stack:
        stack.callback(_close_handler, handler)
        PACKAGE_LOGGER.addHandler(handler)
        stack.callback(PACKAGE_LOGGER.removeHandler, handler)
        for logger in map(logging.getLogger, LIBRARY_LOGGERS):
            stack.callback(setattr, logger, "handlers", logger.handlers)
            stack.callback(setattr, logger, "propagate", logger.propagate)
            logger.handlers = [handler]
            logger.propagate = False
        stack.callback(setattr, logging, "raiseExceptions", logging.raiseExceptions)
        logging.raiseExceptions = False  # a full disk is reported once, by the next write
        stack.callback(setattr, warnings, "showwarning", warnings.showwarning)
        warnings.showwarning = _log_warning
        yield


def _log_warning(
    message: Warning | str,
    category: type[Warning],
    filename: str,
    lineno: int,
    file: object = None,
    line: str | None = None,
) -> None:
    log.debug(warnings.formatwarning(message, category, filename, lineno, line))


def _close_handler(handler: logging.Handler) -> None:
    with suppress(OSError):  # the disk may be full
        handler.close()
