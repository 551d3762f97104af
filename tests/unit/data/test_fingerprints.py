"""Matching new data against a model's training fingerprints."""

import json

import pytest

from identity_support import CLASSES, make_training_fingerprints, match_source, write_label_table
from image_factory import draw_image, make_dicom, save_dicom, save_image
from pneumo.utils.errors import PneumoError


@pytest.mark.parametrize("relative_path", ["later.csv", "elsewhere/later.csv"])
def test_label_table_location_does_not_affect_matching(tmp_path, relative_path):
    records = make_training_fingerprints(
        write_label_table(tmp_path / "first.csv", tmp_path / "images", [0, 1], patient=["MRN1", "MRN2"])
    )
    assert "MRN1" not in json.dumps(records[0].keys).upper()
    same_directory = write_label_table(tmp_path / relative_path, tmp_path / "images", [2, 3], patient=["mrn01", "MRN3"])
    assert match_source(records, same_directory) == [True, False]

    other_images = write_label_table(tmp_path / relative_path, tmp_path / "other", [2, 3], patient=["mrn01", "MRN3"])
    with pytest.raises(PneumoError, match=r"1 images.*--set patient_ids=shared.*--set patient_ids=per_site"):
        match_source(records, other_images)
    assert match_source(records, other_images, patient_ids="shared") == [True, False]
    assert match_source(records, other_images, patient_ids="per_site") == [False, False]


def test_equal_id_at_a_named_site_matches(tmp_path):
    records = make_training_fingerprints(
        write_label_table(tmp_path / "a/a.csv", tmp_path / "a", [0, 1], patient=[1, 2], site="North")
    )
    later = write_label_table(tmp_path / "b/b.csv", tmp_path / "b", [2, 3], patient=[1, 2], site=["north", "south"])
    assert match_source(records, later, patient_ids="per_site") == [True, False]


def test_match_of_one_image_extends_to_its_patient(tmp_path):
    records = make_training_fingerprints(write_label_table(tmp_path / "a/a.csv", tmp_path / "a", [0, 1]))
    later = write_label_table(tmp_path / "b/b.csv", tmp_path / "b", [2, 3, 4], patient=["a", "a", "b"])
    save_image(tmp_path / "b/2.png", draw_image(0)[6:, ::-1])
    assert match_source(records, later) == [True, True, False]


def test_dicom_ids_follow_patient_ids(tmp_path):
    for directory, seeds, ids in (("a", [0, 1], ["A1", "A2"]), ("b", [2, 3], ["A1", "A3"])):
        for name, seed, patient in zip(CLASSES, seeds, ids, strict=True):
            save_dicom(tmp_path / directory / name / "scan.dcm", make_dicom(draw_image(seed), PatientID=patient))
    records = make_training_fingerprints(tmp_path / "a")
    assert match_source(records, tmp_path / "b", patient_ids="shared") == [True, False]
    assert match_source(records, tmp_path / "b", patient_ids="per_site") == [False, False]


def test_public_names_match_and_viewer_names_do_not(tmp_path):
    names = ["IM-0115-0001.png", "person1_virus_1.png"]
    records = make_training_fingerprints(write_label_table(tmp_path / "a/a.csv", tmp_path / "a", [0, 1], names))
    assert match_source(records, write_label_table(tmp_path / "b/b.csv", tmp_path / "b", [2, 3], names)) == [
        False,
        True,
    ]
