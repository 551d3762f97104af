import os
from collections import Counter

import pydicom
import pytest

from image_factory import draw_image, make_dicom, save_dicom, save_image
from pneumo.data.sources.files import MAX_DIRECTORY_DEPTH, describe_skipped_files, iter_image_files
from pneumo.utils.errors import PneumoError
from source_factory import create_empty_files


def test_files_are_classified_by_content(tmp_path):
    data = save_dicom(tmp_path / "S1/IM1", make_dicom(draw_image(0))).read_bytes()
    (tmp_path / "S1/cut").write_bytes(data[:140])
    uid = pydicom.uid
    save_dicom(tmp_path / "S1/PR1", make_dicom(draw_image(0), Modality="PR"))
    for name, kind in {"S1/SR1.dcm": uid.BasicTextSRStorage, "DICOMDIR": uid.MediaStorageDirectoryStorage}.items():
        save_dicom(tmp_path / name, make_dicom(draw_image(0), SOPClassUID=kind))
    save_image(tmp_path / "noext", draw_image(1), format="JPEG")
    save_image(tmp_path / "x.j2k", draw_image(2))
    save_image(tmp_path / "x.ppm", draw_image(3))
    create_empty_files(tmp_path, "study.zip", ".DS_Store")
    (tmp_path / "README").write_text("BMI and age")
    os.mkfifo(tmp_path / "pipe.png")
    skipped = Counter()
    assert [file.name for file in iter_image_files(tmp_path, skipped)] == ["IM1", "cut", "noext", "x.j2k", "x.ppm"]
    assert describe_skipped_files(skipped) == (
        "3 DICOM files without an image, 1 other file, 1 special file, 1 zip archive"
    )


def test_directory_depth_is_limited(tmp_path):
    deepest = "d/" * MAX_DIRECTORY_DEPTH
    assert list(iter_image_files(create_empty_files(tmp_path, f"{deepest}a.png"))) == [tmp_path / deepest / "a.png"]
    with pytest.raises(PneumoError, match="nested more than 64 levels"):
        list(iter_image_files(create_empty_files(tmp_path, f"{deepest}d/a.png")))
