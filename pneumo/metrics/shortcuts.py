"""Shortcut probes: the AUROC with which a feature that is not the disease predicts the label."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.stats import hypergeom

from pneumo.metrics.classification import compute_auroc, compute_null_auroc_error

FOLDS = 5
MIN_PATIENTS = 10
SHORTCUT_AUROC = 0.7
SIGNIFICANCE_LEVEL = 0.05


@dataclass
class Probe:
    """`auroc` is 0.5 for an uninformative feature. `scores` has one value per image."""

    auroc: float
    is_shortcut: bool
    scores: np.ndarray


def fit_feature_probe(features: np.ndarray, labels: np.ndarray, patients: np.ndarray) -> Probe | None:
    """Cross-validate a logistic regression over patients. Return None if a class has under `MIN_PATIENTS`.

    Args:
        features: An array of images × features.
        labels: 0 or 1 for each image.
        patients: The patient ID of each image.
    """
    from sklearn.linear_model import LogisticRegression  # slow to import
    from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    patient_counts = _count_patients_per_class(labels, patients)
    if min(patient_counts) < MIN_PATIENTS:
        return None
    model = make_pipeline(StandardScaler(), LogisticRegression(alpha=10.0, max_iter=1000, class_weight="balanced"))
    folds = StratifiedGroupKFold(FOLDS, shuffle=True, random_state=0)
    scores = cross_val_predict(model, features, labels, groups=patients, cv=folds, method="decision_function")
    scores = scores.round(9)
    # For a feature that is balanced over the classes, the training folds' imbalance is the opposite of the held-out
    # fold's, so the regression scores below 0.5. A constant score is then the better predictor, with exactly 0.5.
    area = max(compute_auroc(labels, scores), 0.5)
    return Probe(area, _is_shortcut(area, patient_counts), scores)


def fit_category_probe(categories: np.ndarray, labels: np.ndarray, patients: np.ndarray) -> Probe | None:
    """Compute the AUROC of ranking images by the positive rate of their category, such as their view.

    Two categories are tied unless their patients' rates differ by Fisher's mid-p test. Ranking by the raw rates would
    overfit many small categories, and held-out rates are anti-correlated with the label in balanced ones.

    Args:
        categories: The category of each image.
        labels: 0 or 1 for each image.
        patients: The patient ID of each image.

    Returns:
        None if there is one category, or if a class has under `MIN_PATIENTS`.
    """
    patient_counts = _count_patients_per_class(labels, patients)
    if min(patient_counts) < MIN_PATIENTS or len(set(categories)) == 1:
        return None
    table = pd.DataFrame({"category": categories, "patient": patients, "label": labels})
    by_patient = table.drop_duplicates().groupby("category").label
    # Categories with equal patient counts have equal test results. Merging them bounds the number of pairs.
    image_counts = pd.crosstab(table.category, table.label).groupby([by_patient.sum(), by_patient.size()]).sum()
    positive_counts, total_counts = np.array(image_counts.index.tolist()).T
    null_distribution = hypergeom(
        np.add.outer(total_counts, total_counts), np.add.outer(positive_counts, positive_counts), total_counts[:, None]
    )
    observed = positive_counts[:, None]
    p_values = (null_distribution.sf(observed) + null_distribution.pmf(observed) / 2).round(9)
    # At a low prevalence, a single positive patient would otherwise be predicted by their own label.
    ranks_higher = (p_values < SIGNIFICANCE_LEVEL / 2) & (observed > 1)
    pair_counts = np.outer(image_counts[1], image_counts[0])  # the row's positives × the column's negatives
    area = float(0.5 + (pair_counts - pair_counts.T)[ranks_higher].sum() / (2 * pair_counts.sum()))
    rates = table.groupby("category").label.transform("mean").to_numpy()
    return Probe(area, _is_shortcut(area, patient_counts), rates)


def _count_patients_per_class(labels: np.ndarray, patients: np.ndarray) -> list[int]:
    return [len(set(patients[labels == label])) for label in (0, 1)]


def _is_shortcut(area: float, patient_counts: list[int]) -> bool:
    return bool(area >= max(SHORTCUT_AUROC, 0.5 + 3 * compute_null_auroc_error(*patient_counts)))
