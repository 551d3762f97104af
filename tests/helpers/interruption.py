"""Interrupt a training run at a chosen epoch."""

from pneumo.callbacks.reproducibility import SeedEachEpoch


def run_before_epoch(monkeypatch, epoch, action):
    """Call `action` at the start of the zero-based `epoch`."""
    seed = SeedEachEpoch.on_train_epoch_start

    def on_train_epoch_start(self, trainer, task):
        seed(self, trainer, task)
        if trainer.current_epoch == epoch:
            action()

    monkeypatch.setattr(SeedEachEpoch, "on_train_epoch_start", on_train_epoch_start)
