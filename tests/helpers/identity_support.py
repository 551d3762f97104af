"""Small data sets on disk, for tests of patient identity and training fingerprints."""

import os
from dataclasses import replace

import pandas as pd

from image_factory import draw_image, save_image
from pneumo.config.preprocessing import Preprocessing
from pneumo.config.schema import SourceConfig
from pneumo.data.datamodule import XrayDataModule
from pneumo.data.fingerprints import compute_training_fingerprints, get_patient_patterns, match_training_fingerprints
from pneumo.data.samples import load_samples
from pneumo.data.sources.roots import open_roots

CLASSES = ["NORMAL", "PNEUMONIA"]


def load_source(source, known_patterns=(), **options):
    return load_samples(open_roots([source], SourceConfig(**options)), Preprocessing(), known_patterns=known_patterns)


def write_label_table(file, image_directory, seeds, names=None, **columns):
    """Write one synthetic image per seed to `image_directory`, and list them in `file` with alternating labels."""
    names = names or [f"{seed}.png" for seed in seeds]
    file.parent.mkdir(parents=True, exist_ok=True)
    paths = [
        os.path.relpath(save_image(image_directory / name, draw_image(seed)), file.parent)
        for name, seed in zip(names, seeds, strict=True)
    ]
    labels = [CLASSES[index % 2] for index in range(len(paths))]
    pd.DataFrame({"path": paths, "label": labels, **columns}).to_csv(file, index=False)
    return file


def make_training_fingerprints(source, **options):
    samples = load_source(source, **options)
    return [compute_training_fingerprints(replace(samples, table=samples.table.assign(split="train")), "train")]


def match_source(records, source, **options):
    samples = load_source(source, get_patient_patterns(records), **options)
    return (match_training_fingerprints(records, samples, samples.table) != "").tolist()


def load_split_samples(root, **options):
    data = XrayDataModule(root, size=32, **options)
    data.setup()
    return data.samples
