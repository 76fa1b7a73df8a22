"""A trained model, ready for new images."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.structures import Instances
from numpy.typing import NDArray
from PIL import Image

from giou_rcnn import speed
from giou_rcnn.config import apply_settings, parse_overrides
from giou_rcnn.data.images import read_image
from giou_rcnn.drawing import draw_boxes
from giou_rcnn.engine.run_folder import read_trained
from giou_rcnn.engine.samples import SampleMaker
from giou_rcnn.engine.trainer import in_precision
from giou_rcnn.engine.weights import make_model
from giou_rcnn.errors import UserError


@dataclass(frozen=True)
class Prediction:
    """One image's detections, best first, in that image's pixels."""

    image: NDArray[np.uint8]  # (height, width, 3), RGB
    boxes: NDArray[np.float32]  # (N, 4): x1, y1, x2, y2
    scores: NDArray[np.float32]
    classes: NDArray[np.int64]
    labels: list[str]
    masks: NDArray[np.bool_] | None  # (N, height, width)

    def draw(self) -> Image.Image:
        captions = [f"{label} {score:.0%}" for label, score in zip(self.labels, self.scores, strict=True)]
        return draw_boxes(self.image, self.boxes, captions, self.classes, self.masks)


class Predictor:
    """`Predictor("output")("photo.jpg").draw().save("out.png")`. The checkpoint brings config and classes."""

    def __init__(self, run: str | Path, min_score: float = 0.5, overrides: Sequence[Any] = ()) -> None:
        checkpoint = read_trained(run)
        if checkpoint.config is None:
            raise UserError(
                f"{checkpoint.source} was not trained by giou_rcnn, so it has no config or classes"
            )
        self.cfg = checkpoint.config
        apply_settings(
            self.cfg, {"MODEL.ROI_HEADS.SCORE_THRESH_TEST": min_score} | parse_overrides(overrides)
        )
        if self.cfg.GIOU.ACCELERATE:
            speed.tune_process()
        self.class_names: list[str] = self.cfg.GIOU.CLASS_NAMES
        self.model = make_model(self.cfg, checkpoint).eval()
        self._maker = SampleMaker(self.cfg, augment=False)

    def __call__(self, image: str | Path | Image.Image | NDArray[Any]) -> Prediction:
        """Detect in a file, a PIL image or an RGB array."""
        pixels = read_image(image)
        with torch.no_grad(), in_precision(self.cfg):
            (output,) = self.model([self._maker.from_pixels(pixels)[0]])
        return self._prediction(pixels, output["instances"].to("cpu"))

    def _prediction(self, pixels: NDArray[np.uint8], found: Instances) -> Prediction:
        return Prediction(
            image=pixels,
            boxes=found.pred_boxes.tensor.numpy(),
            scores=found.scores.float().numpy(),
            classes=found.pred_classes.numpy(),
            labels=[self.class_names[index] for index in found.pred_classes.tolist()],
            masks=found.pred_masks.numpy() if found.has("pred_masks") else None,
        )
