"""Simulate how often `compare` claims a difference between configurations: python benchmarks/equal_configs.py"""

import numpy as np
from scipy.special import ndtri

from pneumo.metrics.intervals import MAX_BLOCKS, assign_patient_blocks, estimate_difference

TRIAL_COUNT = 1000
IMAGES_PER_CLASS = 100
AUROC = 0.8
SEED_COUNTS = (2, 3, 5)
# The standard deviation of each configuration's true AUROC over seeds, and the last configuration's true advantage.
CASES = {
    "2 equal, small seed variance": ((0.003,) * 2, 0),
    "2 equal, unequal seed variances": ((0.003, 0.06), 0),
    "2 equal": ((0.05,) * 2, 0),
    "4 equal": ((0.05,) * 4, 0),
    "10 equal": ((0.05,) * 10, 0),
    "1 of 2 better by 0.1": ((0.01,) * 2, 0.1),
    "1 of 4 better by 0.1": ((0.01,) * 4, 0.1),
    "1 of 10 better by 0.1": ((0.01,) * 10, 0.1),
}

rng = np.random.default_rng(0)
blocks = assign_patient_blocks(np.arange(2 * IMAGES_PER_CLASS))
# The jackknife's masks, for the positives and for the negatives.
POSITIVE_MASKS, NEGATIVE_MASKS = np.hsplit((blocks != np.arange(-1, MAX_BLOCKS)[:, None]).astype(np.float32), 2)


def sample_scores(true_aurocs: np.ndarray) -> np.ndarray:
    """Return configurations × seeds × images of new patients, with noise per patient, configuration and seed."""
    configuration_count, seed_count = true_aurocs.shape
    scores = np.sqrt(0.6) * rng.normal(size=2 * IMAGES_PER_CLASS)
    scores = scores + np.sqrt(0.2) * rng.normal(size=(configuration_count, 1, 2 * IMAGES_PER_CLASS))
    scores = scores + np.sqrt(0.2) * rng.normal(size=(configuration_count, seed_count, 2 * IMAGES_PER_CLASS))
    scores[..., :IMAGES_PER_CLASS] += np.sqrt(2) * ndtri(true_aurocs)[..., None]
    return scores


def compute_aurocs(scores: np.ndarray, mask_slice: slice) -> np.ndarray:
    """Return the AUROC of `scores` under each of the jackknife masks that `mask_slice` selects."""
    wins = scores[..., :IMAGES_PER_CLASS, None] > scores[..., None, IMAGES_PER_CLASS:]
    positives, negatives = POSITIVE_MASKS[mask_slice], NEGATIVE_MASKS[mask_slice]
    return (positives @ wins * negatives).sum(-1, dtype=float) / (positives.sum(1) * negatives.sum(1))


def simulate_claims(deviations: tuple[float, ...], advantage: float, seed_count: int) -> list[bool]:
    """Return whether the leader's interval excludes zero against the second best, and against a baseline."""
    true_aurocs = rng.normal(AUROC, np.array(deviations)[:, None], (len(deviations), seed_count))
    true_aurocs[-1] += advantage
    true_aurocs = true_aurocs.clip(max=0.999)
    first, second, *_ = np.argsort(-compute_aurocs(sample_scores(true_aurocs), slice(1)).mean((1, 2)))
    baseline = 0 if first != 0 else second
    indices, positions = np.unique([first, second, baseline], return_inverse=True)
    leader, *others = compute_aurocs(sample_scores(true_aurocs[indices]), slice(None))[positions]
    return [not estimate_difference(leader, other, len(deviations) - 1).includes_zero for other in others]


if __name__ == "__main__":
    print(f"Against the second best / a baseline, in {TRIAL_COUNT} trials with {SEED_COUNTS} seeds:")
    for case, (deviations, advantage) in CASES.items():
        for seed_count in SEED_COUNTS:
            rates = np.mean([simulate_claims(deviations, advantage, seed_count) for _ in range(TRIAL_COUNT)], axis=0)
            print(f"{rates[0]:8.1%} /{rates[1]:7.1%}", end="")
        print(f"  {case}")
