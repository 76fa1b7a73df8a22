"""Detected masks, kept as small as the model made them until one is needed."""

from collections.abc import Iterator

import numpy as np
import torch
from detectron2.layers.mask_ops import _do_paste_mask
from torch import Tensor

from giou_rcnn.data.masks import Patch

_PIXELS_AT_A_TIME = 2**22  # pasting takes about 20 bytes for each


class BoxMasks:
    """Stands in for stock's (N, height, width) flags. Each item is a patch with the same pixels."""

    def __init__(self, probabilities: Tensor, boxes: Tensor, height: int, width: int) -> None:
        self._probabilities, self._boxes = probabilities.float().cpu(), boxes.cpu()
        self.size = height, width

    def __len__(self) -> int:
        return len(self._boxes)

    def __iter__(self) -> Iterator[Patch]:
        return map(self.patch, range(len(self)))

    def patch(self, row: int) -> Patch:
        mask, box = self._probabilities[row, None], self._boxes[row]
        left, top = (box[:2].floor() - 1).clamp(min=0).int().tolist()
        right, bottom = torch.minimum(box[2:].ceil() + 1, torch.tensor(self.size[::-1])).int().tolist()
        pixels = np.empty((bottom - top, right - left), bool)
        rows = max(1, _PIXELS_AT_A_TIME // pixels.shape[1])
        for start in range(0, len(pixels), rows):
            strip, shift = pixels[start : start + rows], torch.tensor([left, top + start] * 2)
            strip[:] = (_do_paste_mask(mask, (box - shift)[None], *strip.shape, False)[0][0] >= 0.5).numpy()
        return Patch(left, top, pixels)
