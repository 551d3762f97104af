import pandas as pd
import pytest

from identity_support import CLASSES, load_source, load_split_samples
from image_factory import draw_image, save_image, write_image_tree
from pneumo.data.samples import COLUMNS


def test_sample_table_has_the_documented_columns(synthetic_data):
    assert list(load_source(synthetic_data / "images").table) == list(COLUMNS)


def test_viewer_names_are_grouped_without_exclusions(tmp_path):
    names = [
        f"{name}/IM-{100 * (name == 'NORMAL') + index // 2:04d}-000{index % 2}.png"
        for name in CLASSES
        for index in range(20)
    ]
    samples = load_split_samples(
        write_image_tree(tmp_path, [f"{split_name}/{name}" for split_name in ("train", "test") for name in names])
    )
    assert len(samples.table) == 80
    assert samples.table[samples.table.split != "test"].groupby("patient").split.nunique().max() == 1


def test_roboflow_augmentations_are_duplicates(tmp_path):
    names = [f"{name}/1_jpg.rf.{index:032x}.jpg" for name in CLASSES for index in range(2)] + [
        f"NORMAL/2_jpg.rf.{5:032x}.jpg"
    ]
    table = load_source(write_image_tree(tmp_path, names)).table.set_index("path").loc[names]
    assert pd.factorize(table.duplicate_group)[0].tolist() == pd.factorize(table.group)[0].tolist() == [0, 0, 1, 1, 2]


@pytest.mark.parametrize(("per_class", "is_kept"), [(8, False), (15, True)])
def test_validation_directory_is_kept_if_large_enough(tmp_path, per_class, is_kept):
    counts = {"train": 12, "val": per_class, "test": 2}
    write_image_tree(
        tmp_path,
        [
            f"{split_name}/{name}/{index}.png"
            for split_name in counts
            for name in CLASSES
            for index in range(counts[split_name])
        ],
    )
    table = load_split_samples(tmp_path).table
    assert (table.split == "val").equals(table.path.str.startswith("val/")) == is_kept


def test_truncated_duplicate_cache_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("PNEUMO_CACHE", str(tmp_path / "cache"))
    data = write_image_tree(tmp_path / "data", ["NORMAL/a.png", "PNEUMONIA/b.png"])
    save_image(data / "NORMAL/mirrored.png", draw_image(0)[:, ::-1])
    assert load_source(data).table.duplicate_group.tolist() == [0, 0, 1]
    [file] = tmp_path.glob("cache/copies/*.npz")
    file.write_bytes(file.read_bytes()[:100])
    assert load_source(data).table.duplicate_group.tolist() == [0, 0, 1]
