"""The presets in conf/."""

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

from pneumo.cli.hydra_app import load_config
from pneumo.config.keys import flatten_config
from pneumo.models.classical import LabeledFeatures, expand_grid, fit_candidate
from pneumo.models.factory import build_model
from pneumo.utils.files import CONFIG_DIRECTORY
from support import TINY, get_error_message


def list_presets(group):
    return sorted(path.stem for path in (CONFIG_DIRECTORY / group).glob("[!_]*.yaml"))


@pytest.mark.parametrize("name", ["logistic", "logistic_gd", "knn", "svm", "forest"])
def test_classical_preset_search_separates_two_clusters(name):
    random, labels = np.random.default_rng(0), np.arange(40) % 2
    train, val = (LabeledFeatures(random.normal(size=(40, 3)) + 6 * labels[:, None] - 3, labels) for _ in range(2))
    model = load_config(f"model={name}").model
    trials = [fit_candidate(model.estimator, params, train, val, 0, 1) for params in expand_grid(model.params, 40)]
    assert max(trial.val_f1 for trial in trials) == 1


@pytest.mark.parametrize("name", sorted(set(list_presets("experiment")) - {"study"}))
def test_experiment_values_override_model_values(name):
    preset_values = OmegaConf.to_container(OmegaConf.load(CONFIG_DIRECTORY / f"experiment/{name}.yaml"))
    del preset_values["defaults"]
    assert (
        flatten_config(preset_values).items() <= flatten_config(load_config(f"experiment={name}").model_dump()).items()
    )


@pytest.mark.parametrize("name", ["cnn2", "ensemble", "resnet18"])
def test_best_experiment_keeps_network_and_optimizer_of_another_model(name):
    in_experiment, standalone = load_config("experiment=best", f"model={name}"), load_config(f"model={name}")
    assert (in_experiment.model, in_experiment.optim) == (standalone.model, standalone.optim)


def test_study_presets_match_their_names():
    for name in list_presets("study"):
        config = load_config(f"study={name}")
        assert name == (f"{config.model.name}_{config.features.name}" if config.features else config.model.name)


def test_excessive_depth_is_rejected_only_for_a_new_run(tmp_path):
    options = [
        "model=timm",
        "model.network.name=test_resnet",
        "model.network.pretrained=false",
        "model.network.depth=5",
    ]
    assert "depth must be at most 4" in get_error_message("train", *TINY[:3], *options, f"hydra.run.dir={tmp_path}")
    stored = build_model(load_config(*options).model, 32)  # as a stored run is opened
    assert stored.eval()(torch.zeros(1, 1, 32, 32)).shape == (1, 1)
