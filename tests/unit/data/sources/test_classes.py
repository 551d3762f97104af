"""Which labels become which classes, and the overrides that an error suggests."""

import re
import shlex

import pandas as pd
import pytest

from image_factory import draw_image, save_image
from pneumo.cli.app import _parse_source_config
from pneumo.cli.hydra_app import load_config
from pneumo.config.preprocessing import Preprocessing
from pneumo.config.problem import ProblemType
from pneumo.data.class_mapping import map_to_model_classes
from pneumo.data.samples import load_samples
from pneumo.data.sources.classes import infer_classes
from pneumo.data.sources.roots import open_roots, resolve_classes
from pneumo.utils.errors import PneumoError
from source_factory import make_source_config

BINARY_CLASSES = ("NORMAL", "PNEUMONIA")

CAUSE_CLASSES = ("NORMAL", "BACTERIAL", "VIRAL")


def write_tables(directory, *labels):
    """Write a label table with images for each list of `labels`."""
    files = []
    for number, names in enumerate(labels):
        file = directory / f"site{number}" / "labels.csv"
        paths = [save_image(file.parent / f"{n}.png", draw_image(10 * number + n)).name for n in range(len(names))]
        pd.DataFrame({"path": paths, "label": names}).to_csv(file, index=False)
        files.append(file)
    return files


def resolve_class_names(files, config):
    return resolve_classes(open_roots(files, config), False, ())[1]


def parse_suggestions(error):
    """Parse the overrides that `error` suggests, as a shell and each command would."""
    to_train, to_evaluate = re.search(r"To train, add: (.*)  To evaluate or audit, add: (.*)", str(error)).groups()
    words = shlex.split(to_evaluate)
    assert set(words[::2]) == {"--set"}
    config = _parse_source_config(words[1::2], None, None)
    assert load_config("data.root=anywhere", *shlex.split(to_train)).data.labels == config.labels
    return config


@pytest.mark.parametrize(
    ("negative", "positive"),
    [
        ("NORMAL", "COVID"),
        ("NO_PNEUMONIA", "PNEUMONIA"),
        ("pneumonia_free", "pneumonia"),
        ("zebra", "Pneumonia"),
        ("No pneumonia seen", "Opacity"),
        ("no", "yes"),
        ("none", "pneumonia"),
        ("normal", "abnormal"),
        ("normal", "not normal"),
        ("non-COVID", "COVID-19"),
        ("NO_SUPPORT_DEVICES", "SUPPORT_DEVICES"),
        ("normal", "肺炎"),
    ],
)
def test_positive_class_comes_from_meaning(negative, positive):
    assert infer_classes(pd.Series([positive, negative]), None)[1:] == ((negative, positive), ProblemType.BINARY)


@pytest.mark.parametrize(
    "names", [["a", "b"], ["1", "2"], ["1", "-1"], ["viral pneumonia", "bacterial pneumonia"], ["viral", "pneumonia"]]
)
def test_ambiguous_positive_class_must_be_configured(names):
    with pytest.raises(PneumoError, match=r"data\.positive"):
        infer_classes(pd.Series(names), None)
    assert infer_classes(pd.Series(names), names[0])[1] == (names[1], names[0])


def test_multiclass_starts_with_negative_class():
    labels, classes, problem_type = infer_classes(pd.Series(["viral", "Normal", "COVID", "viral", "VIRAL."]), None)
    assert (labels.iloc[-1], classes, problem_type) == (
        "viral",
        ("Normal", "COVID", "viral"),
        ProblemType.MULTICLASS_WITH_NEGATIVE,
    )
    for names in (["Normal", "COVID", "Lung_Opacity", "Viral Pneumonia"], ["Normal", "COVID-19", "Non-COVID"]):
        assert infer_classes(pd.Series(names[::-1]), None)[1:] == (tuple(names), ProblemType.MULTICLASS_WITH_NEGATIVE)
    assert infer_classes(pd.Series(["c", "a", "B"]), None)[1:] == (("a", "B", "c"), ProblemType.MULTICLASS)


@pytest.mark.parametrize(
    ("names", "positive", "message"),
    [
        (["a", "A"], None, "at least two"),
        (CAUSE_CLASSES, "viral", "requires two classes"),
        (["NA", "1"], None, "not a class"),
    ],
)
def test_invalid_classes_are_rejected(names, positive, message):
    with pytest.raises(PneumoError, match=message):
        infer_classes(pd.Series(names), positive)


