"""data.findings, and the findings of a trained model, in each layout."""

import numpy as np
import pytest
from PIL import Image

from pneumo.config.preprocessing import Preprocessing
from pneumo.config.problem import UNKNOWN_TARGET, ProblemType
from pneumo.data.samples import hash_rows, load_samples
from pneumo.data.sources.listing import list_findings
from pneumo.data.sources.roots import open_roots
from pneumo.utils.errors import PneumoError
from pneumo.utils.files import compute_fingerprint
from source_factory import create_empty_files, get_rows, make_source_config, read_listing

COLUMNS = "path,Pneumonia,Effusion,x,y,width,height\na,1,0,2,2,4,4\na,1,0,8,8,4,4\nb,,1,,,,\nc,0,,,,,\nd,,,,,,"
CHEXPERT = "Path,Frontal/Lateral,AP/PA,No Finding,Pneumonia,Pleural Effusion,Support Devices\n"
CHEXPERT += "a,Frontal,AP,1.0,,,\nb,Frontal,AP,,1.0,-1.0,\nc,Frontal,PA,,-1.0,1.0,1.0"
VINDR = "image_id,class_name,rad_id,x_min,y_min,x_max,y_max\na,No finding,R1,,,,\na,No finding,R2,,,,\n"
VINDR += "b,Consolidation,R1,2,2,6,6\nb,Lung Opacity,R2,3,3,7,7\nb,Cardiomegaly,R1,4,4,9,9\nb,Cardiomegaly,R3,4,4,9,9\n"
VINDR += "c,Cardiomegaly,R1,4,4,9,9\nc,Cardiomegaly,R1,5,5,9,9\nc,No finding,R2,,,,\nc,No finding,R3,,,,"
PADCHEST = "ImageID,PatientID,Projection,Pediatric,Labels\na.png,1,PA,No,['normal']\n"
PADCHEST += "b.png,2,PA,Yes,\"['atypical pneumonia', ' kyphosis']\"\nc.png,3,AP,No,['kyphosis']"
NIH = "Image Index,Finding Labels\na.png,No Finding\nb.png,Edema|Pneumonia\nc.png,Mass"
MODEL_FINDINGS = ("Pneumonia", "Cardiomegaly", "Effusion")


def write_table(directory, text):
    create_empty_files(directory, "images/a.png", "images/b.png", "images/c.png", "images/d.png")
    (directory / "labels.csv").write_text(text)
    return directory / "labels.csv"


def format_findings(table):
    """Return each finding with its column as text, in which ? is unknown."""
    return [
        (name, "".join(table[f"finding:{name}"].map({0: "0", 1: "1"}).fillna("?"))) for name in list_findings(table)
    ]


def read_findings(directory, text, known=(), **options):
    (source,) = open_roots([write_table(directory, text)], make_source_config(**options), known_findings=known)
    return format_findings(source.listing.table)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (COLUMNS, {"Pneumonia": "1?0", "Effusion": "01?"}),
        ("path,fold,note,Mass,Rib lesion\na,0,x,yes,1.0\nb,1,y,No,NA", {"Mass": "10", "Rib lesion": "1?"}),
        ("path,label,Edema\na,NORMAL,0\nb,PNEUMONIA,1\nc,,1", {"Pneumonia": "01?", "Edema": "011"}),
        (CHEXPERT, {"Pneumonia": "01?", "Pleural Effusion": "0?1", "Support Devices": "001"}),
        (NIH, {"Pneumonia": "010", "Edema": "010", "Mass": "001"}),
        (PADCHEST, {"atypical pneumonia": "010", "kyphosis": "011"}),
        ('path,findings\na,"Mass, Edema"\nb,none\nc,Mass; Scar\nd,', {"Edema": "100", "Mass": "101", "Scar": "001"}),
        ("path,label\na,Mass|unsure\nb,Edema\nc,unsure", {"Edema": "?1", "Mass": "10"}),
        ("path,label\na,Mass\na,Edema\nb,Mass\nc,No Finding", {"Edema": "100", "Mass": "110"}),
        (VINDR, {"Cardiomegaly": "01?", "Consolidation": "0?0", "Lung Opacity": "0?0"}),
        ("image_id,rad_id,Mass,Edema\na,R1,1,0\na,R2,0,0\nb,R1,0,\nb,R2,0,1", {"Mass": "10", "Edema": "01"}),
        ("path,label\na,NORMAL\nb,VIRAL\nc,TB", {"Pneumonia": "010", "TB": "001", "Viral": "010"}),
    ],
)
def test_all_findings_of_each_layout(tmp_path, text, expected):
    assert read_findings(tmp_path, text, findings="all") == list(expected.items())


