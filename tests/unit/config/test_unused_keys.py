"""Keys that a run does not read are rejected as overrides, and are omitted from the report."""

import shlex

import pytest

from pneumo import PneumoError
from pneumo.cli.hydra_app import load_config
from pneumo.config.keys import is_under
from pneumo.config.unused_keys import select_used_config
from support import STORED_RUNS

STORED_RUN = STORED_RUNS / "format3/cnn2"
TRAINING_KEYS = ["optim.name", "optim.lr", "augment", "callbacks", "data.batch_size"]


@pytest.mark.parametrize(
    ("overrides", "expected", "unexpected"),
    [
        ("model=cnn2", [*TRAINING_KEYS, "data.download", "target_sensitivity"], ["false_alarms"]),
        ("model=cnn2 data.root=labels.csv", ["data.root"], ["data.download"]),
        ("model=logistic", ["model.params", "features", "optim.balance_classes"], [*TRAINING_KEYS, "trainer"]),
        ("model=svm features=autoencoder", ["features.training"], ["optim.name", "augment"]),
        (f"init='{STORED_RUN}' trainer.max_epochs=0", ["init", "threshold"], ["optim", "augment", "callbacks"]),
        ("model=unet data=demo", ["optim.name", "optim.balance_classes"], ["target_sensitivity", "prevalence"]),
        ("model=autoencoder", ["optim.name"], ["augment", "threshold", "target_sensitivity"]),
        ("model=logistic folds=3", ["folds"], ["data.test_share", "data.fold"]),
        ("model=cnn2 +optim._target_=torch.optim.RMSprop", ["optim._target_", "optim.lr"], ["optim.name"]),
    ],
    ids=["network", "root", "classical", "features", "recalibration", "unet", "autoencoder", "folds", "optimizer"],
)
def test_select_used_config(overrides, expected, unexpected):
    keys = select_used_config(load_config(*shlex.split(overrides)))
    assert [section for section in expected if not any(is_under(key, [section]) for key in keys)] == []
    assert [key for key in keys if is_under(key, unexpected)] == []


@pytest.mark.parametrize(
    "command",
    [
        "model=svm loss=focal",
        "model=unet target_sensitivity=0.9",
        "model=autoencoder augment=light",
        "model=autoencoder augment._target_=torch.nn.Identity",
        "model=resnet18 model.network.frozen=true model.network.frozen_stages=2",
        "model=ensemble model.network.frozen=true optim.layer_decay=0.5",
        "model=knn features=pixels +features.components=10",
        "model=knn +features.run=elsewhere",
        "model=knn data.size=32 features.size=48",
        "model=knn features=autoencoder features.run=elsewhere features.training.optim.lr=0.1",
        "model=svm model.params.kernel=rbf model.params.degree=3",
        "data.test_site=south data.test_share=0.3",
        "optim._target_=torch.optim.Rprop optim.weight_decay=0.1",
        "optim.scheduler._target_=torch.optim.lr_scheduler.StepLR optim.schedule=cosine",
        "optim.scheduler.interval=step",
    ],
)
def test_unused_override_is_rejected(command):
    *others, last = command.split()
    load_config(*others)
    with pytest.raises(PneumoError, match=f"^{last.lstrip('+').partition('=')[0]} would have no effect"):
        load_config(*others, last)


def test_unused_preset_value_is_accepted():
    assert load_config("model=resnet18_fast", "model.network.frozen=true").model.network.arguments["frozen"]
