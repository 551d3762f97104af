"""CT slices are not radiographs."""

import pytest

from image_factory import draw_image, make_dicom, save_dicom
from pneumo import PneumoError, XrayDataModule, load


def test_ct_slice_is_rejected_in_training_and_abstains_in_prediction(tmp_path, svm_run):
    for label, modality in [("NORMAL", "DX"), ("PNEUMONIA", "CT")]:
        save_dicom(tmp_path / label / "a.dcm", make_dicom(draw_image(0), Modality=modality))
    with pytest.raises(PneumoError, match=r"PNEUMONIA/a\.dcm: it is a CT slice"):
        XrayDataModule(tmp_path).setup()
    assert load(svm_run).predict(tmp_path / "PNEUMONIA/a.dcm").prediction.isna().all()
