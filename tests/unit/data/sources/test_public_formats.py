"""Synthetic rows under the headers of public data sets."""

import numpy as np
import pytest

from pneumo.data.sources.roots import open_roots
from pneumo.utils.errors import PneumoError
from source_factory import create_empty_files, get_rows, make_source_config, read_listing

NIH = """\
Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,Patient Gender,View Position,\
OriginalImage[Width,Height],OriginalImagePixelSpacing[x,y],
00000001_000.png,Edema|Pneumonia,0,1,058Y,F,PA,2500,2048,0.168,0.168,
00000001_001.png,Cardiomegaly,1,1,412,F,AP,2500,2048,0.168,0.168,
00000002_000.png,No Finding,0,2,50,M,AP,2992,2991,0.143,0.143,
00000003_000.png,No Finding,0,3,20,M,AP,2992,2991,0.143,0.143,
"""

NIH_BOXES = """\
Image Index,Finding Label,Bbox [x,y,w,h],,,
00000001_000.png,Atelectasis,9,9,9,9
00000001_000.png,Pneumonia,210.5,420.25,130.0,240.75
00000002_000.png,Cardiomegaly,330.0,440.0,450.5,350.0
"""

NIH_IMAGES = [f"images_00{n}/images/0000000{name}.png" for n, name in [(1, "1_000"), (1, "1_001"), (2, "2_000")]]

CHEXPERT = """\
Path,Sex,Age,Frontal/Lateral,AP/PA,No Finding,Edema,Pneumonia
CheXpert-v1.0-small/train/patient00001/study1/view1_frontal.jpg,Female,40,Frontal,AP,,,1.0
CheXpert-v1.0-small/train/patient00001/study1/view2_lateral.jpg,Female,40,Lateral,,,,1.0
CheXpert-v1.0-small/train/patient00002/study1/view1_frontal.jpg,Male,50,Frontal,PA,1.0,0.0,
CheXpert-v1.0-small/train/patient00003/study1/view1_frontal.jpg,Male,60,Frontal,PA,,1.0,-1.0
CheXpert-v1.0-small/train/patient00004/study1/view1_frontal.jpg,Male,60,Frontal,PA,,1.0,0.0
"""


def write_table(root, text, *images):
    (create_empty_files(root, *images) / "list.csv").write_text(text)
    return root / "list.csv"


def test_nih_findings_give_labels(tmp_path):
    file = write_table(tmp_path, NIH, *NIH_IMAGES)
    listing = read_listing(file)
    assert get_rows(listing, "path", "label", "finding", "patient", "view", "sex") == [
        [NIH_IMAGES[0], "PNEUMONIA", "pneumonia", "1", "PA", "F"],
        [NIH_IMAGES[1], "NO_PNEUMONIA", "other", "1", "AP", "F"],
        [NIH_IMAGES[2], "NO_PNEUMONIA", "normal", "2", "AP", "M"],
    ]
    np.testing.assert_array_equal(listing.table.age, [58, np.nan, 50])
    assert "boxes" not in listing.table
    assert "1 image listed but not found" in listing.warnings[0]
    assert listing.warnings[1].startswith("Counted as NO_PNEUMONIA: 1 image with other findings")
    assert read_listing(file, other_findings="drop").table.label.tolist() == ["PNEUMONIA", "NORMAL"]
    renamed = read_listing(file, labels={"cardiomegaly": "HEART"}, other_findings="drop")
    assert renamed.table.label.tolist() == ["PNEUMONIA", "HEART", "NORMAL"]


def test_nih_lists_give_the_split(tmp_path):
    file = write_table(tmp_path, NIH, *NIH_IMAGES)
    (tmp_path / "train_val_list.txt").write_text("00000001_000.png\r\n00000001_001.png")
    (tmp_path / "test_list.txt").write_text("00000002_000.png\n00000003_000.png\n")
    assert read_listing(file).table.split.tolist() == ["train", "train", "test"]
    assert set(read_listing(file, columns={"split": ""}).table.split) == {""}


