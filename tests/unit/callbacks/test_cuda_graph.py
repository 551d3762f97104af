"""Which steps are replayed as CUDA graphs. These tests need no GPU."""

import copy

import lightning
import pytest
import torch
from torch import nn

import pneumo
from pneumo.callbacks import cuda_graph
from pneumo.cli.hydra_app import load_config
from pneumo.training.trainer import _can_capture_step


class CustomOptimizer(torch.optim.SGD):
    pass


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], True),
        (["optim._target_=torch.optim.RMSprop"], True),
        (["optim.scheduler._target_=mine.Schedule"], True),
        ([f"optim._target_={__name__}.CustomOptimizer"], False),
        (["loss._target_=mine.Smoothed"], False),
        (["+trainer.accumulate_grad_batches=2"], False),
        (["+trainer.detect_anomaly=true"], False),
    ],
)
def test_only_steps_without_custom_code_are_captured(overrides, expected):
    assert _can_capture_step(load_config("data=demo", *overrides)) is expected


class EagerStep:
    """Has the interface of `GraphedStep`, and runs on a CPU."""

    step_count = 0

    def __init__(self, step, parameters, scaler):
        self.step, self.parameters = step, list(parameters)

    def __call__(self, batch):
        EagerStep.step_count += 1
        loss, outputs = self.step(batch)
        self.gradients = torch.autograd.grad(loss, self.parameters)
        return loss.detach(), outputs.detach()

    set_gradients = cuda_graph.GraphedStep.set_gradients


def test_callback_replaces_only_training_steps_and_keeps_parameter_addresses(monkeypatch):
    monkeypatch.setattr(cuda_graph, "GraphedStep", EagerStep)
    loader = torch.utils.data.DataLoader([(torch.rand(4, 1, 2, 2), torch.arange(4) % 2)] * 2, None)
    network = nn.Sequential(nn.Flatten(), nn.Linear(4, 1))
    expected, module = pneumo.Classify(copy.deepcopy(network)), pneumo.Classify(network)
    addresses = [parameter.data_ptr() for parameter in network.parameters()]
    options = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    for candidate, callbacks in ((expected, []), (module, [cuda_graph.CudaGraphReplay()])):
        lightning.Trainer(max_epochs=3, accelerator="cpu", callbacks=callbacks, **options).fit(
            candidate, loader, loader
        )
    assert EagerStep.step_count == 6
    assert module.history == expected.history
    assert [parameter.data_ptr() for parameter in network.parameters()] == addresses
    torch.testing.assert_close(module.state_dict(), expected.state_dict(), atol=0, rtol=0)
