"""Overlap metrics for masks, and constant masks as baselines."""

import numpy as np
import pandas as pd


def compute_overlaps(predicted: np.ndarray, target: np.ndarray) -> pd.DataFrame:
    """Return the Dice, the IoU and both areas for each of the N×H×W boolean masks `predicted` and `target`.

    Dice and IoU are NaN if the target is empty. Areas are fractions of the image.
    """
    area = predicted.mean((1, 2))
    true_area = target.mean((1, 2))
    intersection = (predicted & target).mean((1, 2))
    total = np.where(true_area > 0, area + true_area, np.nan)
    return pd.DataFrame(
        {
            "dice": 2 * intersection / total,
            "iou": intersection / (total - intersection),
            "area": area,
            "true_area": true_area,
        }
    )


def compute_constant_mask(mean_mask: np.ndarray, mean_area: float) -> np.ndarray:
    """Return a mask of the highest pixels of `mean_mask` that covers the fraction `mean_area` of the image."""
    return (mean_mask >= np.quantile(mean_mask, 1 - mean_area)) & (mean_mask > 0)


def compute_mean_box_mask(boxes: np.ndarray, image_size: int) -> np.ndarray:
    """Return the `image_size`×`image_size` mask of the mean of `boxes`: rows of left, top, right, bottom."""
    left, top, right, bottom = boxes.mean(0).round().astype(int)
    mask = np.zeros((image_size, image_size), bool)
    mask[top:bottom, left:right] = True
    return mask
