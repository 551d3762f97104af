import pytest

from pneumo.data.views import parse_view


@pytest.mark.parametrize(
    ("view", "texts"),
    [
        ("AP", ["ap", "AP Supine", "A-P", "antero-posterior", "AP semi erect", "AP L", "AP axial"]),
        ("PA", ["PA", "P.A.", "chest PA", "PA lateral decubitus"]),
        ("LATERAL", ["L", "LL", "lat", "Left lateral", "R-LAT"]),
        ("CT", ["Axial", "coronal", "CT"]),
        ("", ["", "frontal", "AP/PA", "lateral decubitus", "LLD", "apical"]),
    ],
)
def test_view_spellings_are_parsed(view, texts):
    assert {parse_view(text) for text in texts} == {view}
