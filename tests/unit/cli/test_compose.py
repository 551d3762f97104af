"""Composition inside a caller's Hydra application."""

import sys

import hydra

from pneumo.cli.hydra_app import load_config


def test_calling_application_keeps_its_search_path_and_job_name(tmp_path, monkeypatch):
    (tmp_path / "train.yaml").write_text("owner: caller\n")  # pneumo's primary config has the same name
    monkeypatch.setattr(sys, "argv", ["app", f"hydra.run.dir={tmp_path}/run", "hydra/job_logging=none"])
    sys.argv.append("hydra/hydra_logging=none")
    results = []

    @hydra.main(str(tmp_path), "train")
    def run_application(config):
        before = hydra.compose("train", return_hydra_config=True)
        seed = load_config("data=demo", "seed=7").seed
        after = hydra.compose("train", return_hydra_config=True)
        results.append((seed, after.owner, after.hydra.job.name == before.hydra.job.name != "train"))

    run_application()
    assert results == [(7, "caller", True)]