def test_any_one_finding_can_be_the_label(tmp_path):
    nih = write_table(tmp_path / "nih", NIH, *NIH_IMAGES)
    assert get_rows(read_listing(nih, columns={"label": "cardiomegaly"}), "label", "finding") == [
        ["NO_CARDIOMEGALY", "other"],
        ["CARDIOMEGALY", "cardiomegaly"],
        ["NO_CARDIOMEGALY", "normal"],
    ]
    chexpert = write_table(tmp_path, CHEXPERT)
    assert read_listing(chexpert, columns={"label": "Edema"}).table.label.tolist() == ["NO_EDEMA"] * 2 + ["EDEMA"] * 2
    for file, name in [(nih, "Edema|Pneumonia"), (nih, "No Finding"), (chexpert, "No Finding")]:
        with pytest.raises(PneumoError, match=r"must be one finding of .*Edema, Pneumonia"):
            read_listing(file, columns={"label": name})


def test_nih_without_images_is_rejected(tmp_path):
    with pytest.raises(PneumoError, match=r"no image named 00000001_000\.png below"):
        read_listing(write_table(tmp_path, NIH))


def test_nih_boxes(tmp_path):
    file = write_table(tmp_path, NIH_BOXES, *NIH_IMAGES)
    positive_row = ["PNEUMONIA", "1", [(210.5, 420.25, 130, 240.75)]]
    assert get_rows(read_listing(file, with_masks=True, other_findings="drop"), "label", "patient", "boxes") == [
        positive_row
    ]
    both = read_listing(file, with_masks=True)
    assert get_rows(both, "label", "patient", "boxes") == [positive_row, ["NO_PNEUMONIA", "2", []]]


def test_rsna_boxes(tmp_path):
    text = "patientId,x,y,width,height,Target\nb,1,2,3,4,1\nb,5,6,7,8,1\na,,,,,0\n"
    file = write_table(tmp_path, text, "stage_2_train_images/a.dcm")
    with pytest.raises(PneumoError, match="line 2: no image named b"):
        read_listing(file)
    create_empty_files(tmp_path, "stage_2_train_images/b.dcm")
    assert get_rows(read_listing(file), "path", "label", "patient", "boxes") == [
        ["stage_2_train_images/a.dcm", "NO_PNEUMONIA", "", []],
        ["stage_2_train_images/b.dcm", "PNEUMONIA", "", [(1, 2, 3, 4), (5, 6, 7, 8)]],
    ]
    with pytest.raises(PneumoError, match="other_findings would have no effect"):
        read_listing(file, other_findings="drop")


def test_rsna_classes(tmp_path):
    text = "patientId,class\na,Normal\nb,Lung Opacity\nb,Lung Opacity\nc,No Lung Opacity / Not Normal\n"
    file = write_table(tmp_path, text, *(f"stage_2_train_images/{name}.dcm" for name in "abc"))
    assert get_rows(read_listing(file, other_findings="drop"), "patient", "label") == [
        ["", "NORMAL"],
        ["", "PNEUMONIA"],
    ]
    assert read_listing(file).table.label.tolist() == ["NO_PNEUMONIA", "PNEUMONIA", "NO_PNEUMONIA"]


def test_chexpert_codes_give_labels(tmp_path):
    file = write_table(tmp_path, CHEXPERT)
    listing = read_listing(file, other_findings="drop")
    assert get_rows(listing, "path", "label", "patient", "view", "sex", "age") == [
        ["train/patient00001/study1/view1_frontal.jpg", "PNEUMONIA", "patient00001", "AP", "F", 40],
        ["train/patient00002/study1/view1_frontal.jpg", "NORMAL", "patient00002", "PA", "M", 50],
    ]
    assert [note.startswith("Excluded: 1 image") for note in listing.warnings] == [True] * 3
    everything = read_listing(file, laterals="keep", uncertain="positive").table
    assert everything.label.tolist() == ["PNEUMONIA", "PNEUMONIA", "NO_PNEUMONIA", "PNEUMONIA", "NO_PNEUMONIA"]
    assert everything["view"][1] == "LATERAL"
    assert read_listing(file, uncertain="negative").table.label.tolist() == ["PNEUMONIA", *["NO_PNEUMONIA"] * 3]


