"""Device capabilities."""

import pytest
import torch

from pneumo.utils.hardware import disable_tf32, has_kernels


@pytest.mark.parametrize(
    ("capability", "usable"),
    [((6, 1), False), ((7, 0), False), ((7, 5), True), ((8, 9), True), ((11, 0), False), ((13, 0), True)],
)
def test_gpu_requires_matching_kernels(capability, usable):
    assert has_kernels(capability, ["sm_75", "sm_86", "sm_100", "sm_120", "compute_120"]) == usable


def test_tf32_is_disabled_and_restored():
    before = torch.backends.cudnn.conv.fp32_precision
    with disable_tf32():
        assert torch.backends.cudnn.conv.fp32_precision == "ieee" != before
    assert torch.backends.cudnn.conv.fp32_precision == before
