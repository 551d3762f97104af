"""Split detection from the layout of the roots, and resolution of file names."""

import gzip

import pytest

from pneumo.data.sources.roots import open_roots
from pneumo.utils.errors import PneumoError
from source_factory import create_empty_files, get_rows, make_source_config, read_listing

NIH_TABLE = "Image Index,Finding Labels\n1_0.png,Pneumonia\n2_0.png,No Finding\n"


def write_files(root, contents):
    for name, text in contents.items():
        (create_empty_files(root, name) / name).write_text(text)
    return root


def write_imagefolder(root, splits=("train", "validation", "test"), table_name="metadata.csv"):
    for split in splits:
        write_files(root / split, {table_name: "file_name,label\na.png,0\nb.png,1\n", "a.png": "", "b.png": ""})
    return [root / split / table_name for split in splits]


@pytest.mark.parametrize("root_kind", ["directory", "tables", "split_directories"])
def test_imagefolder_is_one_site_with_its_split(tmp_path, root_kind):
    tables = write_imagefolder(tmp_path / "chest")
    roots = {"directory": [tmp_path / "chest"], "tables": tables, "split_directories": [t.parent for t in tables]}
    (source,) = open_roots(roots[root_kind], make_source_config())
    assert set(source.sites) == {"chest"}
    assert dict(get_rows(source.listing, "path", "split")) == {
        f"{directory}/{name}.png": split
        for directory, split in [("train", "train"), ("validation", "val"), ("test", "test")]
        for name in "ab"
    }
    assert all(file.is_file() for file in source.files)


def test_imagefolder_with_one_metadata_file_keeps_its_split(tmp_path):
    write_files(tmp_path, {"metadata.csv": "file_name,label\ntrain/a.png,0\ntest/b.png,1\n", "train/a.png": ""})
    assert get_rows(read_listing(tmp_path), "path", "split") == [["test/b.png", "test"], ["train/a.png", "train"]]


def test_imagefolder_with_unknown_split_is_rejected(tmp_path):
    write_imagefolder(tmp_path, ["train", "holdout"])
    with pytest.raises(PneumoError, match=r"holdout has a metadata\.csv, but names no split"):
        read_listing(tmp_path)


def test_class_directories_override_metadata_unless_column_is_configured(tmp_path):
    create_empty_files(tmp_path, "train/NORMAL/a.png", "train/COVID/b.png")
    write_files(tmp_path, {"train/metadata.csv": "file_name,label\nNORMAL/a.png,1\nCOVID/b.png,0\n"})
    assert read_listing(tmp_path).table.label.tolist() == ["COVID", "NORMAL"]
    assert get_rows(read_listing(tmp_path, columns={"label": "label"}), "label", "split") == [
        ["0", "train"],
        ["1", "train"],
    ]


def test_split_directories_as_roots_keep_their_split(tmp_path):
    create_empty_files(
        tmp_path, *(f"{split}/{label}/a.png" for split in ("train", "test") for label in ("NORMAL", "PNEUMONIA"))
    )
    (source,) = open_roots([tmp_path / "train", tmp_path / "test"], make_source_config())
    assert sorted(get_rows(source.listing, "path", "label", "split")) == sorted(
        get_rows(read_listing(tmp_path), "path", "label", "split")
    )
    assert not source.listing.is_label_table


def test_compressed_split_tables_in_a_directory_named_training(tmp_path):
    tables = [create_empty_files(tmp_path / "training", "a.png") / f"{split}.csv.gz" for split in ("train", "validate")]
    for table, name in zip(tables, "ab", strict=True):
        table.write_bytes(gzip.compress(f"path,label\n{name}.png,0\n".encode()))
    (source,) = open_roots(tables, make_source_config())
    assert get_rows(source.listing, "path", "split") == [["a.png", "train"], ["b.png", "val"]]