@pytest.mark.parametrize(("policy", "value"), [("drop", "?"), ("positive", "1"), ("negative", "0")])
def test_uncertain_policy_applies_to_each_finding(tmp_path, policy, value):
    findings = read_findings(tmp_path, CHEXPERT, findings=["effusion", "Pneumonia"], uncertain=policy)
    assert findings == [("effusion", f"0{value}1"), ("Pneumonia", f"01{value}")]


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("path,Pleural effusion,Mass,cardiomegaly\na,1,1,0\nb,0,0,1", {}, {"Cardiomegaly": "01", "Effusion": "10"}),
        ("path,label,Effusion\na,NO_PNEUMONIA,1\nb,PNEUMONIA,0", {}, {"Pneumonia": "01", "Effusion": "10"}),
        ("path,label\na,healthy\nb,BACTERIAL\nc,VIRAL", {}, {"Pneumonia": "011"}),
        ("path,label\na,0\nb,1", {}, {"Pneumonia": "01"}),
        ("path,label\na,NORMAL", {}, {"Pneumonia": "0"}),
        ("path,label\na,NO_EFFUSION\nb,EFFUSION", {}, {"Effusion": "01"}),
        ("path,label\na,left\nb,right", {"positive": "left"}, {"Pneumonia": "10"}),
        ("path,label\na,NORMAL\nb,TB", {"labels": {"TB": "PNEUMONIA"}}, {"Pneumonia": "01"}),
        ("path,Expert,Pneumonia\na,1,0\nb,0,1", {"columns": {"label": "Expert"}}, {"Pneumonia": "10"}),
        ("path,Effusion\na,Yes\nb,No", {"columns": {"label": "Effusion"}}, {"Effusion": "10"}),
        (COLUMNS, {"findings": ["EFFUSION"]}, {"Effusion": "01"}),
        (NIH, {"labels": {"Mass": "PNEUMONIA"}}, {"Pneumonia": "011"}),
        ("Image Index,Finding Labels,Pneumonia\na.png,Pneumonia,0\nb.png,Pneumonia,", {}, {"Pneumonia": "0"}),
        (VINDR, {"uncertain": "negative"}, {"Pneumonia": "010", "Cardiomegaly": "010"}),
    ],
)
def test_model_findings_are_selected_in_its_order_and_spelling(tmp_path, text, options, expected):
    assert read_findings(tmp_path, text, MODEL_FINDINGS, **options) == list(expected.items())


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (COLUMNS, {"findings": ["Pneumonia", "Mass"]}, "names Mass, which no source has; .* Pneumonia, Effusion$"),
        (COLUMNS, {"findings": ["Effusion", "pleural effusion"]}, "one finding twice"),
        ("path,Mass\na,1\nb,2", {"findings": "all"}, "line 3: the Mass cell '2' is not 1, 0, -1 or blank"),
        ("path,Mass\na,1\na,0", {"findings": "all"}, "line 3: .* with another value of Mass"),
        ("path,Edema,Oedema\na,1,0", {"findings": "all"}, "the columns Edema and Oedema name one finding"),
        ("path,label\na,NORMAL\na,PNEUMONIA", {"findings": "all"}, "with another label"),
        ("path,label\na,Nomal\nb,PNEUMONIA", {"findings": "all"}, r"data\.labels\.Nomal=NO_PNEUMONIA"),
        ("path,label\na,NORMAL\nb,TB", {"known": MODEL_FINDINGS}, r"--set labels\.TB=PNEUMONIA"),
        ("path,label\na,0\nb,1", {"known": MODEL_FINDINGS, "positive": "2"}, "positive class '2' is not among"),
        ("path,Mass\na,1\nb,0", {"known": MODEL_FINDINGS}, "has no finding among Pneumonia, .* the findings Mass"),
    ],
)
def test_invalid_findings_are_rejected(tmp_path, text, options, message):
    with pytest.raises(PneumoError, match=message):
        read_findings(tmp_path, text, **options)


