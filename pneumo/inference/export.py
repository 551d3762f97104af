"""`pneumo export`: write a network as one ONNX file, with its preprocessing, post-processing and OOD detector."""

import json
import logging
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pneumo.inference.classifiers import Classifier, FoldEnsemble
from pneumo.inference.heatmaps import average_heatmaps
from pneumo.inference.onnx_preprocessing import OnnxPreprocessor
from pneumo.inference.ood import THUMBNAIL_SIZE, FeatureExtractor, compute_distance_flags, compute_thumbnails
from pneumo.inference.pixelwise import Segmenter
from pneumo.inference.predictor import Predictor
from pneumo.models.factory import Model
from pneumo.models.layers import register_hooks
from pneumo.transforms.augmentation import resize
from pneumo.utils.errors import PneumoError, format_install_hint
from pneumo.utils.files import write_atomically
from pneumo.utils.log import DISCLAIMER, INTENDED_USE, SYNTHETIC_WARNING
from pneumo.utils.outputs import check_overwrite, make_signature_check

log = logging.getLogger(__name__)

# Larger than the network's rounding error: preprocessing rounds to 1/255, and a pixel may round differently.
TOLERANCE = 2e-3


class OnnxModel(nn.Module):
    """The graph that is exported for `model`: from original images to named outputs."""

    def __init__(self, model: Predictor) -> None:
        super().__init__()
        self.predictor = model
        self.heatmap_slice = model.select_finding().output_slice
        self.preprocess = OnnxPreprocessor(model.metadata.preprocessing)
        members = model.members if isinstance(model, FoldEnsemble) else [model]
        self.networks = nn.ModuleList(
            member.fused_module.to(memory_format=torch.contiguous_format) for member in members
        )

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        model, metadata = self.predictor, self.predictor.metadata
        extractor = FeatureExtractor()
        batch = self.preprocess(image)
        inputs = resize(batch.images, model.size)
        with register_hooks(self.networks[0], metadata.ood_detector.layers, extractor):
            outputs, heatmaps = self._run_networks(inputs)
        thumbnails, features = compute_thumbnails(batch.images), extractor.collect_features(batch.images)
        flags = compute_distance_flags(metadata.ood_detector, thumbnails, features)
        ood_output = {"unfamiliar": torch.stack([batch.no_lungs, *flags.values()]).any(0)}
        if isinstance(model, Classifier):
            scores = outputs.reshape(image.shape[0], -1)
            probability, by_class = model.postprocessor.compute_probabilities(scores)
            named_outputs = {"probability": probability, **ood_output}
            if model.postprocessor.is_multiclass:
                named_outputs["classes"] = by_class
            if heatmaps is not None:
                named_outputs["heatmap"] = batch.map_to_originals(heatmaps, image)
            for index, name in enumerate(model.findings):
                probability, _ = model.postprocessor.select_finding(name).compute_probabilities(scores[:, index, None])
                named_outputs[f"probability_{name}"] = probability
                named_outputs[f"prediction_{name}"] = probability >= model.thresholds[name]
            return named_outputs
        if not isinstance(model, Segmenter):
            return {"reconstruction": outputs, **ood_output}
        probabilities = F.interpolate(outputs, batch.images.shape[2:], mode="bilinear").sigmoid()
        mask_fractions = (probabilities >= metadata.threshold).float().mean((2, 3), keepdim=True)
        probabilities = probabilities * (mask_fractions >= metadata.min_area)
        return {"probability": batch.map_to_originals(probabilities, image), **ood_output}

    def _run_networks(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the outputs and any patch heatmaps, averaged over the folds of an ensemble."""
        model, image_size = self.predictor, self.predictor.metadata.preprocessing.image_size
        outputs, heatmaps = [], []
        for network in cast(list[Model], self.networks):
            if model.has_patch_heatmaps:
                patch_logits = network.compute_patch_logits(inputs)
                outputs.append(patch_logits.pool_logits())
                patch_logits = patch_logits._replace(cells=patch_logits.cells[:, self.heatmap_slice])
                heatmaps.append(model.postprocessor.compute_patch_heatmaps(patch_logits, image_size))
            else:
                outputs.append(network(inputs))
        if not isinstance(model, FoldEnsemble):
            return outputs[0], heatmaps[0] if heatmaps else None
        logits = model.average_logits([output.reshape(inputs.shape[0], -1) for output in outputs])
        return logits, average_heatmaps(heatmaps) if heatmaps else None


def export_onnx(model: Predictor, output: Path) -> None:
    """Export `model` to the file `output`, which is written only if onnxruntime agrees with PyTorch."""
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise PneumoError(
            "export requires Python 3.14 and the onnx extra (onnxruntime has no build for 3.15): "
            f"on Python 3.14, {format_install_hint('onnx')}"
        )
    if output.suffix.lower() != ".onnx":
        raise PneumoError(f"-o must end in .onnx, got {output}")
    check_overwrite([output], "export", make_signature_check(INTENDED_USE.encode(), within=None))
    if model.findings and model.default_finding != model.findings[0] and not model.has_patch_heatmaps:
        raise PneumoError(f"--finding selects the output heatmap, which the export of model={model.name} lacks")
    if model.config.model.task == "classical":
        raise PneumoError(f"only neural models export to ONNX, got model={model.name}")
    exported = OnnxModel(model).eval()
    images = _sample_test_images(model)
    expected = exported(images)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    dynamic = torch.export.Dim.DYNAMIC
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            exported,
            (F.interpolate(images[:2], (300, 280)),),
            input_names=["image"],
            output_names=list(expected),
            dynamic_shapes=[{0: dynamic, 2: dynamic, 3: dynamic}],
            optimize=False,
            verbose=False,
        )
    assert program is not None
    _optimize_graph(program)
    program.model.metadata_props.update(_build_onnx_metadata(model))
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with local paths
    with write_atomically(output) as partial:
        partial.write_bytes(program.model_proto.SerializeToString())
        difference = _measure_difference(partial, images, expected)
        if not difference <= TOLERANCE:
            raise PneumoError(f"onnxruntime differs from PyTorch by {difference:.1e}, so nothing was written")
    log.info(f"Wrote {output}; onnxruntime agrees within {difference:.0e}")
    if model.metadata.synthetic:
        log.info(SYNTHETIC_WARNING)
    log.info(DISCLAIMER)


def _optimize_graph(program: "torch.onnx.ONNXProgram") -> None:
    """Apply the exporter's optimizations except pattern rewriting, whose time is quadratic in the graph size."""
    from onnxscript import optimizer

    optimizer.inline(program.model)
    optimizer.fold_constants(program.model)
    optimizer.optimize(program.model, num_iterations=0)  # removes unused and duplicate nodes


def _sample_test_images(model: Predictor) -> Tensor:
    """Sample images from the thumbnail Gaussian. On noise, probabilities saturate and would hide a mismatch."""
    gaussian = model.metadata.ood_detector.thumbnails
    noise = torch.randn(8, len(gaussian.variances), generator=torch.Generator().manual_seed(0))
    thumbnails = gaussian.mean + (noise * gaussian.variances.sqrt()) @ gaussian.components.T
    thumbnails = (thumbnails - thumbnails.min()) / (thumbnails.max() - thumbnails.min())
    images = F.interpolate(thumbnails.view(-1, 1, THUMBNAIL_SIZE, THUMBNAIL_SIZE), (350, 400), mode="bicubic")
    return F.pad(images, (9, 20, 0, 5)) * 255


def _build_onnx_metadata(model: Predictor) -> dict[str, str]:
    return {
        **({"thresholds": json.dumps(model.thresholds)} if model.findings else {}),
        "model": model.title,
        "size": str(model.size),
        "threshold": repr(model.threshold),
        "prevalence": json.dumps(model.metadata.calibration.prevalence),
        "classes": json.dumps(model.classes),
        "synthetic": json.dumps(model.metadata.synthetic),
        "trained_on": model.metadata.trained_on,
        "input": "float32, batch×1×height×width: a grayscale image of any size and value range, without preprocessing",
        "use": INTENDED_USE,
    }


def _measure_difference(file: Path, images: Tensor, expected: dict[str, Tensor]) -> float:
    """Return the mean absolute difference between onnxruntime and `expected`, for the worst output and image."""
    import onnxruntime

    names = [name for name, values in expected.items() if values.is_floating_point()]  # a flag may flip at its limit
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    actual_outputs = session.run(names, {"image": images.numpy()})
    max_difference = 0.0
    for name, actual in zip(names, actual_outputs, strict=True):
        # A run without a negative class has NaN for `probability` in both runtimes.
        differences = np.abs(np.nan_to_num(actual, nan=2) - expected[name].nan_to_num(2).numpy())
        max_difference = max(max_difference, float(differences.reshape(len(images), -1).mean(1).max()))
    return max_difference
