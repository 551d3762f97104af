"""Typed metrics. Field names are the keys of metrics.json, which docs/report.md describes."""

# pydantic copies mutable defaults for each instance.
# ruff: noqa: RUF012

import math

from pydantic import BaseModel, JsonValue

from pneumo.checkpoints.run_ids import RunIds
from pneumo.metrics.estimates import Estimate, Metrics, Number


class PointMetrics(Metrics):
    """Classification metrics without confidence intervals: of an operating point, a fold or a perturbation."""

    n: int = 0
    threshold: float | None = None  # None if the rows have different thresholds
    accuracy: Number = math.nan
    precision: Number = math.nan
    npv: Number = math.nan
    sensitivity: Number = math.nan
    specificity: Number = math.nan
    f1: Number = math.nan
    auroc: Number = math.nan
    brier: Number = math.nan
    # Of a perturbation, relative to the same images without it.
    unchanged: "PointMetrics | None" = None
    more_errors: list[int] = []  # per label
    changed_calls: int = 0  # predictions that differ, without abstentions
    withheld: int = 0  # abstentions


class SplitMetrics(Metrics):
    """Fields common to all tasks, for a split or a subset of one."""

    n: int = 0
    images: str = ""  # fingerprint of the images and their labels
    unfamiliar: int = 0  # images flagged as out of distribution
    abstentions: dict[str, int] = {}  # those images per reason, by decreasing count; of a classifier's whole splits
    # External validation only: images that overlap with the model's training set and validation set.
    trained_on: int = 0
    tuned_on: int = 0

    def get_subsets(self) -> dict[str, "SplitMetrics"]:
        """Return the subsets that have a row of their own in the terminal and in the loggers."""
        return dict(getattr(self, "sites", {}))


class ShortcutMetrics(Metrics):
    """How well one attribute, such as the site, predicts the label without the image."""

    n: int
    auroc: Number
    shortcut: bool


class LocalizationMetrics(Metrics):
    """Where a classifier's signal lies, relative to the lungs or to bounding boxes."""

    area_share: Number = math.nan  # fraction of the input that is lung
    auroc_hidden: Number = math.nan  # with the lungs masked
    auroc_unmasked: Number = math.nan  # of the same images
    heatmap_share: Number = math.nan  # fraction of the heatmap inside the lungs
    n: int = 0  # masked images, or positive images with a box
    peak_in_box: Estimate = Estimate()
    commonest_place: Estimate = Estimate()  # hit rate of the best constant coordinate


class MulticlassMetrics(Metrics):
    accuracy: Estimate
    macro_f1: Number
    confusion: list[list[int]]
    classes: dict[str, "ClassificationMetrics"]  # one versus rest; `n` is the size of the class
    between_diseases: "ClassificationMetrics | None" = None


class ReaderMetrics(Metrics):
    """A human reader and the model, on the `n` images that the reader read."""

    n: int
    reader: "ClassificationMetrics"
    model: "ClassificationMetrics"
    difference: "ClassificationMetrics"  # model minus reader


class ClassificationMetrics(SplitMetrics):
    """Of a split, a site or a subgroup. With a negative class, they describe "negative or not"."""

    by: str = ""  # a subgroup's attribute
    value: str = ""  # and its value
    patients: int = 0
    positives: int = 0
    accuracy: Estimate = Estimate()
    precision: Estimate = Estimate()  # the PPV at the prevalence of these images, `positives` / `n`
    npv: Estimate = Estimate()  # at that prevalence
    sensitivity: Estimate = Estimate()
    specificity: Estimate = Estimate()
    f1: Estimate = Estimate()
    auroc: Estimate = Estimate()  # stratified by site
    auprc: Estimate = Estimate()  # average precision, pooled over sites; its chance level is the prevalence
    # Without a false positive, the first is undefined, and only its lower bound is known. So is the second without a
    # true negative. An unbounded `high` is NaN.
    positive_likelihood_ratio: Estimate = Estimate()
    negative_likelihood_ratio: Estimate = Estimate()
    balanced_accuracy: Estimate = Estimate()  # stratified by site
    balanced_baseline: Number = math.nan  # chance level of the balanced accuracy
    baseline: Number = math.nan  # accuracy of predicting each site's majority class
    brier: Estimate = Estimate()
    calibration_error: Number = math.nan
    confusion: list[list[int]] = []  # rows are labels, and columns are predictions
    by_class: MulticlassMetrics | None = None

    # Whole splits only.
    threshold: float | None = None  # of one of `findings`; None if each fold has its own
    views: dict[str, "ClassificationMetrics"] = {}  # per known view, such as "AP"; not set if no view is known
    # Multi-label only. Per finding, on the images where it is known, with its `sites` and its `views`. The other
    # fields of the split describe the first of these findings.
    findings: dict[str, "ClassificationMetrics"] = {}
    sites: dict[str, "ClassificationMetrics"] = {}
    pooled_auroc: Number = math.nan
    subgroups: list["ClassificationMetrics"] = []
    giveaways: dict[str, ShortcutMetrics] = {}
    at_half: PointMetrics | None = None
    operating_points: list[PointMetrics] = []
    predictive_values: list[dict[str, Number]] = []  # prevalence, ppv and npv
    chance_calibration_error: Number = math.nan
    mean_probability: Number = math.nan
    calibration_slope: Estimate = Estimate()
    calibration_intercept: Estimate = Estimate()
    decision_curve: dict[str, list[float]] = {}  # thresholds, and the net benefit of model and treat_all
    readers: dict[str, ReaderMetrics] = {}
    called: "ClassificationMetrics | None" = None  # external validation, without the abstained images
    hard_auroc: Number = math.nan  # pooled over the label-preserving perturbations
    checked_images: int = 0
    checks: dict[str, PointMetrics] = {}  # per perturbation
    lungs: LocalizationMetrics | None = None
    boxes: LocalizationMetrics | None = None

    def get_subsets(self) -> dict[str, SplitMetrics]:
        views = self.views if len(self.views) > 1 else {}
        subsets = {**views, **super().get_subsets(), **self.findings}
        if self.called is not None and self.called.n < self.n:
            subsets["not abstained"] = self.called
        return subsets


