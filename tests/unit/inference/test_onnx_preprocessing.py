import numpy as np
import pytest
import torch
from PIL import Image

from image_factory import draw_image
from pneumo.config.preprocessing import Preprocessing
from pneumo.data.io.decode import decode_image
from pneumo.inference.onnx_preprocessing import OnnxPreprocessor

onnxruntime = pytest.importorskip("onnxruntime")


@pytest.fixture(
    scope="module",
    params=[Preprocessing(64), Preprocessing(64, ("squash", "stretch_range"))],
    ids=["current", "format_1"],
)
def exported(request):
    dynamic = torch.export.Dim.DYNAMIC
    module, example = OnnxPreprocessor(request.param).eval(), torch.rand(2, 1, 90, 70)
    program = torch.onnx.export(
        module, (example,), dynamic_shapes=[{0: dynamic, 2: dynamic, 3: dynamic}], verbose=False
    )
    return request.param, onnxruntime.InferenceSession(program.model_proto.SerializeToString())


def make_images_with_margins():
    annotated = np.pad(draw_image(3) * 16.0, ((0, 72), (22, 0)))
    annotated[5:25, 30:50] = 65535
    return [
        np.asarray(Image.fromarray(draw_image(0)).resize((150, 200))),
        np.pad(draw_image(1), ((70, 2), (1, 21)), constant_values=255),
        np.pad(np.pad(draw_image(2), 5, constant_values=200), ((31, 31), (6, 6)), constant_values=90) / 255 - 3,
        annotated,
        np.full((200, 150), 7),
    ]


@pytest.mark.parametrize(
    "batch",
    [
        make_images_with_margins(),
        [draw_image(4)[40:80, 30:60]],
        [draw_image(5)[60:65, 20:27]],
        [draw_image(6).repeat(7, 0)],
    ],
    ids=["margins", "small", "tiny", "tall"],
)
def test_onnxruntime_agrees_with_decoding(exported, batch):
    preprocessing, session = exported
    result = session.run(None, {"images": np.array(batch, np.float32)[:, None]})[0]
    assert result.shape == (len(batch), 1, 64, 64)
    errors = np.abs(result[:, 0] * 255 - [decode_image(image, preprocessing).pixels for image in batch])
    assert errors.max() < 1.001
    assert errors.mean() < 0.25
