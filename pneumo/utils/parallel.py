"""Apply a function to many items, in threads or in worker processes.

Decoding a small image is mostly Python code, which threads cannot run in parallel. Processes can, but start slowly.
"""

import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import batched
from pathlib import Path

import psutil
from PIL import ImageFile

from pneumo.utils.threads import POOL_SIZE, get_max_process_count, worker_seconds

# Two processes recover their start-up time after about this many small images.
MIN_ITEMS_FOR_PROCESSES = 500
ITEMS_PER_PROCESS_TASK = 8
MAX_PENDING_ITEMS = 128


def map_in_parallel[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], total_count: int | None = None
) -> Iterator[Result]:
    """Yield `function` of each of `items`, in order.

    Args:
        function: It may be pickled, so it should bind only small values, and its module should not import torch.
        items: The arguments.
        total_count: The item count of the whole job, if `items` is one part of it. 0 forces threads.
    """
    is_large = (len(items) if total_count is None else total_count) >= MIN_ITEMS_FOR_PROCESSES
    if items and is_large and not multiprocessing.current_process().daemon:  # a daemon cannot start processes
        import loky  # unlike multiprocessing, it does not import the user's script again

        if (process_count := min(get_max_process_count(), loky.cpu_count())) > 1:
            arguments = [os.getpid(), Path.cwd(), ImageFile.LOAD_TRUNCATED_IMAGES]
            executor = loky.get_reusable_executor(process_count, initializer=_initialize_worker, initargs=arguments)
            yield from _map_batches(executor, function, items, ITEMS_PER_PROCESS_TASK)
            return
    with ThreadPoolExecutor(POOL_SIZE) as executor:
        yield from _map_batches(executor, function, items, 1)


def _map_batches[Item, Result](
    executor: Executor, function: Callable[[Item], Result], items: Sequence[Item], batch_size: int
) -> Iterator[Result]:
    pending: deque[Future[tuple[list[Result], int, float]]] = deque()

    def collect_oldest() -> list[Result]:
        results, process_id, seconds = pending.popleft().result()
        if process_id != os.getpid():
            worker_seconds[process_id] = seconds
        return results

    for batch in batched(items, batch_size):
        pending.append(executor.submit(_run_batch, function, batch))
        if len(pending) * batch_size > MAX_PENDING_ITEMS:
            yield from collect_oldest()
    while pending:
        yield from collect_oldest()


def _run_batch[Item, Result](
    function: Callable[[Item], Result], batch: Sequence[Item]
) -> tuple[list[Result], int, float]:
    """Return the results for `batch`, and the ID and the cumulative CPU time of the process."""
    return list(map(function, batch)), os.getpid(), time.process_time()


def _initialize_worker(parent_id: int, working_directory: Path, load_truncated_images: bool) -> None:
    """Copy the parent's settings that affect decoding. loky replaces its workers when an argument changes."""
    os.chdir(working_directory)
    ImageFile.LOAD_TRUNCATED_IMAGES = load_truncated_images
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports Ctrl-C
    threading.Thread(target=_exit_with_parent, args=[parent_id], daemon=True).start()


def _exit_with_parent(parent_id: int) -> None:
    """A worker whose parent was killed would otherwise block forever on its full result pipe."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_id)
        while parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(1)
    os._exit(1)
