"""The config schema: each key's type, range and policy. conf/ repeats and documents the defaults."""

import math
from enum import Enum, auto
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from pneumo.config.label_overrides import decode_label
from pneumo.utils.errors import PneumoError

MAX_SIZE = 1024
MAX_FOLDS = 50
MAX_THREADS = 1024
DEFAULT_EPOCHS = 30  # where neither trainer.max_epochs nor a preset sets the epoch count


class Policy(Enum):
    RESUME = auto()  # resume=RUN may change it
    INIT = auto()  # init=RUN inherits it, unless the command overrides it
    NOT_COMPARED = auto()  # `compare` treats runs that differ only here as one configuration
    PATH = auto()  # stored as an absolute path; reports show only its last two components
    NETWORK = auto()  # read only where a network is trained
    CLASSIFIER = auto()  # read only by classifiers
    SEGMENTER = auto()  # read only by the U-Net


RESUME, INIT, NOT_COMPARED, PATH, NETWORK, CLASSIFIER, SEGMENTER = Policy

Fraction = Annotated[float, Field(gt=0, lt=1)]
FractionOrOne = Annotated[float, Field(gt=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
ScaleFactor = Annotated[float, Field(ge=1)]
Count = Annotated[int, Field(ge=1)]
ThreadCount = Annotated[int, Field(ge=1, le=MAX_THREADS)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
# Hydra parses a name such as 1 as a number.
Name = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) in (int, float) else value)]
ThresholdRule = Literal["sensitivity", "f1", "youden"]
TaskName = Literal["classify", "classical", "reconstruct", "segment"]
Role = Literal[
    "path",
    "label",
    "patient",
    "split",
    "site",
    "view",
    "sex",
    "age",
    "finding",
    "mask",
    "x",
    "y",
    "width",
    "height",
    "xmax",
    "ymax",
]


class ConfigSection(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, serialize_by_alias=True, defer_build=True
    )

    def find_changed_key(self, *keys: str) -> str | None:
        """Return the first of `keys` whose value is not its default, or None."""
        return next((key for key in keys if getattr(self, key) != type(self).model_fields[key].default), None)


class ComponentConfig(ConfigSection):
    """A custom object: its `_target_`, with its arguments as additional keys."""

    model_config = ConfigDict(extra="allow")
    target: str | None = Field(default=None, alias="_target_")

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    def find_unknown_keys(self) -> list[str]:
        """Return the additional keys that no `_target_` would receive."""
        return [] if self.target else list(self.arguments)


class LoggersConfig(ComponentConfig):
    """Loggers by name, and optionally one more whose `_target_` is at the top level."""

    def get_specs(self) -> list[dict[str, Any]]:
        named = {key: spec for key, spec in self.arguments.items() if isinstance(spec, dict) and "_target_" in spec}
        direct = {key: value for key, value in self.arguments.items() if key not in named}
        return [*named.values(), *([{"_target_": self.target, **direct}] if self.target else [])]

    def find_unknown_keys(self) -> list[str]:
        return [key for key in super().find_unknown_keys() if self.arguments[key] not in self.get_specs()]


class SourceConfig(ConfigSection):
    """How a source's rows become labeled samples."""

    columns: dict[Role, Name | None] = {}
    labels: Annotated[dict[Annotated[Name, AfterValidator(decode_label)], Name | None], RESUME] = {}
    label: Literal["cause"] | None = None
    findings: Literal["all"] | list[Name] = []
    images: Annotated[str | None, PATH, RESUME] = None
    positive: Name | None = None
    patient_pattern: Name | None = None
    patient_ids: Literal["shared", "per_site"] | None = None
    laterals: Literal["drop", "keep"] = "drop"
    uncertain: Literal["drop", "positive", "negative"] = "drop"
    other_findings: Literal["drop", "negative"] = "negative"
    subgroups: Annotated[list[Name], NOT_COMPARED] = []
    readers: Annotated[list[Name], NOT_COMPARED] = []


class DemoConfig(ConfigSection):
    patients: int = Field(default=900, ge=20, le=100_000)
    seed: Seed = 0
    masks: Literal["lungs", "opacities"] = "lungs"
    sites: int = Field(default=1, ge=1, le=4)


class DownloadConfig(ConfigSection):
    url: str
    sha256: str


