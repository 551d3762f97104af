"""What to write in place of the config keys of lightning-hydra-template and of Lightning's tutorials."""

TRACKER_HINT = "logger={0} has the keys of conf/logger/{0}.yaml"
TAGS_HINT = (
    "tags belong to a logger, as in logger=wandb 'logger.wandb.tags=[a,b]' or logger=mlflow +logger.mlflow.tags.a=b"
)
# Each hint applies to its keys, and to all keys below them. The longest key decides.
KEY_HINTS: dict[tuple[str, ...], str] = {
    ("ckpt_path", "trainer.resume_from_checkpoint", "train"): (
        "resume=RUN continues a run, init=RUN fine-tunes its model, and pneumo evaluate RUN DATA only tests it"
    ),
    ("tags", "logger.tags"): TAGS_HINT,
    ("task_name", "name", "paths"): "hydra.run.dir=DIR names the run's directory",
    ("paths.data_dir", "data_dir", "data.data_dir"): "data.root=PATH selects a directory or a label table",
    ("datamodule",): "the section is named data, as in data.batch_size=64",
    ("data._target_",): "data.source._target_ names a function that returns a label table",
    ("data.num_workers", "data.pin_memory", "data.persistent_workers", "data.prefetch_factor", "num_workers"): (
        "remove it, as images are decoded once into a cache and need no loader workers. threads=N limits the CPU"
    ),
    ("data.train_val_test_split",): "data.val_share and data.test_share set the fractions of patients",
    ("model._target_",): "model.network._target_ names an nn.Module, and task._target_ a LightningModule",
    ("model.net",): "the network and its arguments are under model.network",
    ("model.optimizer", "model.lr", "model.weight_decay", "optimizer"): (
        "use optim.lr, optim.weight_decay, and optim.name or optim._target_"
    ),
    ("model.scheduler",): "use optim.schedule, or optim.scheduler._target_ with +optim.scheduler.ARGUMENT",
    ("model.compile",): "remove it, as pneumo does not use torch.compile. On a GPU, it replays a CUDA graph",
    ("callbacks.early_stopping", "callbacks.model_checkpoint"): (
        "callbacks.monitor and callbacks.mode select the best checkpoint, and callbacks.patience sets early stopping"
    ),
    ("callbacks.model_summary",): "remove it, as train.log always has the model summary",
    ("callbacks.rich_progress_bar",): "+trainer.enable_progress_bar=false hides the progress bar",
    ("trainer.gpus",): "use trainer=gpu, 'trainer.devices=[1]' for one GPU, or trainer=ddp for all",
    ("hparams_search",): "search=optuna searches the keys of conf/search/optuna.yaml",
    ("optimized_metric",): "remove it, as search=optuna maximizes the validation objective in metrics.json",
    ("extras", "print_config"): "remove it. --cfg job prints the config, and library warnings go to train.log",
    ("logger.wandb",): TRACKER_HINT.format("wandb"),
    ("logger.mlflow",): TRACKER_HINT.format("mlflow"),
    ("logger.mlflow.tags",): "with logger=mlflow, add each tag with a plus, as in +logger.mlflow.tags.a=b",
    ("logger.wandb.entity",): "set the environment variable WANDB_ENTITY",
    ("logger.mlflow.tracking_uri",): "set the environment variable MLFLOW_TRACKING_URI",
    ("logger.wandb.log_model", "logger.mlflow.log_model"): "remove it, as checkpoints stay in RUN/checkpoints",
}


def find_key_hint(key: str) -> str | None:
    """Return the hint for the unknown dotted `key`, or None if it has none."""
    hints = {name: hint for names, hint in KEY_HINTS.items() for name in names if f"{key}.".startswith(f"{name}.")}
    return hints[max(hints, key=len)] if hints else None
