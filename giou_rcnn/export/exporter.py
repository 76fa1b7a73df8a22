"""Trace a trained model, check the result, and only then write it."""

import json
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from detectron2.layers import DeformConv, ModulatedDeformConv
from detectron2.modeling.roi_heads.cascade_rcnn import CascadeROIHeads

from giou_rcnn.data.images import ImageSource, read_image
from giou_rcnn.errors import UserError, modules_behind
from giou_rcnn.export.check import Agreement, check, probe_image, revealing_min_score
from giou_rcnn.export.graph import Detector
from giou_rcnn.export.onnx_file import as_tensors, load, serialise
from giou_rcnn.outputs import output_file
from giou_rcnn.predict.predictor import Predictor

# The accelerated modules choose their code by shape and device, which a trace would fix.
_PLAIN_MODEL = ("GIOU.ACCELERATE", False, "GIOU.PRECISION", "fp32", "MODEL.DEVICE", "cpu")

_UNTRACEABLE = {
    CascadeROIHeads: "Cascade R-CNN",
    (DeformConv, ModulatedDeformConv): "deformable convolution",
}

# Heights and widths in units of the model's test size: enlarged, reduced, and held by the longer side.
_TRACED_SHAPE = (1.1, 1.3)
_CHECKED_SHAPES = ((0.71, 0.53), (2.3, 2.3), (0.9, 2.9))
_UNIT_WITHOUT_RESIZING = 256

# Whoever finds such a file will hand it to torch.
_TORCH_SUFFIXES = (".pt", ".pth", ".ts", ".jit", ".torchscript")
_ONLY_ONNX = (
    "ONNX is the only format, since torch has dropped TorchScript: export to a file such as model.onnx."
)


def check_output(output: str | Path, format_name: str | None) -> None:
    """Without a `format_name`, the file's name has to ask for ONNX."""
    suffix = Path(output).suffix.lower()
    if format_name not in ("onnx", None):
        raise UserError(f"There is no format {format_name!r}. {_ONLY_ONNX}")
    if os.path.lexists(output):
        raise UserError(f"{output} exists. Choose another --output, or delete it.")
    if suffix in _TORCH_SUFFIXES or (format_name is None and suffix != ".onnx"):
        raise UserError(f"{output} is not named as an ONNX file. {_ONLY_ONNX}")


class Exporter:
    """`Exporter("output").write("model.onnx")`."""

    def __init__(self, run: str | Path, overrides: Sequence[Any] = (), config_file: str = "") -> None:
        self.live = Predictor(run, overrides=[*overrides, *_PLAIN_MODEL], config_file=config_file)
        self.live.model.requires_grad_(False)
        for kind, name in _UNTRACEABLE.items():
            if any(isinstance(module, kind) for module in self.live.model.modules()):
                raise UserError(
                    f"{self.live.checkpoint} uses {name}, which does not trace and cannot be exported. "
                    "`giou-rcnn predict` runs it."
                )

    def write(
        self, output: str | Path, format_name: str = "onnx", check_images: Sequence[ImageSource] = ()
    ) -> Agreement:
        check_output(output, format_name)
        unit = self.live.cfg.INPUT.MIN_SIZE_TEST or _UNIT_WITHOUT_RESIZING
        traced, *checked = (
            probe_image(round(unit * height), round(unit * width))
            for height, width in (_TRACED_SHAPE, *_CHECKED_SHAPES)
        )
        checked += (read_image(image, self.live.pixel_range) for image in check_images)
        detector = Detector(self.live.model, self.live.cfg).eval()
        metadata = {
            "class_names": json.dumps(self.live.class_names),
            "pixel_range": json.dumps(self.live.pixel_range),
            "min_score": json.dumps(self.live.min_score),
        }

        # The tracer warns of every branch in Detectron2. The check shows whether any of them matters.
        with (
            output_file(Path(output), "export") as stream,
            torch.no_grad(),
            warnings.catch_warnings(action="ignore"),
        ):
            check_output(output, format_name)  # again, now that no other export can write it
            with _refusing("This model does not trace to ONNX"):
                example = as_tensors(traced, revealing_min_score(self.live, traced))
                content = serialise(detector, example, metadata)
            with _refusing("The ONNX model fails its check against the live one"):
                agreement = check(load(content), self.live, checked)
            stream.write(content)
        return agreement


@contextmanager
def _refusing(summary: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the errors of the tracer and of onnxruntime share no other base
        if modules_behind(error)[0].startswith("giou_rcnn") and not isinstance(
            error, UserError | RuntimeError
        ):
            raise
        # Torch's messages go on with whole graphs and tracebacks.
        first, _, rest = str(error).strip().partition("\n")
        cause = " ".join([first, *re.findall(r"^\w+Error: .*", rest, re.MULTILINE)[-1:]])[:500]
        raise UserError(f"{summary}, so no file was written: {cause}") from error