@pytest.mark.parametrize(
    ("roots", "expected"),
    [
        ([[*BINARY_CLASSES, "Nomal", "Pnuemonia"]], BINARY_CLASSES),
        ([[*BINARY_CLASSES, "unsure"]], BINARY_CLASSES),
        ([[*BINARY_CLASSES, "No Finding"]], BINARY_CLASSES),
        ([[*BINARY_CLASSES, "NO_PNEUMONIA"]], ("NO_PNEUMONIA", "PNEUMONIA")),
        ([[*BINARY_CLASSES, "", "?", "N/A"]], BINARY_CLASSES),
        ([["NORMAL", "COVID", "COVID-19"]], ("NORMAL", "COVID")),
        ([["0", "1", "2"]], ("CLASS_0", "CLASS_1", "CLASS_2")),
        ([[*BINARY_CLASSES, "sick"]], (*BINARY_CLASSES, "sick")),
        ([BINARY_CLASSES, ["Normal CXR"]], BINARY_CLASSES),
        ([BINARY_CLASSES, ["Normal CXR", "PNEUMONIA"]], BINARY_CLASSES),
        ([BINARY_CLASSES, ["NORMAL", "TUBERCULOSIS"]], (*BINARY_CLASSES, "TUBERCULOSIS")),
        ([BINARY_CLASSES, CAUSE_CLASSES], BINARY_CLASSES),
    ],
)
def test_ambiguous_labels_suggest_working_overrides(tmp_path, roots, expected):
    files = write_tables(tmp_path, *roots)
    with pytest.raises(PneumoError) as error:
        resolve_class_names(files, make_source_config())
    assert resolve_class_names(files, parse_suggestions(error.value)) == expected


def test_codes_beside_another_disease_are_not_pneumonia(tmp_path):
    with pytest.raises(PneumoError, match="'1' is a numeric code"):
        resolve_class_names(write_tables(tmp_path, ["NORMAL", "TUBERCULOSIS"], ["0", "1"]), make_source_config())


def test_numeric_codes_error_explains_negative_class(tmp_path):
    with pytest.raises(PneumoError, match="If a code means normal, name its class NORMAL"):
        resolve_class_names(write_tables(tmp_path, ["0", "1", "2"]), make_source_config())


def test_suggestion_uses_raw_label(tmp_path):
    files = write_tables(tmp_path, ["fine", "NO_PNEUMONIA", "PNEUMONIA"])
    with pytest.raises(PneumoError) as error:
        resolve_class_names(files, make_source_config(labels={"fine": "NORMAL"}))
    assert parse_suggestions(error.value).labels == {"fine": "NO_PNEUMONIA"}


def test_suggestion_is_quoted_for_any_label(tmp_path):
    unusual_labels = [
        "what?",
        "a.b c",
        "it's",
        'a "b"',
        "肺炎",
        "λ, θ",
        "x=y",
        "${HOME}",
        "[1]",
        "c\\d",
        "2.5",
        "two\nlines",
        "+/-",
        "07",
    ]
    files = write_tables(tmp_path, [*BINARY_CLASSES, *unusual_labels])
    with pytest.raises(PneumoError) as error:
        resolve_class_names(files, make_source_config())
    assert "\n" not in str(error.value)
    assert len(resolve_class_names(files, parse_suggestions(error.value))) == len(BINARY_CLASSES) + len(unusual_labels)


@pytest.mark.parametrize(
    ("other", "classes"),
    [
        (["NO_PNEUMONIA", "PNEUMONIA"], ("NO_PNEUMONIA", "PNEUMONIA")),
        (["0", "1"], BINARY_CLASSES),
        (["no", "yes"], BINARY_CLASSES),
    ],
)
def test_synonyms_of_two_roots_match_in_either_order(tmp_path, other, classes):
    files = write_tables(tmp_path, BINARY_CLASSES, other)
    for roots in (files, files[::-1]):
        labels, actual, problem_type, _ = resolve_classes(open_roots(roots, make_source_config()), False, ())
        assert (labels.tolist(), actual, problem_type) == (list(classes) * 2, classes, ProblemType.BINARY)


def map_labels(files, config, classes):
    samples = load_samples(open_roots(files, config), Preprocessing(), False, classes)
    problem_type = ProblemType.BINARY if len(classes) == 2 else ProblemType.MULTICLASS_WITH_NEGATIVE
    matched = map_to_model_classes(samples, classes, problem_type)
    return [matched.classes[target] for target in matched.table.target]


