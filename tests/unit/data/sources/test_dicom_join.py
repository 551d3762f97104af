"""data.images joins a label table to the DICOM files of a PACS export."""

import numpy as np
import openpyxl
import pydicom
import pytest
from pydicom import Dataset, uid

from pneumo.config.preprocessing import Preprocessing
from pneumo.data.samples import load_samples
from pneumo.data.sources.roots import open_roots
from pneumo.utils.errors import PneumoError
from pneumo.utils.files import get_cache_directory
from source_factory import get_rows, make_source_config, read_listing

# Path → accession number, study UID, view.
EXPORT = {
    "a/1": ("00501", "1.2.1", "PA"),
    "a/2": ("00501", "1.2.1", "LL"),
    "b/1": ("00502", "1.2.2", "AP"),
    "b/2": ("00502", "1.2.2", "AP"),
    "c/1": ("X503", "1.2.3", "PA"),
}


def write_dicom(file, accession, study, view, number=0, **tags):
    dataset = Dataset()
    dataset.SOPClassUID = uid.DigitalXRayImageStorageForPresentation
    dataset.set_pixel_data(np.random.default_rng(number).integers(0, 255, (16, 16), np.uint8), "MONOCHROME2", 8)
    dataset.update({"AccessionNumber": accession, "StudyInstanceUID": study, "SOPInstanceUID": f"1.3.{number}"})
    dataset.update({"ViewPosition": view, "PatientID": f"P{study}", "Modality": "DX", **tags})
    file.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(file, enforce_file_format=True)


@pytest.fixture
def export(tmp_path):
    for number, (path, tags) in enumerate(EXPORT.items(), 1):
        write_dicom(tmp_path / "export" / path, *tags, number)
    (tmp_path / "export/README.txt").write_text("not an image")
    return tmp_path / "export"


def join_table(export, text, **options):
    (export.parent / "cohort.csv").write_text(text)
    return read_listing(export.parent / "cohort.csv", images=str(export), **options)


def test_workbook_is_joined_by_accession_number_and_exclusions_are_listed(export, tmp_path):
    workbook = openpyxl.Workbook()
    for row in [["Accession Number", "Pneumonia"], [501, "No"], ["00502", "Yes"], ["x503", "No"], ["599", "Yes"]]:
        workbook.active.append(row)
    workbook.save(tmp_path / "cohort.xlsx")
    sources = open_roots([tmp_path / "cohort.xlsx"], make_source_config(images=str(export)))
    samples = load_samples(sources, Preprocessing())
    assert samples.table[["path", "key", "target", "view", "error"]].to_numpy().tolist() == [
        ["a/1", "501", 0, "PA", ""],
        ["b/1", "00502", 1, "AP", ""],
        ["b/2", "00502", 1, "AP", ""],
        ["c/1", "x503", 0, "PA", ""],
    ]
    assert samples.classes == ("NO_PNEUMONIA", "PNEUMONIA")
    assert samples.list_exclusions().to_numpy().tolist() == [
        ["", "599", "without a DICOM image"],
        ["a/2", "501", "in lateral view (data.laterals=keep keeps them)"],
    ]
    assert "Excluded: 1 row without a DICOM image, such as '599' in row 5." in samples.warnings


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("StudyInstanceUID,label\n1.2.1,0\n1.2.2,1", {}, [["a/1", "0"], ["b/1", "1"], ["b/2", "1"]]),
        ("accession,SOP Instance UID,label\n502,1.3.3,0\n502,1.3.4,1", {}, [["b/1", "0"], ["b/2", "1"]]),
        ("Order,label\n501.0,0\nX503,1\n,1", {"columns": {"path": "Order"}}, [["a/1", "0"], ["c/1", "1"]]),
        ("accession,view,label\n501,PA,0", {}, [["a/1", "0"]]),
        ("accession,label\n501,0", {"laterals": "keep"}, [["a/1", "0"], ["a/2", "0"]]),
    ],
)
def test_each_kind_of_key_selects_its_frontal_images(export, text, options, expected):
    assert get_rows(join_table(export, text, **options), "path", "label") == expected


def test_findings_are_joined(export):
    listing = join_table(export, "accession,age,Edema,Mass\n502,old,1,0\n502,old,,0\n501,7,0,1", findings="all")
    assert get_rows(listing, "path", "finding:Edema", "finding:Mass") == [["a/1", 0, 1], ["b/1", 1, 0], ["b/2", 1, 0]]


