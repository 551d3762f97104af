"""`pneumo.train`, called from another program."""

import logging
import os
import random
import sys
import warnings

import hydra
import numpy as np
import pytest
import torch
from hydra.core.global_hydra import GlobalHydra

import pneumo
from support import TINY

ONE_EPOCH = (*TINY, "trainer.max_epochs=1", "test=false")


def get_process_state():
    return {
        "random": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "logging": (logging.raiseExceptions, list(logging.root.handlers), logging.root.level),
        "warnings": (warnings.showwarning, list(warnings.filters)),
        "torch": (
            torch.are_deterministic_algorithms_enabled(),
            torch.backends.cudnn.benchmark,
            torch.get_num_threads(),
        ),
        "process": (dict(os.environ), list(sys.path), list(sys.argv)),
        "hydra": (GlobalHydra.instance().hydra, hydra.version.getbase()),
    }


def test_train_accepts_config_dir_and_restores_process_state(tmp_path, monkeypatch):
    (tmp_path / "my conf/augment").mkdir(parents=True)
    (tmp_path / "my conf/augment/turned.yaml").write_text("defaults: [none, _self_]\nrotation: 33.0\n")
    monkeypatch.setenv("SLURM_PROCID", "1")
    options = ["--config-dir", str(tmp_path / "my conf"), "augment=turned", "+trainer.deterministic=true"]
    with hydra.initialize_config_dir(str(tmp_path)):
        before = get_process_state()
        run = pneumo.train(*ONE_EPOCH, *options, f"hydra.run.dir={tmp_path}/run")
        assert get_process_state() == before
    assert pneumo.load(run).config.augment.rotation == 33
    with pytest.raises(pneumo.PneumoError, match="makes one run"):
        pneumo.train("-m", *ONE_EPOCH)
