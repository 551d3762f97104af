import pytest

from pneumo.data.sources.classes import infer_classes
from pneumo.utils.errors import PneumoError
from source_factory import create_empty_files, read_listing

NAMES = [f"{split}/{label}/{n}.jpeg" for split in ("train", "test") for label in ("NORMAL", "PNEUMONIA") for n in "ab"]


def test_kaggle_archive_is_read_once(tmp_path):
    for tree in ("chest_xray", "chest_xray/chest_xray"):
        create_empty_files(tmp_path / tree, *NAMES)
    create_empty_files(
        tmp_path / "chest_xray", "__MACOSX/chest_xray/train/NORMAL/._a.jpeg", "train/NORMAL/._a.jpeg", "train/.DS_Store"
    )
    assert read_listing(tmp_path / "chest_xray").table.path.tolist() == sorted(NAMES)
    assert read_listing(tmp_path).table.path.tolist() == sorted(f"chest_xray/{name}" for name in NAMES)
    assert read_listing(tmp_path).warnings == []


def test_directory_names_give_label_split_and_patient(tmp_path):
    create_empty_files(
        tmp_path, "Train/normal/p1/a.PNG", "Train/Pneumonia/b.Jpg", "TEST/NORMAL/c.png", "TEST/pneumonia/d.png"
    )
    create_empty_files(tmp_path, "stray.png", "Train/normal/more.zip")
    listing = read_listing(tmp_path)
    assert infer_classes(listing.table.label, None)[0].tolist() == ["NORMAL", "Pneumonia", "Pneumonia", "NORMAL"]
    assert listing.table.split.tolist() == ["test", "test", "train", "train"]
    assert listing.table.patient_directory.tolist() == ["", "", "", "p1"]
    assert listing.table.age.isna().all()
    assert not listing.is_label_table
    assert "stray.png" in listing.warnings[0]
    assert listing.warnings[1] == "Skipped: 1 zip archive."


def test_invalid_layout_reports_cause(tmp_path):
    with pytest.raises(PneumoError, match="no directory or file"):
        read_listing(tmp_path / "absent")
    with pytest.raises(PneumoError, match="two class directories"):
        read_listing(create_empty_files(tmp_path, "NORMAL/a.png"))
    (tmp_path / "COVID").mkdir()
    with pytest.raises(PneumoError, match="COVID contains no images"):
        read_listing(tmp_path)


def test_directory_labels_are_renamed(tmp_path):
    create_empty_files(tmp_path, "COVID/a.png", "NORMAL/b.png", "Viral/c.png")
    listing = read_listing(tmp_path, labels={"covid": None, "VIRAL": "PNEUMONIA"})
    assert listing.table.label.tolist() == ["NORMAL", "PNEUMONIA"]
    assert listing.warnings[0].startswith("Excluded: 1 image labeled 'COVID'")
    with pytest.raises(PneumoError, match=r"labels\.virl matches no label.*Viral"):
        read_listing(tmp_path, labels={"virl": None})


def test_cause_is_parsed_from_both_kermany_naming_schemes(tmp_path):
    names = ["BACTERIA-1-0001", "VIRUS-2-0001", "person1_bacteria_1", "person1_virus_6"]
    create_empty_files(tmp_path, "NORMAL/IM-0001-0001.jpeg", *(f"PNEUMONIA/{name}.jpeg" for name in names))
    assert read_listing(tmp_path, label="cause").table.label.tolist() == ["NORMAL", *["BACTERIAL", "VIRAL"] * 2]
    with pytest.raises(PneumoError, match=r"PNEUMONIA/x\.jpeg"):
        read_listing(create_empty_files(tmp_path, "PNEUMONIA/x.jpeg"), label="cause")


def test_output_directories_are_skipped(tmp_path):
    create_empty_files(tmp_path, "NORMAL/a.png", "PNEUMONIA/b.png", "audit/.pneumo-output", "audit/c.png")
    create_empty_files(tmp_path, "outputs/day/run/.hydra/config.yaml", "outputs/day/run/roc.png")
    create_empty_files(tmp_path, "NORMAL/maps/.pneumo-output", "NORMAL/maps/a.png")
    listing = read_listing(tmp_path)
    assert listing.table.path.tolist() == ["NORMAL/a.png", "PNEUMONIA/b.png"]
    assert listing.warnings == ["Skipped: 3 output directories of pneumo."]


def test_masks_may_be_outputs_or_links(tmp_path):
    create_empty_files(
        tmp_path, "images/test/p1/a.jpg", "images/b.jpg", "masks/.pneumo-output", "masks/test/p1/a_mask.png"
    )
    with pytest.raises(PneumoError, match=r"no mask .* images/b\.jpg"):
        read_listing(tmp_path, with_masks=True)
    (tmp_path / "masks/b.png").symlink_to("test/p1/a_mask.png")
    rows = (
        read_listing(tmp_path, with_masks=True)
        .table[["mask", "split", "patient_directory", "label"]]
        .to_numpy()
        .tolist()
    )
    assert rows == [["masks/b.png", "", "", ""], ["masks/test/p1/a_mask.png", "test", "p1", ""]]


def test_links_are_followed_once(tmp_path):
    root = create_empty_files(tmp_path / "set", "NORMAL/a.png", "PNEUMONIA/b.png")
    create_empty_files(tmp_path, "chain/30/c.png")
    for level in range(30):
        (tmp_path / f"chain/{level}").mkdir()
        for link_name in "lr":
            (tmp_path / f"chain/{level}/{link_name}").symlink_to(f"../{level + 1}")
    links = {"NORMAL/up": "..", "NORMAL/z.png": "a.png", "NORMAL/loop": "loop", "self": "."}
    for link, target in (links | {"PNEUMONIA/far": "../../chain/0", "PNEUMONIA/a.png": "../NORMAL/a.png"}).items():
        (root / link).symlink_to(target)
    expected = ["NORMAL/a.png", "PNEUMONIA/a.png", "PNEUMONIA/b.png", f"PNEUMONIA/far/{'l/' * 30}c.png"]
    assert read_listing(root).table.path.tolist() == expected


def test_masks_are_neither_images_nor_patients(tmp_path):
    images = ["COVID/images/1.png", "COVID/p2/images/2.png", "Normal/3.png", "Normal/with_mask.png"]
    create_empty_files(
        tmp_path, *images, "COVID/masks/1.png", "COVID/p2/lung masks/2.png", "Normal/3_mask.png", "Masks/3.png"
    )
    listing = read_listing(tmp_path)
    assert listing.table.path.tolist() == images
    assert listing.table.patient_directory.tolist() == ["", "p2", "", ""]
    assert listing.warnings == ["Skipped: 4 masks."]


@pytest.mark.parametrize(
    "option",
    [
        {"columns": {"patient": "MRN"}},
        {"subgroups": ["scanner"]},
        {"readers": ["A"]},
        {"uncertain": "positive"},
        {"other_findings": "drop"},
    ],
)
def test_table_options_are_rejected_for_directory(tmp_path, option):
    with pytest.raises(PneumoError, match=f"data.{next(iter(option))}.* would have no effect"):
        read_listing(create_empty_files(tmp_path, *NAMES), **option)