def test_ambiguous_keys_and_other_images_of_an_order_are_excluded(export):
    write_dicom(export / "d/1", "0502", "1.2.4", "PA")
    write_dicom(export / "e/1", "X503", "1.2.5", "PA")  # another patient
    write_dicom(export / "a/3", "00501", "1.2.1", "", SeriesDescription="Chest LAT")
    write_dicom(export / "a/4", "00501", "1.2.1", "", Modality="US")
    write_dicom(export / "a/5", "00501", "1.2.1", "", Modality="SR")
    listing = join_table(export, "accession,label\n501,0\n502,0\n0502,1\nX503,1")
    assert get_rows(listing, "path", "key") == [["a/1", "501"], ["d/1", "0502"]]
    assert listing.excluded[["path", "key"]].to_numpy().tolist() == [
        ["", "502"],
        ["", "X503"],
        *([path, "501"] for path in ("a/4", "a/2", "a/3")),
    ]


def test_index_reads_only_headers_of_changed_files_and_stores_no_identifier(export, monkeypatch):
    datasets, read_file = [], pydicom.dcmread

    def record_read(*args, **kwargs):
        datasets.append(read_file(*args, **kwargs))
        return datasets[-1]

    monkeypatch.setattr(pydicom, "dcmread", record_read)
    text = "accession,label\n501,0\nX503,1"
    assert "Not read: 2 DICOM images that no row names." in join_table(export, text).warnings
    assert len(datasets) == len(EXPORT)
    write_dicom(export / "b/1", "X503", "1.2.3", "PA")
    assert join_table(export, text).table.path.tolist() == ["a/1", "b/1", "c/1"]
    assert len(datasets) == len(EXPORT) + 1
    assert not any("PixelData" in dataset for dataset in datasets)
    cached = "".join(file.read_text() for file in (get_cache_directory() / "dicom").iterdir())
    assert "PA" in cached
    assert "X503" not in cached
    assert "1.2.3" not in cached


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("accession,label\n7,0\n8,1", "line 2: '7' is not the accession number, study UID or SOP instance UID"),
        ("accession,label\n502,0\n00502,1", "line 3: b/1 is listed earlier with another label"),
        ("accession,label,x,y,w,h\n502,1,2,2,5,5", "line 2: a box or a mask belongs to one image"),
        ("path,label\nexport/a/1,0", "data.images would have no effect"),
    ],
)
def test_invalid_joins_are_rejected(export, text, message):
    with pytest.raises(PneumoError, match=message):
        join_table(export, text)


def test_missing_directory_or_option_is_named(export, tmp_path):
    with pytest.raises(PneumoError, match=r"data\.images must be a directory"):
        join_table(tmp_path / "absent", "accession,label\n501,0")
    with pytest.raises(PneumoError, match="--set images=DIR"):
        read_listing(tmp_path / "cohort.csv")


def test_forms_and_other_body_parts_are_excluded_only_beside_a_chest_radiograph(export):
    write_dicom(export / "f/chest", "601", "1.2.6", "PA", BodyPartExamined="CHEST")
    write_dicom(export / "f/abdomen", "601", "1.2.6", "AP", BodyPartExamined="ABDOMEN")
    write_dicom(export / "f/form", "601", "1.2.6", "", Modality="OT")
    write_dicom(export / "g/converted", "602", "1.2.7", "", Modality="OT", BodyPartExamined="BRUST")
    listing = join_table(export, "accession,label\n601,1\n602,0")
    assert get_rows(listing, "path") == [["f/chest"], ["g/converted"]]
    assert listing.excluded[["path", "reason"]].to_numpy().tolist() == [
        ["f/form", "of another modality than radiography"],
        ["f/abdomen", "of another body part than the chest"],
    ]


def test_damaged_file_and_key_of_several_studies_are_named(export):
    (export / "b/3.dcm").touch()
    write_dicom(export / "c/2", "X503", "1.2.9", "PA", PatientID="P1.2.3")
    warnings = " ".join(join_table(export, "accession,label\n502,1\nX503,0").warnings)
    assert "1 image file without a readable DICOM header, such as b/3.dcm." in warnings
    assert "1 row matched several studies, such as 'X503'" in warnings


def test_table_with_only_ambiguous_keys_is_rejected(export):
    write_dicom(export / "e/1", "X503", "1.2.5", "PA")
    with pytest.raises(PneumoError, match="matches several patients"):
        join_table(export, "accession,label\nX503,1")
