"""The LightningModules and the DataModule with a Lightning Trainer, outside a run."""

import lightning
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import nn

import pneumo
from pneumo.modules.losses import Focal


def build_trainer(**options):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return lightning.Trainer(**{"max_epochs": 1, "accelerator": "cpu", **quiet, **options})


def build_linear_network(size=16):
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(size**2, 1))


def test_focal_loss_matches_hand_calculation():
    assert Focal(2)(torch.tensor([np.log(3)]), torch.tensor([1.0])) == pytest.approx(-(0.25**2) * np.log(0.75))
    logits, targets = torch.randn(5, 3), torch.arange(5) % 3
    assert Focal(0)(logits, targets) == pytest.approx(F.cross_entropy(logits, targets))


def test_trainer_fits_validates_tests_and_predicts(synthetic_data):
    data, task, trainer = (
        pneumo.XrayDataModule(synthetic_data / "images", size=16),
        pneumo.Classify(build_linear_network()),
        build_trainer(),
    )
    trainer.fit(task, data)
    assert trainer.validate(task, data, verbose=False)[0] == pytest.approx(
        {key: value for key, value in task.history[0].items() if "val/" in key}
    )
    expected = roc_auc_score(data.samples.rows("test").target, torch.cat(trainer.predict(task, data)))
    assert trainer.test(task, data, verbose=False)[0]["test/auroc"] == pytest.approx(expected)


@pytest.mark.parametrize(("task", "metric"), [("Segment", "test/dice"), ("Reconstruct", "test/loss")])
def test_segment_and_reconstruct_work_with_trainer(synthetic_data, task, metric):
    data = pneumo.XrayDataModule(synthetic_data / "lungs.csv", size=16, batch_size=4)
    torch.manual_seed(0)
    module = getattr(pneumo, task)(
        nn.Sequential(nn.Conv2d(1, 8, 5, padding=2), nn.ReLU(), nn.Conv2d(8, 1, 5, padding=2)), lr=0.02
    )
    trainer = build_trainer(max_epochs=5)
    trainer.fit(module, data)
    value = trainer.test(module, data, verbose=False)[0][metric]
    assert value > 0.6 if task == "Segment" else value < data.samples.pixels.var() / 255**2 / 2
    assert trainer.predict(module, data)[0].shape == (4, 1, 16, 16)


class BatchRecorder(lightning.Callback):
    def __init__(self):
        self.weights, self.sizes = [], []

    def on_train_batch_end(self, trainer, task, outputs, batch, index):
        self.weights.append(next(task.model.parameters()).detach().clone())
        self.sizes.append((trainer.current_epoch, batch.images.shape[-1]))

    def on_validation_batch_start(self, trainer, task, batch, index):
        self.sizes.append(("val", batch.images.shape[-1]))


def test_fitted_weights_are_the_moving_average_of_all_steps(synthetic_data):
    recorder, task = BatchRecorder(), pneumo.Classify(build_linear_network(), average_weights=True, lr=0.01)
    build_trainer(max_epochs=3, callbacks=recorder).fit(
        task, pneumo.XrayDataModule(synthetic_data / "images", size=16, batch_size=8)
    )
    average = 0
    for step, weights in enumerate(recorder.weights):
        average += (weights - average) * 10 / (10 + step)
    torch.testing.assert_close(next(task.model.parameters()), average)
    assert not torch.allclose(average, recorder.weights[-1], atol=1e-5)


def test_early_size_applies_only_to_early_training_epochs(synthetic_data):
    recorder, data = BatchRecorder(), pneumo.XrayDataModule(synthetic_data / "images", size=48, early_size=32)
    network = nn.Sequential(nn.AdaptiveAvgPool2d(16), build_linear_network())
    build_trainer(max_epochs=5, callbacks=recorder).fit(pneumo.Classify(network), data)
    assert set(recorder.sizes) == {(0, 32), (1, 32), (2, 32), (3, 48), (4, 48), ("val", 48)}


def test_module_selects_masks_after_datamodule_setup(synthetic_data):
    data = pneumo.XrayDataModule(synthetic_data / "lungs.csv", size=16, batch_size=4)
    assert next(iter(data.val_dataloader())).targets.shape == (4,)
    build_trainer().validate(pneumo.Segment(nn.Conv2d(1, 1, 1)), data, verbose=False)
    assert next(iter(data.val_dataloader())).targets.shape == (4, 1, 16, 16)
