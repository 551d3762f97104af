"""Custom schedulers, and the direction of a monitored metric."""

import math

import lightning
import pytest
import torch
from torch import nn

import pneumo
from pneumo.modules.optimizers import infer_monitor_mode

SCHEDULERS = "torch.optim.lr_scheduler."


class LearningRateRecorder(lightning.Callback):
    def __init__(self):
        self.learning_rates = []

    def on_train_batch_start(self, trainer, *args):
        self.learning_rates.append(trainer.optimizers[0].param_groups[0]["lr"])


def record_learning_rates(name, **kwargs):
    """Return the learning rates of three epochs with two steps each, from 0.1."""
    network, recorder = nn.Sequential(nn.Flatten(), nn.Linear(4, 1)), LearningRateRecorder()
    task = pneumo.Classify(network, lr=0.1, scheduler={"_target_": SCHEDULERS + name, **kwargs})
    batches = torch.utils.data.DataLoader([(torch.rand(4, 1, 2, 2), torch.arange(4) % 2)] * 2, None)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    lightning.Trainer(max_epochs=3, accelerator="cpu", callbacks=recorder, **quiet).fit(task, batches, batches)
    assert all(parameter.requires_grad for parameter in network.parameters())  # the user can train it further
    return recorder.learning_rates


def test_schedulers_step_by_epoch_or_by_step():
    assert record_learning_rates("StepLR", step_size=1, gamma=0.5) == pytest.approx(
        [0.1, 0.1, 0.05, 0.05, 0.025, 0.025]
    )
    assert record_learning_rates("MultiStepLR", milestones=[2]) == pytest.approx([0.1] * 4 + [0.01] * 2)
    assert record_learning_rates("CosineAnnealingLR") == pytest.approx([0.1, 0.1, 0.075, 0.075, 0.025, 0.025])
    cosine = [0.05 * (1 + math.cos(math.pi * step / 6)) for step in range(6)]
    assert record_learning_rates("CosineAnnealingLR", interval="step") == pytest.approx(cosine)
    cycle = record_learning_rates("OneCycleLR", pct_start=0.5)
    assert (cycle[0], cycle[2], cycle[5]) == pytest.approx((0.1 / 25, 0.1, 0.1 / 25e4))


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        ("val/loss", "min"),
        ("val/box_loss", "min"),
        ("val/MSELoss", "min"),
        ("val/error_rate", "min"),
        ("val/Glossop/auroc", "max"),
        ("val/Kinloss/auroc", "max"),
        ("val/Glossop_auroc", "max"),
        ("val/dice", "max"),
    ],
)
def test_only_losses_and_errors_are_minimized(metric, expected):
    assert infer_monitor_mode(metric) == expected