class DataConfig(SourceConfig):
    root: Annotated[str | Annotated[list[str], Field(min_length=1)] | None, PATH, RESUME] = None
    source: ComponentConfig = ComponentConfig()
    demo: DemoConfig | None = None
    download: Annotated[DownloadConfig | None, NOT_COMPARED] = None
    sites: dict[Name, dict[str, Any]] = {}  # overrides of SourceConfig, by site
    split: Literal["patients", "random_images"] = "patients"
    balance_views: bool = True
    test_site: Name | None = None
    split_from: Annotated[str | None, PATH] = None
    size: Annotated[int, Field(ge=1, le=MAX_SIZE), INIT]
    crop: Annotated[Literal["lungs", "none"] | None, INIT] = None
    early_size: Annotated[Annotated[int, Field(ge=32, le=MAX_SIZE)] | None, INIT, NETWORK] = None
    batch_size: Annotated[Count, INIT, NETWORK] = 32
    split_seed: Seed = 0
    val_share: Fraction = 0.2
    test_share: Fraction = 0.2
    train_share: FractionOrOne = 1.0
    fold: Annotated[int, Field(ge=0), NOT_COMPARED] = 0
    skip_unreadable: Annotated[bool, NOT_COMPARED] = False

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        fold_count = math.floor(1 / self.val_share + 1e-9)
        if self.fold >= fold_count:
            raise PneumoError(f"data.fold must be below {fold_count}, as data.val_share is {self.val_share}")
        if self.demo and (self.root or self.source.target):
            raise PneumoError("data=demo generates its images: leave out data.root and data.source, or data=demo")
        if self.source.target and isinstance(self.root, list):
            raise PneumoError("data.source takes one data.root, to which its paths are relative")
        if self.split == "random_images" and (key := self.find_changed_key("test_site", "test_share", "split_from")):
            raise PneumoError(f"data.split=random_images makes a new split without a test set: remove data.{key}")
        return self


class AugmentConfig(ComponentConfig):
    """The built-in augmentation, optionally followed by a custom transform."""

    min_area: FractionOrOne = 1.0
    max_area: ScaleFactor = 1.0
    max_aspect: ScaleFactor = 1.0
    flip: bool = False
    rotation: NonNegative = 0.0
    brightness: NonNegative = 0.0
    contrast: NonNegative = 0.0
    gamma: NonNegative = 0.0
    sharpness: NonNegative = 0.0
    noise: NonNegative = 0.0
    local_contrast: float = Field(default=0.0, ge=0, le=1)
    uneven_light: NonNegative = 0.0
    glare: float = Field(default=0.0, ge=0, le=1)
    edges: float = Field(default=0.0, ge=0, le=1)


class SchedulerConfig(ComponentConfig):
    interval: Literal["step", "epoch"] | None = None
    monitor: str | None = None


class OptimConfig(ComponentConfig):
    name: Literal["adamw", "adam", "sgd"] = "adamw"
    lr: Positive = 0.001
    weight_decay: NonNegative = 0.05
    schedule: Literal["one_cycle", "cosine", "constant"] = "one_cycle"
    scheduler: SchedulerConfig = SchedulerConfig()
    head_lr_factor: Positive | None = None
    layer_decay: FractionOrOne = 1.0
    balance_classes: bool = True
    average_weights: bool = True


class TrainerConfig(ConfigSection):
    """Additional keys are passed to Lightning's Trainer."""

    model_config = ConfigDict(extra="allow")
    accelerator: Annotated[Literal["auto", "cpu", "gpu", "cuda", "mps"], RESUME] = "auto"
    devices: int | str | list[int] = 1
    num_nodes: Count = 1
    strategy: str = "auto"
    precision: Annotated[Literal["auto", 32, "32-true", "bf16-mixed", "16-mixed"], RESUME] = "auto"
    max_epochs: Annotated[int, Field(ge=0), RESUME] = DEFAULT_EPOCHS
    min_samples: Annotated[int, Field(ge=0), INIT] = 4800  # not passed to Lightning

    @property
    def is_distributed(self) -> bool:
        """Whether training is distributed over several processes."""
        if "ddp" in self.strategy or self.num_nodes != 1:
            return True
        if self.devices == 1:  # the default, which is validated without importing torch
            return False
        from pneumo.utils.hardware import count_devices

        return count_devices(self.accelerator, self.devices) > 1


class CallbacksConfig(ConfigSection):
    monitor: Annotated[str, INIT] = "val/loss"
    mode: Annotated[Literal["min", "max"] | None, INIT] = None
    patience: Count = 20
    extra: dict[str, ComponentConfig] = {}


class DebugConfig(ComponentConfig):
    images: Annotated[int, Field(ge=8)] | None = None
    overfit: Annotated[bool, NETWORK] = False
    profiler: Annotated[bool, NETWORK] = False


class ModelConfig(ConfigSection):
    name: Name
    task: TaskName
    standardise: bool = False
    flip_average: bool = False
    network: ComponentConfig | None = None
    estimator: str | None = None
    params: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        is_classical = self.task == "classical"
        for key in ("network",) if is_classical else ("estimator", "params"):
            if getattr(self, key):
                raise PneumoError(f"model={self.name} does not read model.{key}")
        if not (self.estimator if is_classical else self.network and self.network.target):
            raise PneumoError(f"model={self.name} needs model.{'estimator' if is_classical else 'network._target_'}")
        return self


