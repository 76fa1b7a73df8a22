"""The whole path from an image's pixels to its detections, as one module that traces."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from detectron2.config import CfgNode
from detectron2.modeling.roi_heads import fast_rcnn, mask_head
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from giou_rcnn.export.resize import resize_shortest_edge
from giou_rcnn.families import family_of
from giou_rcnn.modeling.rotated.boxes import rescaled, upright_around


@contextmanager
def keeping_scores_above(model: nn.Module, min_score: float | Tensor) -> Iterator[None]:
    [predictor] = (module for module in model.modules() if hasattr(module, "test_score_thresh"))
    before, predictor.test_score_thresh = predictor.test_score_thresh, min_score  # type: ignore[assignment]
    try:
        yield
    finally:
        predictor.test_score_thresh = before


@contextmanager
def _mended_for_tracing() -> Iterator[None]:
    # `len` turns a traced count into a constant. Detectron2's own mend cannot be imported without caffe2.
    traced_len = operator.methodcaller("__len__")
    with (
        mock.patch.object(fast_rcnn, "len", traced_len, create=True),
        mock.patch.object(mask_head, "len", traced_len, create=True),
    ):
        yield


class Detector(nn.Module):
    """`Predictor.__call__` for the tracer. Stock's postprocessing would fix the traced number of masks."""

    def __init__(self, model: Any, cfg: CfgNode) -> None:
        super().__init__()
        self.model = model
        self._short_edge, self._max_size = cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST
        self._channels = ["RGB".index(colour) for colour in cfg.INPUT.FORMAT]
        self.with_masks, self.is_rotated = cfg.MODEL.MASK_ON, family_of(cfg).is_rotated

    def forward(self, image: Tensor, min_score: Tensor) -> tuple[Tensor, ...]:
        """(height, width, 3) uint8 RGB and a scalar, to boxes, scores, classes, and perhaps other shapes."""
        resized = resize_shortest_edge(image, self._short_edge, self._max_size)[self._channels]
        with keeping_scores_above(self.model, min_score), _mended_for_tracing():
            found = self._infer(resized.float())

        extent = _far_corner(image.size(0), image.size(1))
        scale = extent / _far_corner(resized.size(1), resized.size(2))
        if self.is_rotated:
            rotated = rescaled(found.pred_rotated_boxes, scale[:2])
            return upright_around(rotated), found.scores, found.pred_classes, rotated
        boxes = torch.minimum(found.pred_boxes.tensor * scale, extent)
        kept = ((boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])).nonzero()[:, 0]
        outputs = boxes[kept], found.scores[kept], found.pred_classes[kept]
        if not self.with_masks:
            return outputs
        rows, columns = (torch.arange(image.size(axis)).float() + 0.5 for axis in (0, 1))
        return *outputs, paste_masks(found.pred_masks[kept][:, 0], boxes[kept], rows, columns)

    def _infer(self, image: Tensor) -> Instances:
        """Stock's `inference`, but with a spare box for the mask head: onnxruntime can fail on none."""
        if not self.with_masks:
            return self.model.inference([{"image": image}], do_postprocess=False)[0]
        model, heads = self.model, self.model.roi_heads
        images = model.preprocess_image([{"image": image}])
        features = model.backbone(images.tensor)
        proposals, _ = model.proposal_generator(images, features)
        with mock.patch.object(heads, "mask_on", False):
            (found,), _ = heads(images, features, proposals)
        padded = Instances(
            found.image_size,
            pred_boxes=Boxes(torch.cat([found.pred_boxes.tensor, torch.zeros(1, 4)])),
            pred_classes=torch.cat([found.pred_classes, torch.zeros(1, dtype=torch.int64)]),
        )
        found.pred_masks = heads.forward_with_given_boxes(features, [padded])[0].pred_masks[:-1]
        return found


def _far_corner(height: Any, width: Any) -> Tensor:
    """While tracing, sizes are tensors."""
    return torch.stack([width, height, width, height]).float()


def paste_masks(masks: Tensor, boxes: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """(N, M, M) probabilities within boxes to (N, height, width) flags, at the given pixel centres."""
    cells = torch.arange(masks.size(1)).float() + 0.5
    down = _bilinear_weights(rows, boxes[:, 1:2], boxes[:, 3:4], cells)
    across = _bilinear_weights(columns, boxes[:, 0:1], boxes[:, 2:3], cells)
    nothing = (rows[:, None] + columns < 0)[None][:0]
    return _stretch_each(down, masks, across.transpose(1, 2), nothing)


def _bilinear_weights(centres: Tensor, start: Tensor, end: Tensor, cells: Tensor) -> Tensor:
    """(N, pixels, M): how much of each of a mask's cells goes into each pixel, along one axis."""
    positions = (centres - start) / (end - start) * cells.size(0)
    return (1 - (positions[:, :, None] - cells).abs()).clamp(min=0)


@torch.jit.script_if_tracing
def _stretch_each(down: Tensor, masks: Tensor, across: Tensor, nothing: Tensor) -> Tensor:
    """A scripted loop, so that only one mask at a time exists at full size in floats."""
    pasted = [nothing]
    for index in range(masks.size(0)):
        pasted.append((down[index] @ masks[index] @ across[index] >= 0.5).unsqueeze(0))
    return torch.cat(pasted)
