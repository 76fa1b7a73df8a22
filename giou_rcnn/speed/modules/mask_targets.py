"""Each sampled RoI's mask, as an index until it is cropped. Stock copies a whole mask for every RoI."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from detectron2.structures import BitMasks, PolygonMasks
from numpy.typing import NDArray
from pycocotools import mask as coco_mask
from torch import Tensor
from torchvision.ops import roi_align

from giou_rcnn.speed.transfers import to_device


@dataclass(frozen=True)
class MatchedMasks:
    """Stands in for `masks[matches]`."""

    masks: BitMasks | PolygonMasks
    matches: Tensor

    def __len__(self) -> int:
        return len(self.matches)

    def __getitem__(self, item: Any) -> Self:
        return type(self)(self.masks, self.matches[item].reshape(-1))

    def crop_and_resize(self, boxes: Tensor, side: int) -> Tensor:
        if isinstance(self.masks, BitMasks):
            return _crop_bitmasks(self.masks.tensor, self.matches, boxes, side)
        table = torch.cat([boxes, self.matches[:, None]], dim=1).cpu().numpy()
        polygons = [self.masks.polygons[match] for match in table[:, 4].astype(int)]
        return to_device(_rasterise(polygons, table[:, :4], side), boxes.device)


def _crop_bitmasks(masks: Tensor, matches: Tensor, boxes: Tensor, side: int) -> Tensor:
    if len(matches) < len(masks):  # whichever are fewer are converted to floats
        masks, matches = masks[matches], torch.arange(len(matches), device=matches.device)
    rois = torch.cat([matches[:, None], boxes], dim=1)
    return roi_align(masks[:, None].float(), rois, (side, side), sampling_ratio=0, aligned=True)[:, 0] >= 0.5


def _rasterise(polygons: list[list[NDArray[np.float64]]], boxes: NDArray[np.float32], side: int) -> Tensor:
    """Stock's `rasterize_polygons_within_box`, for all RoIs in one call of pycocotools."""
    covered = torch.zeros(len(boxes), side, side, dtype=torch.int32)
    if parts := [part for own in polygons for part in own]:
        owners = np.repeat(np.arange(len(boxes)), [len(own) for own in polygons])
        lengths = np.array([len(part) for part in parts])
        scales, rois = side / (boxes[:, 2:] - boxes[:, :2]).clip(0.1), np.repeat(owners, lengths // 2)
        points = (np.concatenate(parts).reshape(-1, 2) - boxes[rois, :2]) * scales[rois]
        encoded = coco_mask.frPyObjects(np.split(points.ravel(), lengths.cumsum()[:-1]), side, side)
        drawn = torch.from_numpy(coco_mask.decode(encoded)).permute(2, 0, 1)
        covered.index_add_(0, torch.from_numpy(owners), drawn.int())
    return covered > 0
