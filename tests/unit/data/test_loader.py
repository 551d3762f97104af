"""Batch assembly, and custom transforms."""

import numpy as np
import pytest
import torch

import pneumo
from image_factory import draw_image, save_image
from pneumo.cli.hydra_app import load_config
from pneumo.config.preprocessing import Preprocessing
from pneumo.config.schema import AugmentConfig
from pneumo.data.loader import BatchDataset, GroupedLoader, RowBatchSampler
from pneumo.data.samples import load_samples
from pneumo.data.sources.roots import open_roots
from source_factory import make_source_config

V2 = "torchvision.transforms.v2."


def test_batches_are_created_on_the_training_device(synthetic_data):
    """On the `meta` device, any tensor that is left on the CPU raises an error, as on a GPU."""
    data = pneumo.XrayDataModule(synthetic_data / "lungs.csv", size=32, masks=True)
    data.setup()
    rows, config = data.samples.rows("train"), load_config("augment.edges=0.4").augment
    dataset = BatchDataset(data.samples, rows, config, lambda: 32, torch.device("meta"))
    assert all(tensor.is_meta for tensor in (*dataset.arrays, *dataset[rows.index[:4].to_numpy()][:4]))
    streamed = BatchDataset(data.samples, rows, AugmentConfig(), lambda: 32, torch.device("cpu"))
    expected = streamed[rows.index[[5, 1]].to_numpy()]
    streamed.arrays = [torch.from_numpy(array[streamed.index]) for array in streamed.arrays]  # as on an accelerator
    streamed.is_resident = True
    torch.testing.assert_close(streamed[rows.index[[5, 1]].to_numpy()], expected)


def test_grouped_batches_equal_single_batches(synthetic_data):
    data = pneumo.XrayDataModule(synthetic_data / "lungs.csv", size=32, masks=True)
    data.setup()
    rows = data.samples.rows("train")
    dataset = BatchDataset(data.samples, rows, AugmentConfig(), lambda: 32, torch.device("cpu"))
    sampler = RowBatchSampler(np.resize(rows.index.to_numpy(), 600), 8, seed=0)  # more than one group
    grouped = list(GroupedLoader(dataset, None, sampler=sampler))
    torch.testing.assert_close(grouped, [dataset[batch_rows] for batch_rows in sampler])
    assert all(batch.images.is_contiguous() for batch in grouped)


def get_first_batches(synthetic_data, **augment):
    data = pneumo.XrayDataModule(synthetic_data / "lungs.csv", size=32, masks=True, augment=augment)
    return [next(iter(loader())) for loader in (data.train_dataloader, data.val_dataloader)]


def test_custom_transform_applies_to_masks_and_skips_validation(synthetic_data):
    original, original_val = get_first_batches(synthetic_data)
    flipped, val = get_first_batches(synthetic_data, _target_=V2 + "RandomVerticalFlip", p=1.0)
    torch.testing.assert_close((flipped.images, flipped.targets), (original.images.flip(2), original.targets.flip(2)))
    torch.testing.assert_close(val, original_val)
    inverted, _ = get_first_batches(synthetic_data, _target_=V2 + "RandomInvert", p=1.0)
    torch.testing.assert_close((inverted.images, inverted.targets), (1 - original.images, original.targets))


@pytest.mark.parametrize(
    ("augment", "message"),
    [
        ({"_target_": "torchvision.transforms.RandomVerticalFlip"}, r"cannot take \(images, masks\)"),
        ({"_target_": V2 + "CenterCrop", "size": 8}, "must return floats of shape"),
        ({"_target_": V2 + "RandomInvert", "q": 1}, "no config key augment.q"),
        ({"p": 1}, "no config key augment.p"),
    ],
)
def test_invalid_transform_is_rejected(synthetic_data, augment, message):
    with pytest.raises(pneumo.PneumoError, match=message):
        get_first_batches(synthetic_data, **augment)


def test_box_of_an_unknown_first_finding_is_not_a_negative_target(tmp_path):
    rows = ["0.png,1,0,8,8,30,30", "1.png,1,0,8,8,30,30", "2.png,,1,8,8,30,30", "3.png,0,1,,,,", "4.png,1,1,,,,"]
    for index in range(len(rows)):
        save_image(tmp_path / f"{index}.png", draw_image(index))
    (tmp_path / "labels.csv").write_text("\n".join(["path,Pneumonia,Effusion,x,y,width,height", *rows]))
    samples = load_samples(open_roots([tmp_path / "labels.csv"], make_source_config(findings="all")), Preprocessing())
    dataset = BatchDataset(samples, samples.table, AugmentConfig(), lambda: 32, torch.device("cpu"), with_boxes=True)
    np.testing.assert_allclose(dataset[np.arange(len(rows))].boxes.amax((1, 2, 3)), [1, 1, np.nan, 0, np.nan], atol=0.1)
