"""A loop over batches releases the free memory of a fragmented heap, and keeps the memory that it reuses."""

import subprocess
import sys

import pytest

from pneumo.utils.memory import LIBC

pytestmark = pytest.mark.skipif(not LIBC, reason="only glibc keeps the memory")

# A new process has no free blocks from other tests. Each array is larger than the last, and a result pins its block.
LOOP = """
import resource, sys
import numpy as np, psutil
from pneumo.utils.memory import enable_memory_reuse
from pneumo.utils.threads import iter_batches

enable_memory_reuse()
growth, results, peak = int(sys.argv[1]), [], 0
for (index,) in iter_batches(np.arange(30), 1):
    activations = np.ones(2 * 10**7 + growth * index, np.uint8)
    if growth:
        results.append(np.empty(len(activations) + 1000, np.uint8))  # untouched, so it takes no resident memory
    del activations
    peak = max(peak, psutil.Process().memory_info().rss)
    if index == 4:  # the baseline has settled
        first, first_faults = peak, resource.getrusage(resource.RUSAGE_SELF).ru_minflt
print(peak - first, resource.getrusage(resource.RUSAGE_SELF).ru_minflt - first_faults)
"""


def run_loop(growth):
    output = subprocess.run([sys.executable, "-c", LOOP, str(growth)], check=True, capture_output=True).stdout
    return [int(value) for value in output.split()]


def test_fragmentation_is_bounded():
    added_bytes, _ = run_loop(growth=10**5)
    assert added_bytes < 2 * 10**8  # the 25 later arrays take 5e8


def test_steady_loop_reuses_its_pages():
    _, fault_count = run_loop(growth=0)
    assert fault_count < 100  # with huge pages, one array alone takes 10