class SegmentationMetrics(SplitMetrics):
    # Means over the images with a non-empty target.
    dice: Estimate
    iou: Estimate
    empty_targets: int
    false_alarms: int  # images with an empty target and a non-empty prediction
    constant_guess: "SegmentationMetrics | None" = None  # of always predicting the mean training target
    sites: dict[str, "SegmentationMetrics"] = {}


class ReconstructionMetrics(SplitMetrics):
    # Mean squared errors per pixel: of the autoencoder, of PCA with as many components, and of the mean image.
    error: Number
    pca_error: Number
    mean_image_error: Number
    explained: Number  # 1 - error / mean_image_error


class Cohort(BaseModel):
    """The characteristics of one split."""

    images: int
    patients: int  # with a known ID
    images_without_patient: int
    age_quartiles: list[float]  # empty if no age is known
    counts: dict[str, dict[str, int]]  # images per attribute and value, such as counts["sex"]["F"]


class EvaluatedModel(BaseModel):
    """The model and the selection of images of an external validation."""

    model: str
    task: str
    run: str
    identity: str
    subject: str = ""
    trained_on: str
    split: str
    include_seen: bool
    home: dict[str, str | int | float | None]  # internal test metrics; with "site", those of the comparable site


class RunMetrics[SplitT: SplitMetrics](Metrics):
    """The contents of metrics.json."""

    val: SplitT | None = None
    out_of_fold: SplitT | None = None
    test: SplitT | None = None
    objective: Number = math.nan  # the validation metric that a sweep maximizes
    best_epoch: int | None = None
    history: list[dict[str, Number]] = []
    seconds: Number = math.nan
    data: str = ""
    synthetic: bool = False
    use: str = ""
    notes: list[str] = []  # warnings
    cohort: dict[str, Cohort] = {}  # per split, and for "all"
    left_out: list[dict[str, str | int]] = []  # excluded images per reason and source split
    ids: RunIds | None = None
    evaluation: EvaluatedModel | None = None
    threshold: float | None = None
    foreign: dict[str, tuple[int, int]] = {}  # flagged and total images per out-of-distribution perturbation

    # Classifiers only.
    classes: list[str] = []
    has_normal: bool = False
    prevalence: Number = math.nan  # assumed by the probabilities
    gap: dict[str, Number] = {}  # validation minus test
    before: ClassificationMetrics | None = None  # of the init model
    # This run minus `before`, paired by image: accuracy, sensitivity, specificity and auroc, as far as they apply.
    difference: ClassificationMetrics | None = None
    folds: list[PointMetrics] = []
    search: dict[str, JsonValue] = {}  # hyperparameter search of a scikit-learn model

    least_area: float = 0.0  # U-Net only
    pca_components: int = 0  # autoencoder only

    @property
    def splits(self) -> dict[str, SplitT]:
        """The evaluated splits, starting with validation."""
        splits = {"val": self.val, "out_of_fold": self.out_of_fold, "test": self.test}
        return {name: metrics for name, metrics in splits.items() if metrics is not None}

    @property
    def final_split(self) -> str:
        """The split that the summary describes: test, if it was evaluated."""
        return list(self.splits)[-1]

    @property
    def final(self) -> SplitT:
        return self.splits[self.final_split]

    def list_evaluated_sets(self) -> dict[str, SplitMetrics]:
        """Return the metrics of each split, each followed by those of its subsets under "SPLIT/SUBSET"."""
        sets: dict[str, SplitMetrics] = {}
        for split, metrics in self.splits.items():
            sets[split] = metrics
            sets |= {f"{split}/{name}": subset for name, subset in metrics.get_subsets().items()}
        return sets
