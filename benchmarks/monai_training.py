"""Train as an expert would with MONAI: python benchmarks/monai_training.py LABEL_TABLE

The network, size, epoch count and optimizer are those of `experiment=quick`, and the augmentation is `augment=light`.
The table needs the columns path, label and split. `time_to_auroc.py` reads the line that each epoch prints.
"""

import math
import sys
from pathlib import Path

import pandas as pd
import timm
import torch
import torch.nn.functional as F
from monai import transforms
from monai.data import CacheDataset, ThreadDataLoader, set_track_meta
from monai.utils import set_determinism
from sklearn.metrics import roc_auc_score
from torch import nn

IMAGE_SIZE, BATCH_SIZE, EPOCH_COUNT, LEARNING_RATE = 112, 32, 4, 7e-4


def build_loader(rows: pd.DataFrame, is_training: bool) -> ThreadDataLoader:
    """Cache the resized images of `rows`. Random transforms follow if `is_training`."""
    steps = [
        transforms.LoadImaged("image", reader="PILReader", ensure_channel_first=True, reverse_indexing=False),
        transforms.Resized("image", (IMAGE_SIZE, IMAGE_SIZE)),
        transforms.NormalizeIntensityd("image"),
        transforms.EnsureTyped("image", track_meta=False),
    ]
    if is_training:
        geometry = {"rotate_range": math.radians(10), "scale_range": [(-0.16, 0)] * 2, "translate_range": (5, 5)}
        steps += [
            transforms.RandAffined("image", (IMAGE_SIZE, IMAGE_SIZE), 1, cache_grid=True, **geometry),
            transforms.RandFlipd("image", 0.5, spatial_axis=1),
            transforms.RandScaleIntensityd("image", 0.1, prob=1),
            transforms.RandShiftIntensityd("image", 0.1, prob=1),
        ]
    records = rows[["image", "target"]].to_dict("records")
    dataset = CacheDataset(records, transforms.Compose(steps), num_workers=None, progress=False, copy_cache=False)
    return ThreadDataLoader(dataset, batch_size=BATCH_SIZE, shuffle=is_training)


def build_network() -> nn.Module:
    """Return ResNet-18 without its last stage, and with a frozen stem."""
    network = timm.create_model("resnet18.tv_in1k", pretrained=True, in_chans=1)
    network.layer4, network.fc = nn.Identity(), nn.Linear(256, 1)
    for layer in (network.conv1, network.bn1):
        layer.requires_grad_(False)
    return network.to(memory_format=torch.channels_last)


def main(label_table: Path) -> None:
    set_determinism(0)
    table = pd.read_csv(label_table).drop_duplicates("path")
    table = table.assign(image=f"{label_table.parent}/" + table.path, target=table.label.eq("PNEUMONIA").astype("f4"))
    val_rows = table[table.split == "val"]
    train_loader, val_loader = build_loader(table[table.split == "train"], True), build_loader(val_rows, False)
    set_track_meta(False)
    network = build_network()
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, EPOCH_COUNT * len(train_loader))
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=bool(torch.cpu.get_capabilities().get("avx512_bf16")))
    for epoch in range(1, EPOCH_COUNT + 1):
        network.train()
        for batch in train_loader:
            with autocast:
                loss = F.binary_cross_entropy_with_logits(network(batch["image"])[:, 0], batch["target"].float())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
        network.eval()
        with torch.no_grad(), autocast:
            scores = torch.cat([network(batch["image"])[:, 0].float() for batch in val_loader])
        print(f"Epoch {epoch}/{EPOCH_COUNT}  val/auroc {roc_auc_score(val_rows.target, scores):.3f}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
