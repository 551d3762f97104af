"""`pneumo train-builtin`: convert a finished run to the compact checkpoint that the package ships."""

import logging
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pneumo.checkpoints.checkpoint import Checkpoint, load_checkpoint
from pneumo.checkpoints.run_directory import RunDirectory
from pneumo.config.keys import get_nested_value, get_policy_keys, set_nested_value, validate_config
from pneumo.config.problem import get_finding_classes
from pneumo.config.schema import PATH, Config
from pneumo.data.samples import Samples
from pneumo.evaluation.schema import ClassificationMetrics, RunMetrics
from pneumo.inference.classifiers import NetworkClassifier
from pneumo.training.dataset import build_datamodule
from pneumo.training.init_weights import select_logits
from pneumo.training.metadata import check_same_data
from pneumo.utils.errors import PneumoError

log = logging.getLogger(__name__)

# These replace the training machine's paths.
PLACEHOLDER_ROOTS = ["chest_xray", "adults/findings.csv"]
# A further finding is shipped only if it has this AUROC on validation.
MIN_FINDING_AUROC = 0.8
# Children have no labels for further findings. The network takes their pneumonia for these, which are rare at that age.
EXCLUDED_FINDINGS = ("Mass", "Nodule", "Pleural_Thickening")


def pack_builtin(run: Path, kermany: Path, adults: Path, output: Path) -> None:
    """Write the finished `run` to `output`. `kermany` and `adults` are the current paths of its two datasets."""
    directory = RunDirectory(run)
    if not directory.is_finished:
        raise PneumoError(f"{run} is not a finished run")
    best = load_checkpoint(run)
    config = best.metadata.config
    if not best.metadata.findings or config.folds or config.init:
        raise PneumoError(f"{run} is not one network with data.findings, trained without folds and init")
    if best.metadata.classes != get_finding_classes("Pneumonia"):
        raise PneumoError(f"the first finding of {run} must be Pneumonia, got {best.metadata.findings[0]}")
    samples = build_datamodule(_replace_paths(config, [str(kermany), str(adults)]), directory, None, best).samples
    check_same_data(samples, best)

    best = _select_shipped_findings(best, directory)
    metadata = best.metadata.replace(
        config=_replace_paths(config, PLACEHOLDER_ROOTS), trained_on=_describe_training_set(samples), builtin=True
    )
    weights = {f"model.{name}": _convert_kernels_to_half(values) for name, values in best.get_weights().items()}
    packed = Checkpoint(metadata, {"state_dict": weights})
    _log_rounding_error(best, packed, samples)
    packed.save(output)
    log.info(f"Wrote {output}, {output.stat().st_size / 1e6:.1f} MB")


def _select_shipped_findings(best: Checkpoint, directory: RunDirectory) -> Checkpoint:
    """Remove `EXCLUDED_FINDINGS`, and the further findings whose validation AUROC in `directory` is too low."""
    metadata = best.metadata
    val = RunMetrics[ClassificationMetrics].model_validate(directory.read_metrics()).splits["val"]
    others = {
        name: values
        for name, values in metadata.other_findings.items()
        if val.findings[name].auroc.value >= MIN_FINDING_AUROC and name not in EXCLUDED_FINDINGS
    }
    if dropped := [name for name in metadata.other_findings if name not in others]:
        log.info(f"Dropped, as excluded or below a validation AUROC of {MIN_FINDING_AUROC}: {', '.join(dropped)}")
    findings = (metadata.findings[0], *others)
    state = select_logits(best, [metadata.findings.index(name) for name in findings])
    return Checkpoint(metadata.replace(findings=findings, other_findings=others), state)


def _replace_paths(config: Config, roots: list[str]) -> Config:
    """Set `data.root` to `roots`, and clear every other path in `config`."""
    values = config.model_dump()
    for key in get_policy_keys(PATH):
        if get_nested_value(values, key) is not None:
            set_nested_value(values, key, None)
    values["data"]["root"] = roots
    return validate_config(Config, values)


def _describe_training_set(samples: Samples) -> str:
    train = samples.rows("train")
    children = train[train.source == str(samples.sources[0].path)]
    if not children.public_name.str.startswith("person").any():
        raise PneumoError(f"the first dataset must be Kermany's, with its original file names, got {samples.name}")
    return (
        f"{len(children):,} chest X-rays of children aged one to five in Guangzhou (Kermany et al. 2018), and "
        f"{len(train) - len(children):,} mostly of adults in the USA (RSNA and the NIH Clinical Center)"
    )


def _convert_kernels_to_half(values: Tensor) -> Tensor:
    """Convert only kernels, which are nearly all of the size. Biases and batch-norm statistics keep their precision."""
    return values.half() if values.ndim == 4 else values.clone()


def _log_rounding_error(best: Checkpoint, packed: Checkpoint, samples: Samples) -> None:
    """Log the effect of float16, since the calibration and the threshold were fitted on the float32 weights."""
    rows = samples.rows("val").index.to_numpy()
    probabilities, predictions = [], []
    for checkpoint in (best, packed):
        model = NetworkClassifier(checkpoint, torch.device("cpu"))
        probability, _, predicted = model.postprocess(model.score_pixels(samples.pixels, rows).scores)
        probabilities.append(probability)
        predictions.append(predicted)
    log.info(
        f"Rounding to float16 changes {np.sum(predictions[0] != predictions[1])} of {len(rows)} validation "
        f"predictions, and a probability by up to {np.abs(probabilities[0] - probabilities[1]).max():.4f}"
    )
