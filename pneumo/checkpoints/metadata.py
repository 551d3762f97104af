"""Model metadata: everything but the weights that is needed to use a model, as primitive values and tensors."""

import math
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, PlainSerializer
from torch import Tensor

from pneumo.config.preprocessing import Preprocessing
from pneumo.config.problem import ProblemType, count_logits, get_finding_classes
from pneumo.config.schema import Config


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True, serialize_by_alias=True)

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Calibration(Record):
    """Platt scaling of "not negative", and a softmax scale and shifts that divide it among further classes."""

    slope: float = 1.0
    intercept: float = 0.0
    prevalence: float | None = None  # assumed by the intercept
    class_scale: float = 1.0
    class_shifts: list[float] = []


class Gaussian(Record):
    """Probabilistic PCA of the training images' feature vectors. It holds statistics, and no image."""

    mean: Tensor
    components: Tensor
    variances: Tensor
    rest_variance: float
    limit: float


class OodDetector(Record):
    thumbnails: Gaussian
    features: Gaussian | None = None
    layers: list[str] = []  # their outputs and the image's texture are the features
    ages: tuple[float, float] | None = None
    views: list[str] = []


# A template such as "$scope:$id", or a list of them. Filled in from a row of the sample table, it is hashed to a key.
KeyForm = str | list[str]


class TrainingFingerprints(Record):
    """Hashes by which other data recognizes the images and patients of one split."""

    split: str
    preprocessing: Preprocessing  # under which the images were hashed
    keys: list[str]  # hashes of the images and of the patients
    signatures: Tensor  # images × 64 bytes, by which near duplicates are found
    patient_forms: list[KeyForm]  # an equal key is the same patient
    id_forms: list[KeyForm]  # an equal key is the same patient if data.patient_ids says so
    patient_patterns: list[str]  # by which the run named its patients


class InternalMetrics(Record):
    """The metrics of the run's final split, at the stored threshold. A metric that does not apply is None."""

    KEYS: ClassVar = ("accuracy", "sensitivity", "specificity", "auroc", "dice")

    split: str
    n: int
    accuracy: float | None = None
    sensitivity: float | None = None
    specificity: float | None = None
    auroc: float | None = None
    dice: float | None = None
    # Of that split's images, sorted. They give sensitivity and specificity at any other threshold.
    positive_probabilities: list[float] = []
    negative_probabilities: list[float] = []
    ages: tuple[float, float] | None = None  # the central 95% of the ages, if most are known
    sites: list["InternalMetrics"] = []  # if the split has several
    site: str = ""  # the name of one of `sites`

    def get_defined_values(self) -> dict[str, float]:
        """Return the metrics that apply and are not NaN."""
        values = {key: getattr(self, key) for key in self.KEYS}
        return {key: value for key, value in values.items() if value is not None and not math.isnan(value)}


class FindingMetadata(Record):
    """What a multi-label model stores for each finding after the first."""

    calibration: Calibration = Calibration()
    threshold: float = 0.5
    internal_metrics: InternalMetrics | None = None


class ModelMetadata(Record):
    config: Config
    preprocessing: Preprocessing
    environment: str
    synthetic: bool
    trained_on: str
    classes: tuple[str, ...]
    problem_type: Annotated[ProblemType, PlainSerializer(str)]  # `weights_only` loading accepts no enum
    splits: dict[str, str]  # fingerprints
    training_fingerprints: list[TrainingFingerprints]
    ood_detector: OodDetector
    calibration: Calibration = Calibration()
    threshold: float = 0.5
    min_area: float = 0.0  # a U-Net drops a mask that covers a smaller fraction of the image
    probe: Tensor | None = None  # a custom network's outputs for fixed inputs
    average_target: Tensor | None = None
    internal_metrics: InternalMetrics | None = None  # once the run has finished
    builtin: bool = False  # whether it is the shipped model
    # Of a multi-label model, in the order of its logits. `classes`, `calibration`, `threshold` and `internal_metrics`
    # describe the first.
    findings: tuple[str, ...] = ()
    other_findings: dict[str, FindingMetadata] = {}

    @property
    def output_count(self) -> int:
        """The number of logits of a classifier."""
        return count_logits(self.classes, self.findings)

    def select_finding(self, finding: str) -> Self:
        """Return the metadata of a binary classifier for one of `findings`."""
        fields: dict[str, Any] = {}
        if finding != self.findings[0]:
            rule = self.config.finding_threshold or self.config.threshold
            fields = dict(self.other_findings[finding], config=self.config.model_copy(update={"threshold": rule}))
        classes = get_finding_classes(finding)
        return self.replace(**fields, classes=classes, problem_type=ProblemType.BINARY, findings=(), other_findings={})

    def replace_finding(self, finding: str, **changes: Any) -> Self:
        """Return a copy with `changes` to the calibration, threshold or internal metrics of `finding`."""
        if finding == self.findings[0]:
            return self.replace(**changes)
        changed = self.other_findings[finding].replace(**changes)
        return self.replace(other_findings={**self.other_findings, finding: changed})
