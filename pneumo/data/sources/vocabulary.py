"""The meanings of known label names, and the error for other labels. An unknown label is never guessed."""

import difflib
import re
import shlex
import unicodedata
from collections.abc import Mapping
from functools import cache

import pandas as pd

from pneumo.config.label_overrides import quote_class_name
from pneumo.config.problem import ProblemType
from pneumo.utils.errors import PneumoError

# The type of data.labels: old label → new label, or None to exclude its rows.
LabelMap = Mapping[str, str | None]

MAX_SUGGESTIONS = 30

NORMAL = "NORMAL"
NO_PNEUMONIA = "NO_PNEUMONIA"
PNEUMONIA = "PNEUMONIA"
# Meanings that name no finding.
NEGATIVE = "NEGATIVE"
POSITIVE = "POSITIVE"
UNSURE = "UNSURE"

CLASS_BY_DIGIT = {"0": NORMAL, "1": PNEUMONIA}

# The synonyms of each meaning, in lower case and without spaces or punctuation.
GENERIC_LABELS = {
    NORMAL: "normal normals healthy control controls nofinding nofindings",
    NEGATIVE: "0 no false neg negative absent none -",
    POSITIVE: "1 yes true pos positive present sick +",
    UNSURE: "unsure uncertain unknown unclear indeterminate equivocal maybe notsure pending unlabelled unlabeled",
}
PNEUMONIAS = {
    PNEUMONIA: "pneumonia pneumoniapositive pneumoniapresent",
    "BACTERIAL": "bacteria bacterial bacterialpneumonia pneumoniabacteria pneumoniabacterial",
    "VIRAL": "virus viral viralpneumonia pneumoniavirus pneumoniaviral",
    "FUNGAL": "fungal fungalpneumonia pneumoniafungal",
    "COVID_PNEUMONIA": "covidpneumonia covid19pneumonia pneumoniacovid pneumoniacovid19",
}
OTHER_FINDINGS = {
    "ABNORMAL": "abnormal notnormal",
    "ATELECTASIS": "atelectasis",
    "CARDIOMEGALY": "cardiomegaly",
    "CONSOLIDATION": "consolidation",
    "COVID": "covid covid19",
    "EDEMA": "edema oedema",
    "EFFUSION": "effusion pleuraleffusion",
    "EMPHYSEMA": "emphysema",
    "FIBROSIS": "fibrosis",
    "FRACTURE": "fracture",
    "HERNIA": "hernia",
    "INFILTRATION": "infiltration infiltrate infiltrates",
    "LUNG_OPACITY": "lungopacity opacity",
    "MASS": "mass",
    "NODULE": "nodule",
    "PLEURAL_THICKENING": "pleuralthickening",
    "PNEUMOTHORAX": "pneumothorax",
    "TUBERCULOSIS": "tuberculosis tb",
}
MEANING_BY_SYNONYM = {
    name: meaning for meaning, names in (GENERIC_LABELS | PNEUMONIAS | OTHER_FINDINGS).items() for name in names.split()
}
NEGATION_PATTERNS = (
    re.compile(r"(?:no|without|neg|negative|negativefor)(.+?)(?:seen)?"),
    re.compile(r"(?:non|not)(.+)"),
    re.compile(r"(.+?)(?:free|neg|negative|absent|ruledout|excluded)"),
)
NEGATION_WORDS = {"no", "non", "not", "without", "free", "neg", "negative", "absent", "ruled", "excluded"}


class LabelError(PneumoError):
    """A problem with labels. The message ends in the data.labels overrides that fix it, quoted for a shell."""

    def __init__(self, problem: str, suggestions: LabelMap) -> None:
        super().__init__(problem, suggestions)
        self.problem = " ".join(problem.splitlines())  # a cell may contain line breaks
        self.suggestions = suggestions

    def __str__(self) -> str:
        if len(self.suggestions) > MAX_SUGGESTIONS:
            return f"{self.problem}. So many labels suggest a wrong column: name another with data.columns.label="
        overrides = [
            f"labels.{' '.join(old.split())}={'null' if new is None else quote_class_name(new)}"
            for old, new in self.suggestions.items()
        ]
        train_arguments = " ".join(shlex.quote(f"data.{override}") for override in overrides)
        set_arguments = " ".join(f"--set {shlex.quote(override)}" for override in overrides)
        return (
            f"{self.problem}. Check the name after each =, which is the class (null excludes the images). "
            f"To train, add: {train_arguments}  To evaluate or audit, add: {set_arguments}"
        )

    def map_to_raw_labels(self, labels: pd.Series, raw_labels: pd.Series) -> "LabelError":
        """Translate the suggestions from the images' `labels` to their `raw_labels`, to which data.labels applies."""
        by_key = {normalize_label(label): new for label, new in self.suggestions.items()}
        pairs = [(normalize_label(label), raw) for label, raw in dict.fromkeys(zip(labels, raw_labels, strict=True))]
        return LabelError(self.problem, {raw: by_key[key] for key, raw in pairs if key in by_key})


