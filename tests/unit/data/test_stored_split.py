import shutil

import pytest

from identity_support import CLASSES, load_split_samples, write_label_table
from image_factory import draw_image, save_image, write_image_tree
from pneumo.checkpoints.run_directory import RunDirectory
from pneumo.data.stored_split import write_split
from pneumo.utils.errors import PneumoError


@pytest.fixture
def stored_split(tmp_path):
    """Class directories, and a run directory with their split."""
    data = write_image_tree(tmp_path / "data", [f"{CLASSES[index % 2]}/{index}.png" for index in range(60)])
    samples = load_split_samples(data)
    write_split(RunDirectory(tmp_path / "run"), samples)
    return data, samples.table


def test_split_from_keeps_the_split_when_labels_are_corrected(tmp_path, stored_split):
    data, before = stored_split
    for path in before[before.label == "NORMAL"].groupby("split").path.first():
        shutil.move(data / path, data / "PNEUMONIA")
    expected = before.set_index("digest").split.to_dict()
    assert load_split_samples(data).table.set_index("digest").split.to_dict() != expected
    assert load_split_samples(data, split_from=tmp_path / "run").table.set_index("digest").split.to_dict() == expected


def test_split_from_trains_on_new_images_unless_they_leak(tmp_path, stored_split):
    data, before = stored_split
    tested, missing = before[(before.split == "test") & (before.label == "NORMAL")].path.iloc[:2]
    (data / missing).unlink()
    shutil.copy(data / tested, data / "NORMAL/0_copy.png")
    save_image(data / "NORMAL/new.png", draw_image(999))
    after = load_split_samples(data, split_from=tmp_path / "run")
    expected = before[before.path != missing].set_index("path").split.to_dict() | {"NORMAL/new.png": "train"}
    assert after.table.set_index("path").split.to_dict() == expected
    assert after.excluded.path.tolist() == ["NORMAL/0_copy.png"]
    assert any(missing in warning for warning in after.warnings)


def test_split_from_rejects_invalid_arguments(tmp_path, stored_split):
    with pytest.raises(PneumoError, match="a run directory"):
        load_split_samples(stored_split[0], split_from=tmp_path)
    with pytest.raises(PneumoError, match=r"remove data\.split_seed"):
        load_split_samples(stored_split[0], split_from=tmp_path / "run", split_seed=1)
    with pytest.raises(PneumoError, match="none of the images"):
        load_split_samples(
            write_label_table(tmp_path / "other.csv", tmp_path / "other", [100, 101]), split_from=tmp_path / "run"
        )


def test_resume_ignores_new_images(tmp_path, stored_split):
    data, before = stored_split
    save_image(data / "NORMAL/new.png", draw_image(999))
    after = load_split_samples(data, resume=tmp_path / "run").table
    assert after.set_index("path").split.equals(before.set_index("path").split)
