"""The YOLOv3 meta-architecture: Detectron2's inputs and outputs around a letterboxed square."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import batched_nms
from detectron2.modeling import META_ARCH_REGISTRY, Backbone, build_backbone, detector_postprocess
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn
from torch.nn import functional as F

from giou_rcnn.modeling.yolo.anchors import STRIDES, Anchors, decode
from giou_rcnn.modeling.yolo.head import CLASSES, DELTAS, OBJECTNESS, YOLOHead
from giou_rcnn.modeling.yolo.losses import BOX_LOSS, YOLOLosses
from giou_rcnn.modeling.yolo.settings import check_settings

GREY = 127.5
# Only so many pairs of box and class go into NMS. At a low threshold there would be millions.
CANDIDATES_PER_DETECTION = 30

Inputs = list[dict[str, Any]]


@META_ARCH_REGISTRY.register()
class YOLOv3(nn.Module):
    """Takes and gives what `GeneralizedRCNN` does. Each image is centred on a grey square."""

    pixel_mean: Tensor
    pixel_std: Tensor
    anchor_shapes: Tensor

    @configurable
    def __init__(
        self,
        *,
        backbone: Backbone,
        head: YOLOHead,
        losses: YOLOLosses,
        anchor_shapes: Sequence[Sequence[float]],
        pixel_mean: Sequence[float],
        pixel_std: Sequence[float],
        test_size: int,
        test_score_thresh: float,
        test_nms_thresh: float,
        max_detections: int,
    ) -> None:
        super().__init__()
        self.backbone, self.head, self.losses = backbone, head, losses
        self.test_size, self.max_detections = test_size, max_detections
        self.test_score_thresh, self.test_nms_thresh = test_score_thresh, test_nms_thresh
        for name, values in (("pixel_mean", pixel_mean), ("pixel_std", pixel_std)):
            self.register_buffer(name, torch.tensor(values).float().view(-1, 1, 1), persistent=False)
        self.register_buffer("anchor_shapes", torch.tensor(anchor_shapes).float(), persistent=False)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        backbone, yolo = build_backbone(cfg), cfg.MODEL.YOLO
        shapes = backbone.output_shape().values()
        check_settings(cfg, tuple(shape.stride for shape in shapes))
        loss = yolo.BBOX_REG_LOSS_TYPE
        return {
            "backbone": backbone,
            "head": YOLOHead(
                [shape.channels for shape in shapes], yolo.CONV_DIMS, yolo.NUM_CLASSES, yolo.NORM
            ),
            "losses": YOLOLosses(loss, BOX_LOSS.weight(loss, yolo.BBOX_REG_LOSS_WEIGHT), yolo.IGNORE_THRESH),
            "anchor_shapes": yolo.ANCHORS,
            "pixel_mean": cfg.MODEL.PIXEL_MEAN,
            "pixel_std": cfg.MODEL.PIXEL_STD,
            "test_size": cfg.INPUT.MAX_SIZE_TEST,
            "test_score_thresh": yolo.SCORE_THRESH_TEST,
            "test_nms_thresh": yolo.NMS_THRESH_TEST,
            "max_detections": cfg.TEST.DETECTIONS_PER_IMAGE,
        }

    @property
    def device(self) -> torch.device:
        return self.pixel_mean.device

    def forward(self, batched_inputs: Inputs) -> Any:
        if not self.training:
            return self.inference(batched_inputs)
        outputs, anchors, shifts = self._run(batched_inputs)
        truths = [sample["instances"] for sample in batched_inputs]
        boxes = self._on_device([truth.gt_boxes.tensor for truth in truths])
        boxes = [own + shift for own, shift in zip(boxes, shifts, strict=True)]
        return self.losses(outputs, anchors, boxes, self._on_device([truth.gt_classes for truth in truths]))

    def inference(self, batched_inputs: Inputs, do_postprocess: bool = True) -> list[Any]:
        outputs, anchors, shifts = self._run(batched_inputs)
        results = []
        for index, (sample, shift) in enumerate(zip(batched_inputs, shifts, strict=True)):
            height, width = size = sample["image"].shape[-2:]
            found = self._detect(outputs[index], anchors, shift, size)
            if do_postprocess:
                original = sample.get("height", height), sample.get("width", width)
                found = {"instances": detector_postprocess(found, *original)}
            results.append(found)
        return results

    def _on_device(self, tensors: list[Tensor]) -> list[Tensor]:
        return [tensor.to(self.device, non_blocking=True) for tensor in tensors]

    def _run(self, batched_inputs: Inputs) -> tuple[Tensor, Anchors, list[Tensor]]:
        """The head's outputs, their anchors, and what letterboxing adds to each image's boxes."""
        images = self._on_device([sample["image"] for sample in batched_inputs])
        side = self.test_size
        if not torch.jit.is_tracing():  # a trace would fix which edge is the longer
            longest = max(max(image.shape[-2:]) for image in images)
            side = longest + -longest % STRIDES[-1]
        squares, shifts = [], []
        for image in images:
            spare_rows, spare_columns = side - image.shape[-2], side - image.shape[-1]
            top, left = spare_rows // 2, spare_columns // 2
            margins = left, spare_columns - left, top, spare_rows - top
            squares.append(F.pad(image.to(self.pixel_mean.dtype), margins, value=GREY))
            shifts.append(torch.stack([torch.as_tensor(margin) for margin in (left, top, left, top)]))
        features = self.backbone((torch.stack(squares) - self.pixel_mean) / self.pixel_std)
        return self.head(list(features.values())), Anchors(self.anchor_shapes, side), self._on_device(shifts)

    def _detect(self, outputs: Tensor, anchors: Anchors, shift: Tensor, size: tuple[int, int]) -> Instances:
        """A box may be found as several classes, since each has a sigmoid of its own."""
        by_class = outputs[:, CLASSES].sigmoid() * outputs[:, OBJECTNESS, None].sigmoid()
        scores, pairs = by_class.flatten().topk(
            min(CANDIDATES_PER_DETECTION * self.max_detections, by_class.numel())
        )
        anchor, classes = pairs // by_class.shape[1], pairs % by_class.shape[1]
        boxes = Boxes(decode(outputs[anchor, DELTAS], anchors.table[anchor]) - shift)
        whole = boxes.tensor.clone()  # Darknet suppresses before it clips
        boxes.clip(size)
        kept = ((scores > self.test_score_thresh) & boxes.nonempty()).nonzero()[:, 0]
        kept = kept[batched_nms(whole[kept], scores[kept].float(), classes[kept], self.test_nms_thresh)]
        kept = kept[: self.max_detections]
        return Instances(size, pred_boxes=boxes[kept], scores=scores[kept], pred_classes=classes[kept])