def test_root_named_as_test_site_remains_a_site(tmp_path):
    tables = write_imagefolder(tmp_path, ["train", "test"])
    assert [source.name for source in open_roots(tables, make_source_config(), test_site="test")] == ["train", "test"]


@pytest.mark.parametrize("mask_directory", ["masks", "Lung Masks"])
def test_nih_names_never_resolve_to_masks(tmp_path, mask_directory):
    masks = {f"{mask_directory}/{name}": "mask" for name in ("1_0.png", "2_0.png")}
    write_files(tmp_path, {"list.csv": NIH_TABLE, "images/1_0.png": "image", "small/1_0.jpg": "small", **masks})
    assert read_listing(tmp_path / "list.csv").table.path.tolist() == ["images/1_0.png"]


@pytest.mark.parametrize("table", [NIH_TABLE, "path,label\n1_0.png,1\n", "patientId,class\n1_0,Normal\n"])
def test_ambiguous_name_is_rejected_unless_the_files_are_identical(tmp_path, table):
    write_files(tmp_path, {"list.csv": table, "a/1_0.png": "image", "b/1_0.png": "other"})
    with pytest.raises(PneumoError, match=r"is ambiguous.*a/1_0\.png, b/1_0\.png"):
        read_listing(tmp_path / "list.csv")
    write_files(tmp_path, {"b/1_0.png": "image", "a/1_0.png": "image"})
    assert (tmp_path / read_listing(tmp_path / "list.csv").table.path[0]).read_text() == "image"


def test_ambiguous_mask_is_rejected(tmp_path):
    write_files(tmp_path, {"images/a.png": "", "masks/a.png": "one", "masks/a.bmp": "other"})
    with pytest.raises(PneumoError, match=r"is ambiguous.*masks/a\.bmp, masks/a\.png"):
        read_listing(tmp_path, with_masks=True)


def test_bare_names_resolve_to_subdirectories(tmp_path):
    write_files(tmp_path, {"list.csv": "fname,mask\na.png,a.png\nb.png,b.png\n", "masks/a.png": "mask"})
    create_empty_files(tmp_path, "images/2024/a.png")
    listing = read_listing(tmp_path / "list.csv", with_masks=True, columns={"path": "fname"})
    assert get_rows(listing, "path", "mask") == [["b.png", "b.png"], ["images/2024/a.png", "masks/a.png"]]


def test_missing_file_is_not_replaced_from_a_subdirectory(tmp_path):
    write_files(tmp_path, {"list.csv": "path,label\na.png,0\nb.png,1\n", "a.png": "", "old/b.png": ""})
    assert read_listing(tmp_path / "list.csv").table.path.tolist() == ["a.png", "b.png"]


def test_boxes_are_kept_if_only_one_split_has_box_columns(tmp_path):
    tables = {
        "train.csv": "path,Pneumonia,Effusion,x,y,width,height\na.png,1,0,2,2,4,4\n",
        "test.csv": "path,Pneumonia,Effusion\nb.png,0,1\nc.png,0,0\n",
    }
    write_files(tmp_path, tables)
    (source,) = open_roots([tmp_path / name for name in tables], make_source_config(findings="all"))
    assert dict(get_rows(source.listing, "path", "boxes")) == {"a.png": [(2, 2, 4, 4)], "b.png": [], "c.png": []}


@pytest.mark.parametrize("train_table", ["path,mask\na.png,m.png\n", "path,x,y,width,height\na.png,2,2,4,4\n"])
def test_segmentation_rejects_a_split_without_masks_or_boxes(tmp_path, train_table):
    write_files(tmp_path, {"train.csv": train_table, "test.csv": "path,patient\nb.png,1\n"})
    with pytest.raises(PneumoError, match=r"a U-Net needs a mask column in all of .*test\.csv, .*train\.csv, or boxes"):
        open_roots([tmp_path / "train.csv", tmp_path / "test.csv"], make_source_config(), with_masks=True)
