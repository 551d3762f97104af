"""Multi-label checkpoints without training, and the binary checkpoint that each of their findings must equal."""

import torch

from pneumo.checkpoints.checkpoint import Checkpoint, load_checkpoint
from pneumo.checkpoints.metadata import Calibration, FindingMetadata
from pneumo.config.problem import ProblemType, get_finding_classes
from support import STORED_RUNS

FINDINGS = {
    "Pneumonia": FindingMetadata(calibration=Calibration(slope=0.9, intercept=0.1, prevalence=0.5), threshold=0.4),
    "Effusion": FindingMetadata(calibration=Calibration(slope=0.5, intercept=3.0, prevalence=0.5), threshold=0.2),
    "Pleural thickening": FindingMetadata(calibration=Calibration(slope=0.2, prevalence=0.3), threshold=0.99),
}
SOURCES = {"patch": STORED_RUNS / "format3/evidence", "grad_cam": STORED_RUNS / "format2/cnn2"}


def make_checkpoint(kind, finding=None, fold_count=0):
    """Give the network SOURCES[kind] a head for all FINDINGS, or only the row of `finding` as a binary model."""
    source = load_checkpoint(SOURCES[kind])
    names = [finding] if finding else list(FINDINGS)
    rows = [list(FINDINGS).index(name) for name in names]
    metadata = source.metadata.replace(
        **dict(FINDINGS[names[0]]),
        classes=get_finding_classes(names[0]),
        problem_type=ProblemType.BINARY if finding else ProblemType.MULTILABEL,
        findings=() if finding else tuple(names),
        other_findings={name: FINDINGS[name] for name in names[1:]},
    )
    folds = []
    for fold in range(max(fold_count, 1)):
        scales, shifts = [1 + (fold + row) / 4 for row in rows], [(fold - row) / 2 for row in rows]
        state = _replace_head(source.contents["state_dict"], rows, seed=fold)
        folds.append({"state_dict": state, "scale": scales[0] if finding else scales, "shifts": shifts})
    return Checkpoint(metadata, {"folds": folds} if fold_count else {"state_dict": folds[0]["state_dict"]})


def _replace_head(state, rows, seed):
    head = [key for key, value in state.items() if value.ndim == 2][-1].removesuffix("weight")
    weight, bias = state[f"{head}weight"][:1], state[f"{head}bias"][:1]
    noise = torch.randn(len(FINDINGS), weight.shape[1], generator=torch.Generator().manual_seed(seed))
    return state | {f"{head}weight": (weight + noise * weight.std())[rows], f"{head}bias": bias.repeat(len(rows))}
