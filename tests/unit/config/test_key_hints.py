"""Overrides that a user of lightning-hydra-template types."""

import pytest

from pneumo.cli.hydra_app import load_config
from pneumo.training.trainer import validate_trainer_config
from pneumo.utils.errors import PneumoError


@pytest.mark.parametrize("prefix", ["", "+"])
@pytest.mark.parametrize(
    ("override", "expected_hint"),
    [
        ("ckpt_path=last.ckpt", "resume=RUN"),
        ("data.num_workers=4", "threads=N"),
        ("tags=[a,b]", "logger.wandb.tags=[a,b]"),
        ("paths.data_dir=images", "data.root=PATH"),
        ("paths.log_dir=logs", "hydra.run.dir=DIR"),
        ("model.optimizer.lr=0.01", "optim.lr"),
        ("model.net.lin1_size=64", "under model.network"),
        ("callbacks.early_stopping.patience=3", "callbacks.patience"),
        ("trainer.gpus=1", "trainer=gpu"),
        ("hparams_search=mnist_optuna", "search=optuna"),
        ("logger.wandb.project=a", "logger=wandb"),
        ("logger.mlflow.tracking_uri=a", "MLFLOW_TRACKING_URI"),
    ],
)
def test_template_key_gets_a_hint(prefix, override, expected_hint):
    with pytest.raises(PneumoError) as raised:
        validate_trainer_config(load_config("data=demo", prefix + override))
    message = str(raised.value)
    assert message.startswith(f"there is no config key {override.partition('=')[0]}; ")
    assert expected_hint in message
    assert "nearest" not in message
    assert "write +" not in message


@pytest.mark.parametrize(
    ("override", "message"),
    [("logger=null", "write '~logger'"), ("data=3", "preset in conf/data/"), ("model.network=3", "model.network must")],
)
def test_scalar_in_place_of_a_preset_or_section_is_rejected(override, message):
    with pytest.raises(PneumoError, match=message):
        load_config(override)


def test_plus_is_suggested_only_for_arguments_that_the_trainer_has():
    with pytest.raises(PneumoError, match=r"^to pass trainer.min_epochs .* write \+trainer.min_epochs$"):
        load_config("data=demo", "trainer.min_epochs=2")
    with pytest.raises(PneumoError, match=r"; the nearest is [\w.]+$"):
        load_config("data=demo", "trainer.track_grad_norm=2")
