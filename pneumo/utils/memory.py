"""Tune glibc's allocator for large activations, and bound its fragmentation. Other C libraries are left as they are."""

import ctypes
import platform
from pathlib import Path

LIBC = ctypes.CDLL("libc.so.6") if platform.libc_ver()[0] == "glibc" else None
# The parameters of mallopt, from malloc.h.
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -2, -3, -4
MAX_HEAP_GROWTH = 1.25
PAGE_COUNTS_FILE = Path("/proc/self/statm")


class HeapTrimmer:
    """Returns free memory to the operating system whenever the process has grown by MAX_HEAP_GROWTH.

    A small result that outlives its batch keeps glibc from reusing the freed activations beside it. Without trims, a
    loop can grow by its activations in every batch: by gigabytes, for one validation of cnn4.
    """

    def __init__(self) -> None:
        self.baseline_page_count: int | None = None

    def trim(self) -> None:
        if LIBC:
            LIBC.malloc_trim(0)
        self.baseline_page_count = None

    def trim_if_grown(self) -> None:
        """Call this between batches. The first call after a trim sets the baseline, so that it includes a batch."""
        if not LIBC:
            return
        _, resident, file_backed = map(int, PAGE_COUNTS_FILE.read_bytes().split()[:3])  # faster than psutil
        if self.baseline_page_count is None:
            self.baseline_page_count = resident - file_backed
        elif resident - file_backed > MAX_HEAP_GROWTH * self.baseline_page_count:
            self.trim()


heap_trimmer = HeapTrimmer()


def enable_memory_reuse() -> None:
    """Stop glibc from calling mmap for each large tensor. For cnn4, the page faults double the time."""
    heap_trimmer.trim()  # of a sweep's previous job
    if LIBC:
        LIBC.mallopt(M_MMAP_MAX, 0)
        LIBC.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        LIBC.mallopt(M_TOP_PAD, 2**26)


def disable_memory_reuse() -> None:
    """Undo `enable_memory_reuse`. glibc's thresholds are no longer dynamic, so they get their typical values."""
    if LIBC:
        LIBC.mallopt(M_MMAP_MAX, 2**16)
        LIBC.mallopt(M_MMAP_THRESHOLD, 2**25)
        LIBC.mallopt(M_TRIM_THRESHOLD, 2**26)
        LIBC.mallopt(M_TOP_PAD, 2**17)
    heap_trimmer.trim()
