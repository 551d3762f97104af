"""Score a directory with another tool, as its manual shows, and print the files per second after a warm-up.

python benchmarks/other_tools.py DIRECTORY onnxruntime FILE.onnx
python benchmarks/other_tools.py DIRECTORY torchxrayvision
"""

# Imports are local, so that the process time of each tool includes only its dependencies.
import sys
import time
from collections.abc import Callable
from pathlib import Path


def load_onnxruntime(model_file: str) -> Callable[[Path], object]:
    import numpy as np
    import onnxruntime
    from PIL import Image

    session = onnxruntime.InferenceSession(model_file, providers=["CPUExecutionProvider"])

    def score(file: Path) -> object:
        pixels = np.asarray(Image.open(file).convert("F"))
        return session.run(["probability", "unfamiliar"], {"image": pixels[None, None]})

    return score


def load_torchxrayvision() -> Callable[[Path], object]:
    import skimage.io
    import torch
    import torchxrayvision as xrv

    model = xrv.models.DenseNet(weights=None).eval()  # random weights take the same time, and need no download
    crop, resize = xrv.datasets.XRayCenterCrop(), xrv.datasets.XRayResizer(224)

    @torch.no_grad()  # its README leaves gradients on, which is slower
    def score(file: Path) -> object:
        image = xrv.datasets.normalize(skimage.io.imread(file), 255)
        if image.ndim == 3:
            image = image.mean(2)
        return model(torch.from_numpy(resize(crop(image[None])))[None])

    return score


def main(directory: str, tool: str, *arguments: str) -> None:
    score = load_onnxruntime(*arguments) if tool == "onnxruntime" else load_torchxrayvision()
    first, *others = sorted(Path(directory).glob("*/*"))
    score(first)
    start_time = time.perf_counter()
    for file in others:
        score(file)
    print(len(others) / (time.perf_counter() - start_time))


if __name__ == "__main__":
    main(*sys.argv[1:])
