"""Run on a GPU with: PNEUMO_TEST_GPU=1 pytest tests/gpu"""

import os
import shutil
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import pneumo
from pneumo.callbacks.cuda_graph import GraphedStep
from pneumo.data.loader import Batch
from support import read_checkpoint, read_csv, read_metrics, train

pytestmark = pytest.mark.skipif(not os.environ.get("PNEUMO_TEST_GPU"), reason="PNEUMO_TEST_GPU is not set")
DEMO = ("data=demo", "data.demo.patients=120", "trainer=gpu", "report.images=false")
NOT_PRETRAINED = "model.network.pretrained=false"
NETWORKS = {
    "cnn2": ["model=cnn2"],
    "cnn4": ["model=cnn4"],
    "autoencoder": ["model=autoencoder"],
    "best": ["experiment=best", NOT_PRETRAINED],
    "quick": ["experiment=quick", NOT_PRETRAINED, "data.demo.sites=2"],
    "resnet18": ["model=resnet18", NOT_PRETRAINED],
    "densenet121": ["model=densenet121", NOT_PRETRAINED],
    "vit": ["model=vit", NOT_PRETRAINED],
    "ensemble": ["model=ensemble", NOT_PRETRAINED],
    "unet": ["model=unet", NOT_PRETRAINED],
    "focal": ["model=cnn2", "loss=focal"],
}


@pytest.fixture
def replay_spy():
    with mock.patch.object(
        torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=torch.cuda.CUDAGraph.replay
    ) as spy:
        yield spy


@pytest.mark.parametrize("name", NETWORKS)
def test_each_network_is_replayed_and_matches_cpu(name, tmp_path, synthetic_data, replay_spy):
    run = train(tmp_path / "run", *DEMO, *NETWORKS[name], "trainer.max_epochs=2", "+min_epoch_size=640")
    assert replay_spy.call_count >= 14
    on_gpu, on_cpu = (pneumo.load(run, device) for device in ("gpu", "cpu"))
    images = torch.rand(4, 1, 256, 256)
    torch.testing.assert_close(on_gpu.run_network(images).cpu(), on_cpu.run_network(images), atol=1e-3, rtol=1e-3)
    if name == "autoencoder":
        return
    pd.testing.assert_frame_equal(
        *(model.predict(synthetic_data / "images/test") for model in (on_gpu, on_cpu)), atol=1e-3
    )
    if name != "unet":
        file = next((synthetic_data / "images/test").glob("*/*"))
        np.testing.assert_allclose(on_gpu.explain(file).heatmap, on_cpu.explain(file).heatmap, atol=0.02)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_replayed_steps_match_eager_steps(precision, tmp_path, replay_spy):
    overrides = [*DEMO, "trainer.max_epochs=4", "+min_epoch_size=640", f"trainer.precision={precision}"]
    overrides.append("+trainer.deterministic=true")
    with mock.patch("pneumo.training.trainer._can_capture_step", return_value=False):
        eager = train(tmp_path / "eager", *overrides)
    assert not replay_spy.called
    replayed = train(tmp_path / "replayed", *overrides)
    torch.use_deterministic_algorithms(False)
    assert replay_spy.called
    for key in ("state_dict", "current_model_state"):
        torch.testing.assert_close(read_checkpoint(replayed, "last")[key], read_checkpoint(eager, "last")[key])


def test_steps_with_boxes_are_replayed(tmp_path, synthetic_data, replay_spy):
    table = pd.read_csv(synthetic_data / "lungs.csv").drop(columns="mask")
    table["path"] = [synthetic_data / path for path in table.path]
    table.loc[table.label == "PNEUMONIA", ["x", "y", "width", "height"]] = [20, 40, 30, 30]
    table.to_csv(tmp_path / "boxes.csv", index=False)
    run = train(tmp_path / "run", "experiment=best", NOT_PRETRAINED, "trainer=gpu", f"data.root={tmp_path}/boxes.csv")
    history = read_metrics(run)["history"]
    assert replay_spy.call_count > 100
    assert history[-1]["train/loss"] < history[0]["train/loss"]


def test_synchronizing_step_is_not_replayed(replay_spy):
    layer = nn.Linear(4, 1).cuda()

    def step(batch):
        outputs = layer(batch.images)
        return outputs.mean() * batch.targets.sum().item(), outputs

    replay = GraphedStep(step, layer.parameters())
    for index in range(6):
        values = torch.full((1,), index, device="cuda")
        replay(Batch(torch.rand(1, 4, device="cuda"), values, values, values))
        replay.set_gradients()
        assert layer.bias.grad.item() == index
    assert not replay_spy.called


def test_run_resumes_on_either_device(tmp_path):
    first = train(tmp_path / "first", *DEMO, "trainer.max_epochs=2", "+min_epoch_size=1000")
    for accelerator in ("gpu", "cpu"):
        run = shutil.copytree(first, tmp_path / accelerator)
        pneumo.train(f"resume={run}", "trainer.max_epochs=6", f"trainer.accelerator={accelerator}")
        history = read_metrics(run)["history"]
        assert history[:2] == read_metrics(first)["history"]
        assert history[5]["train/loss"] < history[0]["train/loss"]


def test_builtin_matches_cpu_and_fine_tunes(tmp_path, synthetic_data):
    tables = [pneumo.load("builtin", device).predict(synthetic_data / "images/test") for device in ("gpu", "cpu")]
    pd.testing.assert_frame_equal(*tables, atol=1e-4)
    run = train(tmp_path / "run", *DEMO, "init=builtin")
    assert read_metrics(run)["test"]["auroc"] > 0.8


def test_cross_validation_learns(tmp_path):
    run = train(tmp_path / "run", "data=demo", "data.demo.patients=300", "trainer=gpu", "folds=3")
    assert read_metrics(run)["out_of_fold"]["auroc"] > 0.75
    assert len(read_csv(run / "suspects.csv"))


@pytest.mark.parametrize("features", ["pca", "autoencoder"])
def test_classical_models_train_with_gpu_present(features, tmp_path):
    run = train(tmp_path / "run", "data=demo", "data.demo.patients=300", "model=svm", f"features={features}")
    assert read_metrics(run)["test"]["auroc"] > 0.5