def test_chexpert_split_tables_are_one_site(tmp_path):
    (tmp_path / "train.csv").write_text(CHEXPERT)
    (tmp_path / "valid.csv").write_text(CHEXPERT.replace("/train/patient0", "/valid/patient6"))
    (source,) = open_roots([tmp_path / "valid.csv", tmp_path / "train.csv"], make_source_config())
    assert source.name == tmp_path.name
    assert source.listing.table.split.tolist() == ["train"] * 3 + ["test"] * 3
    assert source.listing.table.path.str.startswith("valid/").tolist() == [False] * 3 + [True] * 3


def test_added_label_column_takes_precedence(tmp_path):
    header, first, *_ = CHEXPERT.splitlines()
    file = write_table(tmp_path, f"{header},label\n{first},mine\n", first.partition(",")[0])
    assert get_rows(read_listing(file), "path", "label") == [[first.partition(",")[0], "mine"]]


def test_invalid_cell_is_not_negative(tmp_path):
    with pytest.raises(PneumoError, match=r"line 5: the cell '\(1.0\)' is not 1, 0, -1 or blank"):
        read_listing(write_table(tmp_path, CHEXPERT.replace("-1.0", "(1.0)")))
    assert len(read_listing(write_table(tmp_path, CHEXPERT.replace(",,", ",NA,"))).table) == 3
    misspelled = read_listing(write_table(tmp_path, NIH.replace("Cardiomegaly", "Pnuemonia"), *NIH_IMAGES))
    assert misspelled.table.label.tolist() == ["PNEUMONIA", "Pnuemonia", "NO_PNEUMONIA"]


def test_configured_column_overrides_nih_finding_labels(tmp_path):
    text = "Image Index,Finding Labels,Pneumothorax\n00000001_000.png,No Finding,1\n00000001_001.png,Pneumothorax,0\n"
    listing = read_listing(write_table(tmp_path, text, *NIH_IMAGES), columns={"label": "pneumothorax"})
    assert get_rows(listing, "path", "label") == [[NIH_IMAGES[0], "PNEUMOTHORAX"], [NIH_IMAGES[1], "NO_PNEUMOTHORAX"]]


@pytest.mark.parametrize(
    ("text", "column", "expected"),
    [
        ("Path,Frontal/Lateral,AP/PA,No Finding,Pneumonia,pneumonia\nx/a.png,Frontal,PA,,1,0\n", "pneumonia", "0"),
        ("patientId,x,y,width,height,Target,target\na,1,2,3,4,1,0\n", "target", "0"),
        ("patientId,class,expert\na,Lung Opacity,healthy\n", "expert", "healthy"),
    ],
)
def test_configured_column_overrides_other_public_formats(tmp_path, text, column, expected):
    assert read_listing(write_table(tmp_path, text, "x/a.png"), columns={"label": column}).table.label.tolist() == [
        expected
    ]


def test_mimic_blank_is_negative_and_validate_is_a_split(tmp_path):
    text = "path,split,No Finding,Pneumonia\na,train,1.0,\nb,validate,,1.0\nc,test,,\nd,test,,-1.0\n"
    assert get_rows(
        read_listing(write_table(tmp_path, text), columns={"label": "Pneumonia"}), "label", "finding", "split"
    ) == [["NO_PNEUMONIA", "normal", "train"], ["PNEUMONIA", "pneumonia", "val"], ["NO_PNEUMONIA", "other", "test"]]
    with pytest.raises(PneumoError, match="line 3: the label is empty"):
        read_listing(
            write_table(tmp_path, "path,No Finding,Pneumonia\na,0,1\nb,,\nc,1,0\n"), columns={"label": "Pneumonia"}
        )
