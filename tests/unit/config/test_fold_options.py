import pytest

from pneumo.cli.hydra_app import load_config
from pneumo.utils.errors import PneumoError


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["folds=1"], "folds must be greater than or equal to 2"),
        (["folds=5", "model=unet"], "folds is for classifiers"),
        (["folds=5", "data.fold=1"], "leave out data.fold"),
        (["folds=5", "data.test_share=0.3"], "data.test_share would have no effect"),
        (["folds=5", "trainer=ddp"], "cannot train with trainer=ddp"),
    ],
)
def test_options_incompatible_with_folds_are_rejected(overrides, message):
    with pytest.raises(PneumoError, match=message):
        load_config("data=demo", *overrides)
