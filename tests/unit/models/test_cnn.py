"""The reference CNNs against their specification."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pneumo.cli.hydra_app import load_config
from pneumo.models.cnn import Cnn2, Cnn4
from pneumo.models.factory import build_model
from pneumo.utils.errors import PneumoError


def test_cnn2_has_reference_parameter_count():
    assert sum(parameter.numel() for parameter in Cnn2(64).parameters()) == 2_116_833


@pytest.mark.parametrize("size", [81, 130, 240])
def test_cnn4_matches_reference_implementation(size):
    network, images = Cnn4(size, width=4).double(), torch.randn(2, 1, size, size).double()
    values = images
    for convolution in network.modules():
        if isinstance(convolution, nn.Conv2d):
            values = F.max_pool2d(F.relu(convolution(values)), 3, 3)
    for layer in list(network)[12:]:
        values = layer(values)
    torch.testing.assert_close(network(images), values, rtol=0, atol=1e-12)


def test_cnn4_has_2048_features_at_default_size():
    config = load_config("model=cnn4")
    assert config.data.size == 240
    model = build_model(config.model, 240)
    first_dense = next(layer for layer in model.network if isinstance(layer, nn.Linear))
    assert first_dense.in_features == 2048
    assert model(torch.zeros(1, 1, 240, 240)).shape == (1, 1)


@pytest.mark.parametrize(("network", "min_size"), [(Cnn2, 8), (Cnn4, 81)])
def test_reported_minimum_size_is_exact(network, min_size):
    assert network(min_size)(torch.rand(1, 1, min_size, min_size)).shape == (1, 1)
    with pytest.raises(PneumoError, match=f"minimum is {min_size}"):
        network(min_size - 1)