@pytest.mark.parametrize(
    ("labels", "classes", "expected"),
    [
        (["healthy", "bacteria", "Viral Pneumonia"], BINARY_CLASSES, ["NORMAL", "PNEUMONIA", "PNEUMONIA"]),
        (["healthy", "bacteria", "Viral Pneumonia"], CAUSE_CLASSES, CAUSE_CLASSES),
        (BINARY_CLASSES, CAUSE_CLASSES, ["NORMAL", "not NORMAL"]),
        (BINARY_CLASSES, ("NO_PNEUMONIA", "PNEUMONIA"), ["NO_PNEUMONIA", "PNEUMONIA"]),
        (["1", "0"], ("NORMAL", "TB"), ["TB", "NORMAL"]),
    ],
)
def test_known_labels_map_to_model_classes(tmp_path, labels, classes, expected):
    assert map_labels(write_tables(tmp_path, labels), make_source_config(), classes) == list(expected)


@pytest.mark.parametrize(
    ("labels", "classes", "suggestions"),
    [
        (["NORMAL", "TUBERCULOSIS"], BINARY_CLASSES, {"TUBERCULOSIS": "PNEUMONIA"}),
        ([*BINARY_CLASSES, "TUBERCULOSIS"], BINARY_CLASSES, {"TUBERCULOSIS": None}),
        ([*BINARY_CLASSES, "TUBERCULOSIS"], CAUSE_CLASSES, {"TUBERCULOSIS": None}),
        (["Normal CXR", "PNEUMONIA"], BINARY_CLASSES, {"Normal CXR": "NORMAL"}),
        (["NORMAL", "grade>=2"], ("NORMAL", "score=2, or more"), {"grade>=2": "score=2, or more"}),
        (["NO_PNEUMONIA", "PNEUMONIA"], ("NORMAL", "TB"), {"NO_PNEUMONIA": "NORMAL", "PNEUMONIA": "TB"}),
    ],
)
def test_unknown_labels_never_map_to_model_classes(tmp_path, labels, classes, suggestions):
    files = write_tables(tmp_path, labels)
    with pytest.raises(PneumoError, match="are not the model's") as error:
        map_labels(files, make_source_config(), classes)
    config = parse_suggestions(error.value)
    assert config.labels == suggestions
    assert len(set(map_labels(files, config, classes))) == 2


def test_subgroups_and_readers_reach_the_sample_table(tmp_path):
    first, second = write_tables(tmp_path, [*BINARY_CLASSES, "NORMAL"], BINARY_CLASSES)
    extra = {"Scanner": ["GE", "007", "n/a"], "A": ["healthy", "1.0", ""], "Dr B": ["Nomal", "-", "pneumonia"]}
    pd.read_csv(first).assign(**extra).to_csv(first, index=False)
    overrides = ["subgroups=[scanner]", "readers=[A,Dr B]"]

    def load_table(*more):
        return load_samples(
            open_roots([first, second], _parse_source_config([*overrides, *more], None, None)), Preprocessing()
        ).table

    with pytest.raises(PneumoError, match=r"reader Dr B.*labels\.Nomal=NORMAL"):
        load_table()
    with pytest.raises(PneumoError, match="readers names C, but no label table"):
        load_table("readers=[C]")
    assert load_table("labels.Nomal=NORMAL")[["subgroup:scanner", "reader:A", "reader:Dr B"]].to_dict("list") == {
        "subgroup:scanner": ["GE", "007", "", "", ""],
        "reader:A": ["NORMAL", "PNEUMONIA", "", "", ""],
        "reader:Dr B": ["NORMAL", "", "PNEUMONIA", "", ""],
    }


def test_readers_dash_is_negative_unless_the_column_has_another_negative(tmp_path):
    files = write_tables(tmp_path, [*BINARY_CLASSES, "NORMAL"], [*BINARY_CLASSES, "NORMAL"])
    columns = [
        {"A": ["None", "PNEUMONIA", ""], "B": ["-", "+", "n/a"]},
        {"A": ["-", "-", "None"], "B": ["NORMAL", "PNEUMONIA", "-"]},
    ]
    for file, readers in zip(files, columns, strict=True):
        pd.read_csv(file).assign(**readers).to_csv(file, index=False)
    table = load_samples(open_roots(files, make_source_config(readers=["A", "B"])), Preprocessing()).table
    assert table["reader:A"].tolist() == [*BINARY_CLASSES, "", "NORMAL", "NORMAL", "NORMAL"]
    assert table["reader:B"].tolist() == [*BINARY_CLASSES, "", *BINARY_CLASSES, ""]
