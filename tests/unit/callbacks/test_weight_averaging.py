"""Weight averaging with a Lightning Trainer."""

import copy

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from torch import nn
from torch.utils.data import DataLoader

import pneumo
from pneumo.callbacks.weight_averaging import PolynomialWeightAveraging


class StateRecorder(lightning.Callback):
    def __init__(self):
        self.states = []

    def on_train_batch_end(self, trainer, module, *args):
        self.states.append(copy.deepcopy(module.model.state_dict()))

    def on_validation_epoch_end(self, trainer, module):
        self.validation_state = copy.deepcopy(module.model.state_dict())

    def on_train_end(self, trainer, module):
        self.final_state = copy.deepcopy(module.model.state_dict())


def build_network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Flatten(), nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))


def build_loader():
    images = torch.rand(4, 8, 1, 2, 2, generator=torch.Generator().manual_seed(0))
    return DataLoader([(batch, torch.arange(8) % 2) for batch in images], batch_size=None)


def fit_module(module, callbacks=(), ckpt_path=None, **options):
    trainer = lightning.Trainer(
        **{"max_epochs": 3, **options},
        accelerator="cpu",
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=any(isinstance(callback, ModelCheckpoint) for callback in callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, build_loader(), build_loader(), ckpt_path=ckpt_path)
    return trainer


@pytest.mark.parametrize("precision", ["32-true", "64-true"])
def test_parameters_and_buffers_are_averaged_by_default(precision):
    network, recorder = build_network(), StateRecorder()
    fit_module(pneumo.Classify(network, lr=0.1), [recorder], precision=precision)
    for key in ("1.weight", "2.running_mean"):
        expected = 0
        for step, state in enumerate(recorder.states):
            expected += (state[key] - expected) * 10 / (10 + step)
        for state in (network.state_dict(), recorder.validation_state, recorder.final_state):
            torch.testing.assert_close(state[key], expected)
        assert not torch.allclose(expected, recorder.states[-1][key])


def test_averaging_can_be_disabled():
    network, recorder = build_network(), StateRecorder()
    fit_module(pneumo.Classify(network, lr=0.1, average_weights=False), [recorder])
    torch.testing.assert_close(network.state_dict(), recorder.states[-1], atol=0, rtol=0)


def test_custom_averaging_callback_replaces_the_default():
    network, recorder = build_network(), StateRecorder()
    fit_module(pneumo.Classify(network, lr=0.1), [recorder, WeightAveraging(use_buffers=False)])
    expected = torch.stack([state["1.weight"] for state in recorder.states]).mean(0)
    torch.testing.assert_close(network.state_dict()["1.weight"], expected)


def test_weights_loaded_after_construction_are_trained():
    expected, network = build_network(seed=1), build_network(seed=0)
    module = pneumo.Classify(network)
    network.load_state_dict(expected.state_dict())
    fit_module(module)
    fit_module(pneumo.Classify(expected))
    torch.testing.assert_close(network.state_dict(), expected.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("weights_only", [True, False])
def test_checkpoint_reloads_the_averaged_weights(tmp_path, weights_only):
    module, saver = pneumo.Classify(build_network(), lr=0.1), ModelCheckpoint(tmp_path, save_weights_only=weights_only)
    trainer = fit_module(module, [saver])
    reloaded = pneumo.Classify.load_from_checkpoint(saver.best_model_path, model=build_network(seed=1))
    torch.testing.assert_close(reloaded.state_dict(), module.state_dict(), atol=0, rtol=0)
    untrained = pneumo.Classify(build_network(seed=2))
    (val_metrics,) = trainer.validate(untrained, build_loader(), ckpt_path=saver.best_model_path, verbose=False)
    assert val_metrics["val/loss"] == pytest.approx(module.history[-1]["val/loss"])


def test_weights_loaded_after_fit_are_saved(tmp_path):
    module, expected = pneumo.Classify(build_network()), build_network(seed=1).state_dict()
    trainer = fit_module(module)
    module.model.load_state_dict(expected)
    trainer.save_checkpoint(tmp_path / "saved.ckpt", weights_only=True)
    reloaded = pneumo.Classify.load_from_checkpoint(tmp_path / "saved.ckpt", model=build_network())
    torch.testing.assert_close(reloaded.model.state_dict(), expected, atol=0, rtol=0)


def test_resumed_fit_equals_uninterrupted_fit(tmp_path):
    expected, interrupted, resumed = (pneumo.Classify(build_network(), lr=0.1, schedule="constant") for _ in range(3))
    fit_module(expected)
    saver = ModelCheckpoint(tmp_path, save_on_train_epoch_end=True)
    fit_module(interrupted, [saver], max_epochs=1)
    fit_module(resumed, ckpt_path=saver.best_model_path)
    torch.testing.assert_close(resumed.state_dict(), expected.state_dict(), atol=0, rtol=0)


def test_average_follows_module_to_its_device():
    """Lightning calls `setup` while the module is still on the CPU. The meta device stands in for a GPU."""
    module, callback = pneumo.Classify(nn.Linear(4, 1)), PolynomialWeightAveraging()
    trainer = lightning.Trainer(accelerator="cpu", logger=False)
    callback.setup(trainer, module, "fit")
    callback.on_train_start(trainer, module.to("meta"))
    checkpoint = {"state_dict": {}}
    callback.on_save_checkpoint(trainer, module, checkpoint)
    assert {tensor.device.type for tensor in checkpoint["state_dict"].values()} == {"meta"}
