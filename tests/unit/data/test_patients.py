import pandas as pd
import pytest

from pneumo.data.patients import (
    assign_patients,
    describe_patient_directories,
    describe_patients,
    hash_dicom_id,
    hash_id,
)
from pneumo.utils.errors import PneumoError

ID_COLUMNS = ["patient", "dicom_patient"]


def make_table(pattern=None, known_patterns=(), **columns):
    count = len(next(iter(columns.values())))
    defaults = {
        "path": [f"{index}.png" for index in range(count)],
        "patient": "",
        "patient_directory": "",
        "dicom_patient": "",
    }
    rows = pd.DataFrame(defaults | {"site": "north"} | columns, index=range(count, 0, -1))
    return rows.assign(**assign_patients(rows, pattern, known_patterns))


def list_patients(**columns):
    return make_table(**columns).patient.tolist()


@pytest.mark.parametrize(
    ("name", "patient"),
    [
        ("person12_bacteria_46.jpeg", "person12_bacteria"),
        ("person12_virus_35.jpeg", "person12_virus"),
        ("IM-0115-0001-0002.jpeg", "IM-0115"),
        ("NORMAL2-IM-0115-0001.jpeg", "NORMAL2-IM-0115"),
        ("BACTERIA-1135262-0001.jpeg", "BACTERIA-1135262"),
        ("scan.jpeg", ""),
    ],
)
def test_patient_is_parsed_from_known_file_names(name, patient):
    assert list_patients(path=[f"train/NORMAL/{name}"]) == [patient]


def test_id_sources_apply_in_priority_order():
    result = make_table(
        path=[
            *(f"person{index}_virus_1.jpeg" for index in range(3)),
            "IM-0001-0001.jpeg",
            "IM-0002-0001.jpeg",
            "x.png",
        ],
        patient=["7", "", "", "", "", ""],
        dicom_patient=["a", "b", "", "", "", ""],
        patient_directory=["f", "g", "h", "i", "", ""],
    )
    assert result.patient.tolist() == ["7", "dicom-2", "person2_virus", "i", "IM-0002", ""]
    assert describe_patients(result)[0].startswith("The patient is unknown for 1 of 6 images")
    assert describe_patient_directories(result) == ["1 subdirectories, with 1 images, are each treated as one patient."]


def test_pattern_extracts_patient_and_must_match_every_path():
    assert list_patients(path=["x_07.png", "y_8.png", "z_7.png"], pattern=r"_(\d+)") == ["07", "8", "07"]
    with pytest.raises(PneumoError, match=r"does not match x\.png"):
        list_patients(path=["x.png"], pattern=r"\d")


def test_equivalent_spellings_are_one_patient():
    assert list_patients(patient=["1009", "1,009", "19"]) == ["1009", "1009", "19"]
    expected = ["007", "007", "70", "ab01", "ab01", "0", "0"]
    assert list_patients(patient=["007", "7", "70", "ab01", "AB1", "0", "000"]) == expected


@pytest.mark.parametrize("column", ID_COLUMNS)
@pytest.mark.parametrize("ids", ["xxxxxx", "uvwxyz"])
def test_constant_or_per_file_ids_are_overridden(column, ids):
    assert list_patients(**{column: list(ids)}, patient_directory=list("aabbcc")) == list("aabbcc")
    names = [f"person{index // 2}_virus_{index}.jpeg" for index in range(6)]
    assert list_patients(**{column: list(ids)}, path=names) == [name[:13] for name in names]


def test_placeholders_are_ignored():
    assert list_patients(patient=["ANONYMOUS", "Anonymous", "7"], patient_directory=["a", "", "c"]) == ["a", "", "7"]
    assert set(list_patients(patient=["12345"] * 30 + ["7"])) == {"", "7"}
    assert list_patients(patient=["7"] * 3) == ["7"] * 3


def test_dicom_ids_override_batch_directories_and_viewer_names():
    ids = list(map(str, range(60)))
    assert len(set(list_patients(dicom_patient=ids, patient_directory=["one", "two"] * 30))) == 60
    assert list_patients(dicom_patient=["a", "b"], path=["IM-0001-0001.dcm", "IM-0001-0002.dcm"]) == [
        "dicom-1",
        "dicom-2",
    ]


def test_each_site_keeps_its_spelling_of_an_id():
    result = make_table(patient=["7", "007", "7", ""], site=["north", "south", "south", "south"])
    assert result.patient.tolist() == ["7", "007", "007", ""]
    assert result.patient_hash.tolist() == [hash_id("7")] * 3 + [""]


def test_id_has_the_same_hash_in_label_table_and_dicom():
    result = make_table(patient=["ab7", ""], dicom_patient=["", hash_dicom_id("AB007")])
    assert result.patient.tolist() == ["ab7", "dicom-1"]
    assert result.patient_hash.nunique() == 1


def test_dicom_id_of_a_whole_batch_is_ignored():
    result = make_table(patient=list(map(str, range(60))), dicom_patient=["a", "b"] * 30)
    assert set(result.dicom_hash) == {""}


def test_known_pattern_applies_to_matching_paths():
    paths = ["P1_a.png", "P2_a.png", "other.png"]
    assert list_patients(path=paths, patient=["", "", "9"], known_patterns=[r"(P\d+)_"]) == ["P1", "P2", "9"]


@pytest.mark.parametrize("spelling", ["1,022", "1.022", "1 022", "1\u202f022", "1'022", "1\u2019022", "1,022.00"])
def test_thousands_separators_do_not_change_a_patient(spelling):
    result = make_table(patient=[spelling, "1022", "1", "122"])
    assert result.patient.tolist() == [spelling, spelling, "1", "122"]
    assert result.patient_hash.tolist() == [hash_id("1022"), hash_id("1022"), hash_id("1"), hash_id("122")]


def test_indian_digit_grouping_does_not_change_a_patient():
    assert make_table(patient=["1,00,022", "100022", "100,022"]).patient_hash.tolist() == [hash_id("100022")] * 3
