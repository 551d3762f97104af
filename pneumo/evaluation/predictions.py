"""A classifier's predictions as a table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from pneumo.config.problem import UNKNOWN_TARGET, ProblemType
from pneumo.data.samples import select_labeled_rows
from pneumo.inference.classifiers import Classifier


@dataclass(frozen=True)
class Predictions:
    """One row per image, with its label and its prediction. The rows may come from several models.

    With a negative class, the main metrics describe "negative or not", so `labels` and `predicted_labels` are 0 and 1
    for any number of diseases. Without one they are class indices, and the metrics are macro averages.

    Args:
        rows: Rows of the sample table, with additional columns. The main metrics need only the first four.

            - `target`, `predicted`: the index of the true class and of the predicted class
            - `site`, `group`: the rows of one group (a patient, or duplicates) count once in a confidence interval
            - `probability`: of "not negative"
            - `probability_0`, `probability_1`, ...: of each class
            - `threshold`: the threshold that was applied to this row
            - `unfamiliar`: why the image is out of distribution, or ""
        classes: The names of the predicted classes.
        problem_type: How `classes` relate to each other.
        label_classes: The names of the targets, if they differ from `classes`: a model with three classes may be
            evaluated on data with two.
    """

    rows: pd.DataFrame
    classes: tuple[str, ...]
    problem_type: ProblemType = ProblemType.BINARY
    label_classes: tuple[str, ...] | None = None

    @classmethod
    def from_scores(cls, model: Classifier, rows: pd.DataFrame, scores: np.ndarray) -> Self:
        """Apply the calibration and the threshold of `model` to its raw `scores` for `rows`."""
        probability, class_probabilities, predicted = model.postprocess(scores)
        columns = {f"probability_{index}": column for index, column in enumerate(class_probabilities.T)}
        rows = rows.assign(probability=probability, **columns, predicted=predicted)
        predictions = cls(rows, model.classes, model.metadata.problem_type)
        return predictions.assign(threshold=model.threshold) if predictions.is_thresholded else predictions

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return replace(parts[0], rows=pd.concat([part.rows for part in parts]))

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def is_thresholded(self) -> bool:
        """Whether the main metrics are binary, so that sensitivity, specificity and calibration apply."""
        return self.problem_type.has_negative_class

    @property
    def labels(self) -> np.ndarray:
        return self._to_metric_labels(self.rows.target)

    @property
    def predicted_labels(self) -> np.ndarray:
        return self._to_metric_labels(self.rows.predicted)

    @property
    def label_count(self) -> int:
        return 2 if self.is_thresholded else len(self.classes)

    @property
    def has_probabilities(self) -> bool:
        return ("probability" if self.is_thresholded else "probability_0") in self.rows

    @property
    def probabilities(self) -> np.ndarray:
        """The probabilities that correspond to `labels`: a vector, or one column per class."""
        return self.rows.probability.to_numpy() if self.is_thresholded else self.class_probabilities

    @property
    def class_probabilities(self) -> np.ndarray:
        return self.rows[[f"probability_{index}" for index in range(len(self.classes))]].to_numpy()

    @property
    def groups(self) -> np.ndarray:
        return pd.factorize(self.rows.group)[0]

    @property
    def sites(self) -> np.ndarray:
        return pd.factorize(self.rows.site)[0]

    @property
    def abstained(self) -> np.ndarray:
        """Whether `pneumo predict` would abstain on each image."""
        if "unfamiliar" not in self.rows:
            return np.zeros(len(self), bool)
        return (self.rows.unfamiliar != "").to_numpy()

    @property
    def threshold(self) -> float | None:
        """The threshold of all rows, or None if they differ."""
        if "threshold" not in self.rows or self.rows.threshold.nunique() != 1:
            return None
        return float(self.rows.threshold.iloc[0])

    def select(self, mask: np.ndarray | pd.Series) -> Self:
        return replace(self, rows=self.rows[np.asarray(mask)])

    def select_labeled(self) -> Self:
        """Return the rows whose target is known."""
        return replace(self, rows=select_labeled_rows(self.rows))

    def assign(self, **columns: object) -> Self:
        return replace(self, rows=self.rows.assign(**columns))

    def group_by_site(self) -> dict[str, Self]:
        return {str(site): replace(self, rows=rows) for site, rows in self.rows.groupby("site")}

    def apply_threshold(self, threshold: float) -> Self:
        """Return the predictions that `threshold` would give."""
        disease = 1 if self.problem_type is ProblemType.BINARY else 1 + self.class_probabilities[:, 1:].argmax(1)
        return self.assign(predicted=np.where(self.probabilities >= threshold, disease, 0), threshold=threshold)

    def to_csv_table(self, include_site: bool, *extra_columns: str) -> pd.DataFrame:
        """Return the columns of predictions.csv, followed by `extra_columns`."""
        labels = np.array(self.label_classes or self.classes)[self.rows.target]
        table = self.rows.assign(
            label=np.where(self.rows.target == UNKNOWN_TARGET, "", labels),
            prediction=np.array(self.classes)[self.rows.predicted],
        )
        class_columns = {}
        if self.problem_type is not ProblemType.BINARY:
            class_columns = {f"probability_{index}": f"probability_{name}" for index, name in enumerate(self.classes)}
        if not include_site:
            table = table.drop(columns="site")
        columns = ["path", "key", "split", "label", "probability", "prediction", *class_columns, "unfamiliar", "site"]
        columns += ["threshold", *extra_columns]
        return table[[column for column in columns if column in table]].rename(columns=class_columns)

    def _to_metric_labels(self, class_indices: pd.Series) -> np.ndarray:
        return (class_indices > 0).to_numpy(int) if self.is_thresholded else class_indices.to_numpy(int)
