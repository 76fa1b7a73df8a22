"""Non-maximum suppression that stops once it has kept enough boxes."""

import numpy as np
from numpy.typing import NDArray

from giou_rcnn.jit import compiled


@compiled
def suppress_overlaps(
    boxes: NDArray[np.float32], groups: NDArray[np.int64], threshold: float, limit: int
) -> NDArray[np.int64]:
    kept = np.empty(limit, np.int64)
    corners = np.empty((groups.max() + 1, 4, limit), np.float32)
    sizes = np.zeros(len(corners), np.int64)
    total, zero = 0, np.float32(0)
    for index in range(len(boxes)):
        if total == limit:
            break
        x1, y1, x2, y2 = boxes[index, 0], boxes[index, 1], boxes[index, 2], boxes[index, 3]
        group, area, overlapping = groups[index], (x2 - x1) * (y2 - y1), 0
        rivals = corners[group]
        for k in range(sizes[group]):  # without a break, so that it compiles to vector instructions
            left, top, right, bottom = rivals[0, k], rivals[1, k], rivals[2, k], rivals[3, k]
            shared = max(zero, min(x2, right) - max(x1, left)) * max(zero, min(y2, bottom) - max(y1, top))
            overlapping += shared / ((right - left) * (bottom - top) + area - shared) > threshold
        if not overlapping:
            for side in range(4):
                rivals[side, sizes[group]] = boxes[index, side]
            sizes[group] += 1
            kept[total] = index
            total += 1
    return kept[:total]
