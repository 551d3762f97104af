"""The problem type of a classifier."""

from enum import StrEnum, auto

# The target of a multi-label image whose first finding is unknown.
UNKNOWN_TARGET = -1


class ProblemType(StrEnum):
    """How a classifier's classes relate to each other.

    It is determined once, when the labels are read, and is then carried by the samples, the model metadata and the
    predictions.
    """

    BINARY = auto()  # the negative class, then the positive class
    MULTICLASS_WITH_NEGATIVE = auto()  # the negative class, then several mutually exclusive diseases
    MULTICLASS = auto()  # mutually exclusive classes, none of which is negative
    MULTILABEL = auto()  # independent findings with one logit each. The classes are the two of the first finding

    @property
    def has_negative_class(self) -> bool:
        """Whether a threshold separates class 0 from the others. Otherwise the most probable class is predicted."""
        return self is not ProblemType.MULTICLASS


def get_finding_classes(finding: str) -> tuple[str, str]:
    """Return the negative and the positive class of `finding`, such as NO_EFFUSION and EFFUSION."""
    return f"NO_{finding.upper()}", finding.upper()


def count_logits(classes: tuple[str, ...], findings: tuple[str, ...]) -> int:
    """Return the output count of a classifier: one per finding, one for two classes, or else one per class."""
    return len(findings) or (len(classes) if len(classes) > 2 else 1)
