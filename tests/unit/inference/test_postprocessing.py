import numpy as np
import pytest
from scipy.special import expit, softmax

from pneumo import PneumoError
from pneumo.checkpoints.metadata import Calibration, ModelMetadata
from pneumo.config.problem import ProblemType
from pneumo.inference.postprocessing import Postprocessor

SCORES = np.array([[2.0, 0.0, -1.0], [0.5, 0.0, 0.2], [-1.0, 3.0, 0.0]])


def make_postprocessor(problem_type, classes, **calibration):
    fields = {"problem_type": problem_type, "classes": tuple(classes), "calibration": Calibration(**calibration)}
    return Postprocessor(ModelMetadata.model_construct(**fields, threshold=0.5))


def test_binary_scores_are_calibrated_and_thresholded():
    columns = make_postprocessor(ProblemType.BINARY, "ab", slope=2, intercept=-1).build_columns(SCORES[:, :1])
    assert list(columns) == ["probability", "prediction", "threshold"]
    assert columns["probability"] == pytest.approx(expit([3, 0, -3]))
    assert columns["prediction"].tolist() == ["b", "b", "a"]


@pytest.mark.parametrize(
    ("problem_type", "expected"),
    [(ProblemType.MULTICLASS_WITH_NEGATIVE, [0, 2, 1]), (ProblemType.MULTICLASS, [0, 0, 1])],
)
def test_uncalibrated_class_probabilities_equal_the_softmax(problem_type, expected):
    _, class_probabilities, predicted = make_postprocessor(problem_type, "abc").classify_scores(SCORES)
    assert class_probabilities == pytest.approx(softmax(SCORES, axis=1))
    assert predicted.tolist() == expected


def test_prevalence_override_shifts_the_threshold_and_leaves_the_metadata_unchanged():
    postprocessor = make_postprocessor(ProblemType.BINARY, "ab", prevalence=0.5)
    overrides = postprocessor.compute_overrides(None, 0.1)
    assert overrides["threshold"] == pytest.approx(0.1)
    assert overrides["calibration"].intercept == pytest.approx(np.log(1 / 9))
    assert postprocessor.metadata.calibration == Calibration(prevalence=0.5)


def test_threshold_override_requires_a_negative_class():
    with pytest.raises(PneumoError, match="requires a model with a negative class"):
        make_postprocessor(ProblemType.MULTICLASS, "abc").compute_overrides(0.3, None)
