"""The pairs of a rotated detection and an object that could match. Shapely measures them, without torch."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from giou_rcnn.data.columns import GroundTruth
from giou_rcnn.data.rotation import corners_of, extents_of
from giou_rcnn.metrics.overlaps import LEAST_OVERLAP, Pairs, box_pairs
from giou_rcnn.metrics.ranking import Ranking

_DIGITS = 10  # rounding must not tip an overlap that is exactly at a threshold
_GRID = 1e-12  # of a pair's size. Without snapping, shapely can miss the overlap of nearly equal boxes.


def rotated_pairs(
    truth: GroundTruth,
    crowd: NDArray[np.bool_],
    boxes: NDArray[np.float64],
    ranking: Ranking,
    least: float = LEAST_OVERLAP,
) -> Pairs:
    import shapely

    extents, object_extents = extents_of(boxes), extents_of(truth.rectangles)
    near = box_pairs(replace(truth, boxes=object_extents), np.zeros_like(crowd), extents, ranking, 1e-12)
    rows, objects, upright_iou = ranking.rows[near.detections], near.objects, near.overlaps["bbox"]
    own, other = boxes[rows, 2:4].prod(axis=1), truth.rectangles[objects, 2:4].prod(axis=1)

    def iou_of(shared: NDArray[np.float64], pairs: slice | NDArray[np.bool_]) -> NDArray[np.float64]:
        union = np.where(crowd[objects[pairs]], own[pairs], own[pairs] + other[pairs] - shared)
        return (shared / union.clip(min=1e-300)).round(_DIGITS)

    both = extents[rows, 2:].prod(axis=1) + object_extents[objects, 2:].prod(axis=1)
    most_shared = np.minimum(both * upright_iou / (1 + upright_iou), np.minimum(own, other))
    hopeful = iou_of(most_shared, slice(None)) >= least * (1 - 1e-6)

    corners = np.stack([corners_of(boxes[rows[hopeful]]), corners_of(truth.rectangles[objects[hopeful]])], 1)
    corners -= corners[:, :1, :1]
    scale = np.abs(corners).max(axis=(1, 2, 3))
    corners /= scale[:, None, None, None]
    shared = shapely.area(shapely.intersection(*shapely.polygons(corners).T, grid_size=_GRID)) * scale**2
    hull = shapely.area(shapely.convex_hull(shapely.linestrings(corners.reshape(-1, 8, 2)))) * scale**2
    iou = iou_of(shared, hopeful)
    giou = (iou - 1 + (own[hopeful] + other[hopeful] - shared) / hull).round(_DIGITS)
    giou = np.where(crowd[objects[hopeful]], iou, np.minimum(giou, iou))
    kept = iou >= least
    return Pairs(
        near.detections[hopeful][kept], objects[hopeful][kept], {"rbox": iou[kept], "rbox_giou": giou[kept]}
    )
