"""Rotated boxes by shapely's own transforms."""

import shapely
from shapely import affinity


def polygon_of(box):
    x, y, width, height, degrees = map(float, box)
    return affinity.rotate(
        shapely.box(x - width / 2, y - height / 2, x + width / 2, y + height / 2), -degrees
    )


def iou(first, second):
    return first.intersection(second).area / first.union(second).area


def giou(first, second):
    union = first.union(second)
    return iou(first, second) - 1 + union.area / union.convex_hull.area
