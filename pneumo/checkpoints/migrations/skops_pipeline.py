"""Convert the skops archives of formats 1 to 3 to the arrays of format 4 (see `pneumo.models.pipeline`).

A skops archive is a ZIP file with `schema.json` and `.npy` files. It is read as data: no class that it names is
imported or instantiated, so the result does not depend on the installed scikit-learn.
"""

import io
import json
import zipfile
from typing import Any

import numpy as np

from pneumo.config.keys import JsonDict
from pneumo.utils.errors import PneumoError


def convert_checkpoint(checkpoint: JsonDict) -> JsonDict:
    """Return `checkpoint` with its pipeline converted, and those of its folds."""
    import torch  # slow to import, and migrating a config does not need it

    if "folds" in checkpoint:
        checkpoint = {**checkpoint, "folds": [convert_checkpoint(fold) for fold in checkpoint["folds"]]}
    if "skops" not in checkpoint:
        return checkpoint
    checkpoint = dict(checkpoint)
    converted = convert_archive(checkpoint.pop("skops").numpy().tobytes())
    return {**checkpoint, "pipeline": torch.frombuffer(bytearray(converted), dtype=torch.uint8)}


def convert_archive(data: bytes) -> bytes:
    """Convert the skops archive `data` to an `.npz` archive."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        pipeline = _read_node(json.loads(archive.read("schema.json")), archive)
    (_, transform), (_, classifier) = pipeline["steps"]
    params, arrays = _convert_classifier(classifier)
    arrays["mean"] = transform["mean_"]
    if transform["class"] == "PCA":
        arrays["components"] = transform["components_"]
    else:
        arrays["scale"] = transform["scale_"] if transform["with_std"] else np.ones(1)
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, params=json.dumps(params), **arrays)
    return buffer.getvalue()


def _read_node(node: JsonDict, archive: zipfile.ZipFile) -> Any:
    """An object becomes a dictionary of its attributes and its `class`. Node types that scoring ignores become None."""
    match node["__loader__"]:
        case "JsonNode":
            return json.loads(node["content"])
        case "NdArrayNode" if node["type"] == "numpy":
            return np.load(io.BytesIO(archive.read(node["file"])), allow_pickle=False)
        case "ListNode" | "TupleNode":
            return [_read_node(item, archive) for item in node["content"]]
        case "DictNode":
            return {key: _read_node(item, archive) for key, item in node["content"].items()}
        case "ObjectNode" | "TreeNode" if node["content"]["__loader__"] == "DictNode":
            return {**_read_node(node["content"], archive), "class": node["__class__"]}
    return None


def _convert_classifier(state: JsonDict) -> tuple[JsonDict, JsonDict]:
    """Return the hyperparameters and the arrays."""
    match state["class"]:
        case "LogisticRegression":
            return {"kind": "linear"}, {"coef": state["coef_"], "intercept": state["intercept_"]}
        case "GradientLogistic":
            last_step = state["path_"][-1]
            return {"kind": "linear"}, {"coef": np.atleast_2d(last_step[:-1].T), "intercept": last_step[-1]}
        case "KNeighborsClassifier":
            names = ("n_neighbors", "weights", "algorithm", "leaf_size", "metric", "p", "metric_params")
            arrays = {"train_features": state["_fit_X"], "train_labels": state["classes_"][state["_y"]]}
            return {"kind": "knn", **{name: state[name] for name in names}}, arrays
        case "SVC":
            params = {name: state[name] for name in ("kernel", "degree", "coef0", "decision_function_shape")}
            arrays = {name: state[f"{name}_"] for name in ("support", "support_vectors", "dual_coef", "intercept")}
            arrays["n_support"] = state["_n_support"]
            return {"kind": "svm", "gamma": float(state["_gamma"]), **params}, arrays
        case "RandomForestClassifier":
            trees = [estimator["tree_"] for estimator in state["estimators_"]]
            nodes = np.concatenate([tree["nodes"] for tree in trees])
            values = np.concatenate([tree["values"][:, 0] for tree in trees])
            return {"kind": "forest"}, {
                "node_counts": np.array([len(tree["nodes"]) for tree in trees]),
                "left": nodes["left_child"],
                "right": nodes["right_child"],
                "feature": nodes["feature"],
                "threshold": nodes["threshold"],
                "value": values / values.sum(1, keepdims=True),  # scikit-learn before 1.4 stored counts
            }
    raise PneumoError(f"the stored pipeline holds a classifier that pneumo does not write: {state['class']!r}")
