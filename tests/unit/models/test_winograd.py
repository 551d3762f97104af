"""Winograd convolution against PyTorch's direct one."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from pneumo.models import winograd
from pneumo.models.winograd import WinogradMode, convolve_winograd


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("shape", [(2, 3, 8, 8), (1, 2, 1, 1), (3, 2, 7, 10), (5, 2, 64, 61)])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_output_and_gradients_match_direct_convolution(shape, memory_format):
    images = torch.randn(shape, dtype=torch.float64).to(memory_format=memory_format)
    inputs = [value.double().requires_grad_() for value in (images, torch.randn(4, shape[1], 3, 3), torch.randn(4))]
    expected, actual = F.conv2d(*inputs, padding=1), convolve_winograd(*inputs)
    torch.testing.assert_close(actual, expected)
    gradient = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, gradient) for output in (actual, expected)))


def test_second_derivatives_match_finite_differences():
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(1, 1, 5, 5), (1, 1, 3, 3)]]
    assert torch.autograd.gradgradcheck(convolve_winograd, inputs)


@pytest.mark.parametrize(
    ("options", "is_replaced"),
    [
        ({}, True),
        ({"stride": 2}, False),
        ({"padding": 0}, False),
        ({"padding": 1, "dilation": 2}, False),
        ({"groups": 2}, False),
        ({"kernel_size": 5}, False),
        ({"padding_mode": "reflect"}, False),
    ],
)
def test_mode_preserves_each_kind_of_convolution(options, is_replaced, monkeypatch):
    calls = []
    monkeypatch.setattr(winograd, "convolve_winograd", lambda *args: calls.append(args) or convolve_winograd(*args))
    layer, images = nn.Conv2d(64, 64, **{"kernel_size": 3, "padding": 1} | options), torch.randn(6, 64, 16, 16)
    with WinogradMode():
        actual = layer(images)
    assert bool(calls) == is_replaced
    torch.testing.assert_close(actual, layer(images), rtol=0, atol=1e-4)


def test_output_has_the_memory_format_of_a_direct_convolution():
    layer, images = nn.Conv2d(64, 64, 3, padding=1), torch.randn(6, 64, 16, 16)
    for memory_format in (torch.contiguous_format, torch.channels_last):
        layer.to(memory_format=memory_format)
        with WinogradMode():
            actual = layer(images)
        assert actual.stride() == layer(images).stride()  # a custom network may call `view` on it


@pytest.mark.parametrize(
    "run_layer",
    [
        lambda layer, images: checkpoint(layer, images, use_reentrant=False),
        lambda layer, images: torch.vmap(layer)(images[None]),
    ],
    ids=["checkpoint", "vmap"],
)
def test_mode_supports_transformed_networks(run_layer):
    layer, images = nn.Conv2d(64, 64, 3, padding=1), torch.randn(6, 64, 16, 16)
    with WinogradMode():
        loss = run_layer(layer, images).square().mean()
    loss.backward()
    torch.testing.assert_close(layer.weight.grad, *torch.autograd.grad(layer(images).square().mean(), layer.weight))