@cache
def normalize_label(name: str) -> str:
    """Return the comparison key of `name`, which ignores case, full-width letters, underscores and a final period."""
    folded = unicodedata.normalize("NFKC", name).casefold().replace("_", " ")
    return " ".join(folded.split()).rstrip(".")


def get_meaning(name: str) -> str | None:
    """Return the meaning of `name`: VIRAL for "Viral Pneumonia", NO_PNEUMONIA for "pneumonia-free", None if unknown."""
    key = normalize_label(name)
    if key in MEANING_BY_SYNONYM:
        return MEANING_BY_SYNONYM[key]
    # A sign or a question mark may invert the meaning, as in -1 and "pneumonia?".
    if not re.fullmatch(r"[a-z][a-z0-9 ()-]*[a-z0-9)]", key):
        return None
    letters = re.sub(r"\W", "", key)
    if letters in MEANING_BY_SYNONYM:
        return MEANING_BY_SYNONYM[letters]
    for pattern in NEGATION_PATTERNS:
        match = pattern.fullmatch(letters)
        if match and MEANING_BY_SYNONYM.get(match[1]) in PNEUMONIAS | OTHER_FINDINGS:
            return f"NO_{MEANING_BY_SYNONYM[match[1]]}"
    return None


def infer_meaning(name: str) -> str | None:
    """Match `name` fuzzily, as for "Nomal" and "Normal CXR". Use this only for errors, never to assign a class."""
    if meaning := get_meaning(name):
        return meaning
    if has_unnegated_word(name, "normal"):
        return NORMAL
    matches = difflib.get_close_matches(normalize_label(name).replace(" ", ""), MEANING_BY_SYNONYM, n=1, cutoff=0.85)
    return MEANING_BY_SYNONYM[matches[0]] if matches else None


def is_negative(name: str) -> bool:
    return get_meaning(name) in (NORMAL, NO_PNEUMONIA, NEGATIVE)


def is_pneumonia(name: str) -> bool:
    """Return whether `name` means pneumonia of any cause."""
    return get_meaning(name) in PNEUMONIAS


def is_disease(name: str) -> bool:
    return get_meaning(name) in PNEUMONIAS | OTHER_FINDINGS


def is_negation(name: str, other: str) -> bool:
    """Return whether `name` negates `other`, as NO_EDEMA negates EDEMA."""
    return normalize_label(name) == f"no {normalize_label(other)}" or get_meaning(name) == f"NO_{get_meaning(other)}"


def has_unnegated_word(name: str, word: str) -> bool:
    """Return whether `name` contains `word` and none of the NEGATION_WORDS."""
    words = set(re.findall(r"[a-z]+", normalize_label(name)))
    return word in words and not words & NEGATION_WORDS


@cache
def get_finding_key(name: str) -> str:
    """Return a key that is equal for all names of one finding, such as Effusion and "Pleural effusion"."""
    return get_meaning(name) or re.sub(r"[ .-]", "", normalize_label(name))


def is_same_finding(name: str, other: str) -> bool:
    return get_finding_key(name) == get_finding_key(other)


@cache
def matches_finding(label: str, finding: str) -> bool:
    """Return whether an image with `label` has `finding`. VIRAL and "atypical pneumonia" have pneumonia."""
    is_any_pneumonia = is_pneumonia(label) or has_unnegated_word(label, "pneumonia")
    return is_same_finding(label, finding) or (is_any_pneumonia and is_same_finding(finding, PNEUMONIA))


def get_positive_name(classes: tuple[str, ...]) -> str:
    """Return the name of the union of all `classes` except the negative one."""
    return classes[1] if len(classes) == 2 else f"not {classes[0]}"


def match_class(label: str, classes: tuple[str, ...], problem_type: ProblemType) -> str | None:
    """Return the one of `classes`, of the type `problem_type`, to which an external `label` clearly belongs, or None.

    PNEUMONIA is none of NORMAL, BACTERIAL and VIRAL, but matches their `get_positive_name`, "not NORMAL".
    """
    meaning = get_meaning(label)
    matches = [name for name in classes if normalize_label(name) == normalize_label(label)]
    matches += [name for name in classes if meaning and get_meaning(name) == meaning]
    if matches or not problem_type.has_negative_class:
        return next(iter(matches), None)
    if len(classes) > 2:
        has_pneumonia = any(map(is_pneumonia, classes[1:]))
    else:
        has_pneumonia = any(get_meaning(name) in (PNEUMONIA, POSITIVE) for name in classes[1:])
    if is_negative(label) and not is_disease(classes[0]) and (has_pneumonia or meaning != NO_PNEUMONIA):
        return classes[0]
    if meaning == POSITIVE or (is_pneumonia(label) and has_pneumonia):
        return get_positive_name(classes)
    return None


def suggest_class(label: str, classes: tuple[str, ...], problem_type: ProblemType) -> str | None:
    """Like `match_class`, with fuzzy matching: return the class that an error suggests for `label`."""
    meaning = infer_meaning(label)
    match = match_class(meaning, classes, problem_type) if meaning else None
    return match if match in classes else None
