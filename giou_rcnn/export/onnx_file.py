"""How the ONNX file is written, and how it is run once written."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from numpy.typing import NDArray
from torch import Tensor

from giou_rcnn.export.graph import Detector

OPSET = 16  # the first whose RoiAlign is Detectron2's

# An image and a minimum score, to boxes, scores, classes and perhaps masks or rotated boxes.
Runner = Callable[[NDArray[np.uint8], float], list[NDArray[Any]]]
Example = tuple[Tensor, Tensor]


def as_tensors(image: NDArray[np.uint8], min_score: float) -> Example:
    return torch.from_numpy(image), torch.tensor(min_score, dtype=torch.float32)


def serialise(detector: Detector, example: Example, metadata: dict[str, str]) -> bytes:
    outputs: dict[str, list[str | int]] = {"boxes": ["N", 4], "scores": ["N"], "classes": ["N"]}
    if detector.with_masks:
        outputs["masks"] = ["N", "height", "width"]
    if detector.is_rotated:
        outputs["rotated_boxes"] = ["N", 5]
    stream = io.BytesIO()
    torch.onnx.export(
        detector,
        example,
        stream,  # type: ignore[arg-type]
        input_names=["image", "min_score"],
        output_names=list(outputs),
        dynamic_axes={"image": {0: "height", 1: "width"}},
        opset_version=OPSET,
        dynamo=False,  # torch.export cannot follow Detectron2's branches on data
    )
    model = onnx.load_from_string(stream.getvalue())
    # The exporter declares the sizes that it saw, and onnxruntime would warn of any others.
    for output in model.graph.output:
        element = output.type.tensor_type.elem_type
        output.CopyFrom(onnx.helper.make_tensor_value_info(output.name, element, outputs[output.name]))
    onnx.helper.set_model_props(model, metadata)
    return model.SerializeToString()


def load(content: bytes) -> Runner:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()  # by default it ignores a container's CPU limit
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return lambda image, min_score: session.run(
        None, {"image": image, "min_score": np.array(min_score, np.float32)}
    )
