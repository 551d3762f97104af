"""Patients that earlier releases hashed are still recognized."""

import hashlib
import json

import pandas as pd
import pytest
import torch

from identity_support import match_source, write_label_table
from image_factory import draw_image, save_image
from pneumo.checkpoints.checkpoint import load_checkpoint
from pneumo.checkpoints.metadata import TrainingFingerprints
from pneumo.checkpoints.migrations.format_3 import _convert_fingerprints
from pneumo.config.preprocessing import Preprocessing
from pneumo.data.fingerprints import compute_training_fingerprints, match_training_fingerprints
from pneumo.data.samples import load_samples
from pneumo.data.sources.roots import open_roots
from pneumo.utils.files import compute_fingerprint
from source_factory import make_source_config
from support import STORED_RUNS, read_checkpoint


def test_format_3_hashes_of_ids_with_thousands_separators(tmp_path):
    patients = ["1,000", "1'022", "2,033", "4,000", "5,000"]
    paths = [save_image(tmp_path / f"{index}.png", draw_image(index)).name for index in range(len(patients))]
    pd.DataFrame({"path": paths, "label": [0, 1, 0, 1, 0], "patient": patients}).to_csv(tmp_path / "a.csv", index=False)
    samples = load_samples(open_roots([tmp_path / "a.csv"], make_source_config()), Preprocessing())
    # What 0.4.0 hashed for the IDs 1,000 and 1'022 and 2,033 and 4000.
    keys = [
        compute_fingerprint(f"{tmp_path.resolve()}:{compute_fingerprint(key)}") for key in ("1", "1'22", "2033", "4000")
    ]
    record = vars(compute_training_fingerprints(samples, "train")) | {"keys": keys}
    migrated = _convert_fingerprints(record | {"preprocessing": {"side": 256, "steps": Preprocessing().steps}})
    for fields, expected in ((migrated, ["train"] * 4 + [""]), (record, ["", "", "train", "train", ""])):
        assert (
            match_training_fingerprints([TrainingFingerprints(**fields)], samples, samples.table).tolist() == expected
        )


def list_stored_keys(release, root):
    """Return what `release` hashed for patient P07 under `root`, for a Kermany name, and for a viewer name."""
    if release == "format1":
        return [[str(root), "P07"], ["", "person1_virus"], ["", "IM-0115"]]
    return [f"{root}:p7", "name:person1_virus", "name:im-115"]


@pytest.mark.parametrize("release", ["format1", "format2"])
def test_stored_run_matches_new_images_of_its_patients(tmp_path, release):
    keys = [
        hashlib.sha256(json.dumps(key).encode()).hexdigest()[:16]
        for key in list_stored_keys(release, tmp_path.resolve())
    ]
    stored = read_checkpoint(STORED_RUNS / release / "cnn2")
    records = stored["card"]["seen"]
    (records["train"] if release == "format1" else records[0]["keys"]).extend(keys)
    torch.save(stored, tmp_path / "old.ckpt")
    names = ["IM-0115-0001.png", "a.png", "b.png", "person1_virus_9.png"]
    later = write_label_table(tmp_path / "later.csv", tmp_path, range(990, 994), names, patient=["", "P07", "P8", ""])
    migrated = load_checkpoint(tmp_path / "old.ckpt").metadata.training_fingerprints
    assert match_source(migrated, later) == [False, True, False, True]