def test_lists_and_readers_give_pneumonia_labels_without_findings(tmp_path):
    padchest = read_listing(write_table(tmp_path, PADCHEST))
    expected = [["NO_PNEUMONIA", "normal"], ["PNEUMONIA", "pneumonia"], ["NO_PNEUMONIA", "other"]]
    assert get_rows(padchest, "label", "finding") == expected
    vindr = read_listing(write_table(tmp_path, VINDR))
    assert get_rows(vindr, "label", "finding") == expected
    assert vindr.table.boxes.tolist() == [[], [(2, 2, 4, 4), (3, 3, 4, 4)], []]


def test_boxes_belong_to_the_first_finding(tmp_path):
    vindr = read_listing(write_table(tmp_path, VINDR), findings=["Cardiomegaly", "Consolidation"])
    assert vindr.table.boxes[1] == [(4, 4, 5, 5)] * 2
    assert "boxes" not in read_listing(write_table(tmp_path, COLUMNS), findings=["Effusion", "Pneumonia"]).table


def test_class_directories_and_finding_columns_load_together(tmp_path):
    table = write_table(tmp_path / "adults", COLUMNS)
    create_empty_files(tmp_path / "children", "NORMAL/e.png", "PNEUMONIA/f.png")
    for seed, file in enumerate(sorted(tmp_path.rglob("*.png"))):
        Image.fromarray(np.random.default_rng(seed).integers(0, 255, (16, 16), np.uint8)).save(file)

    def load_roots(*roots, **options):
        return load_samples(open_roots(list(roots), make_source_config(**options)), Preprocessing())

    samples = load_roots(tmp_path / "children", table, findings="all")
    assert (samples.findings, samples.problem_type) == (("Pneumonia", "Effusion"), ProblemType.MULTILABEL)
    assert format_findings(samples.table) == [("Pneumonia", "011?0"), ("Effusion", "??01?")]
    assert samples.table.target.tolist() == [0, 1, 1, UNKNOWN_TARGET, 0]
    assert samples.table.label.tolist() == ["NO_PNEUMONIA", "PNEUMONIA", "PNEUMONIA", "", "NO_PNEUMONIA"]
    assert samples.table.boxes.map(len).tolist() == [0, 0, 2, 0, 0]
    assert samples.list_exclusions().to_numpy().tolist() == [["images/d.png", "with no known finding", "adults"]]

    table.write_text(COLUMNS.replace("c,0,,", "c,0,0,"))
    changed = load_roots(tmp_path / "children", table, findings="all")
    assert changed.fingerprint != samples.fingerprint
    assert hash_rows(changed.table) != hash_rows(samples.table)

    binary = load_roots(tmp_path / "children")
    digests = binary.table.digest.tolist()
    assert binary.fingerprint == compute_fingerprint(sorted(zip(digests, ["normal", "pneumonia"], strict=True)))
    assert hash_rows(binary.table) == compute_fingerprint([[digests[0], 0], [digests[1], 1]])