class FeaturesConfig(ConfigSection):
    name: Literal["pca", "pixels", "autoencoder"]
    size: Count
    components: Count | None = None
    run: Annotated[str | None, PATH] = None
    training: dict[str, Any] | None = None


class ReportConfig(ConfigSection):
    images: Annotated[bool, RESUME] = True


class Config(ConfigSection):
    seed: Annotated[Seed, NOT_COMPARED] = 0
    test: Annotated[bool, RESUME] = True
    folds: Annotated[int, Field(ge=2, le=MAX_FOLDS)] | None = None
    threads: Annotated[Literal["auto"] | ThreadCount, RESUME, NOT_COMPARED] = "auto"
    threshold: Annotated[ThresholdRule | Fraction, INIT] = "sensitivity"
    finding_threshold: Annotated[ThresholdRule | Fraction | None, INIT, CLASSIFIER] = None
    target_sensitivity: Annotated[FractionOrOne, INIT, CLASSIFIER] = 0.95
    calibrate: Annotated[bool, INIT, CLASSIFIER] = True
    prevalence: Annotated[Literal["validation"] | Fraction, INIT, CLASSIFIER] = 0.5
    false_alarms: Annotated[Fraction | None, INIT, SEGMENTER] = 0.06
    # The epoch count before trainer.min_samples raised it. None where trainer.max_epochs was set.
    default_epochs: Annotated[Count | None, INIT, NETWORK, NOT_COMPARED] = None
    # Only migration sets this: an epoch of release 0.4.0 repeated a small training set up to this many images.
    min_epoch_size: Annotated[Count | None, NETWORK, NOT_COMPARED] = None
    resume: Annotated[None, NOT_COMPARED] = None
    rerun: Annotated[str | None, PATH, NOT_COMPARED] = None
    init: Annotated[str | None, PATH, RESUME] = None
    lungs: Annotated[str | None, PATH, RESUME, NOT_COMPARED, CLASSIFIER] = None
    trust: Annotated[list[str], RESUME, NOT_COMPARED] = []
    report: Annotated[ReportConfig, NOT_COMPARED] = ReportConfig()
    data: DataConfig
    model: Annotated[ModelConfig, INIT]
    features: Annotated[FeaturesConfig | None, INIT] = None
    task: Annotated[ComponentConfig, INIT, NETWORK] = ComponentConfig()
    loss: Annotated[ComponentConfig, INIT, NETWORK] = ComponentConfig()
    optim: Annotated[OptimConfig, INIT, NETWORK] = OptimConfig()
    augment: Annotated[AugmentConfig, INIT, NETWORK] = AugmentConfig()
    trainer: Annotated[TrainerConfig, NETWORK] = TrainerConfig()
    callbacks: Annotated[CallbacksConfig, NETWORK] = CallbacksConfig()
    logger: Annotated[LoggersConfig, NOT_COMPARED] = LoggersConfig()
    debug: DebugConfig = DebugConfig()

    @property
    def recalibrates(self) -> bool:
        """Whether the run keeps the init model's weights, and fits only its calibration and threshold."""
        return self.init is not None and self.trainer.max_epochs == 0

    @property
    def targets_sensitivity(self) -> bool:
        """Whether any threshold is chosen for `target_sensitivity`."""
        return "sensitivity" in (self.threshold, self.data.findings and self.finding_threshold)

    @property
    def trains_network(self) -> bool:
        """Whether the run trains a network: the model itself, or the autoencoder for its features."""
        return self.features is None or (self.features.name == "autoencoder" and self.features.run is None)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.trainer.max_epochs == 0 and self.init is None and self.trains_network:
            raise PneumoError("trainer.max_epochs=0 only recalibrates, and needs init=RUN")
        if self.folds and self.model.task not in ("classify", "classical"):
            raise PneumoError(f"folds is for classifiers, and this is model={self.model.name}: sweep over data.fold")
        if self.data.split == "random_images" and (self.folds or self.recalibrates):
            key = "folds" if self.folds else "trainer.max_epochs=0"
            raise PneumoError(f"data.split=random_images trains one model on one split: remove it, or {key}")
        if self.data.findings and self.model.task != "classify":
            raise PneumoError(f"data.findings requires a network that classifies, and this is model={self.model.name}")
        if self.folds and self.data.fold:
            raise PneumoError(f"folds={self.folds} trains every fold: leave out data.fold")
        if self.folds and self.trainer.is_distributed:
            raise PneumoError("folds cannot train with trainer=ddp: give each fold a GPU with launcher=slurm_gpu")
        return self
