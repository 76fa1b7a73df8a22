"""Rotated boxes as Detectron2 has them: centre, width, height, and degrees anticlockwise."""

import numpy as np
from numpy.typing import NDArray

_SIGNS = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])


def corners_of(boxes: NDArray[np.float64]) -> NDArray[np.float64]:
    """(N, 5) to (N, 4, 2), clockwise from the corner that is top left before turning."""
    angles = np.radians(boxes[:, 4:])
    x, y = (_SIGNS[:, axis] * boxes[:, 2 + axis, None] / 2 for axis in range(2))
    turned = np.stack(
        [x * np.cos(angles) + y * np.sin(angles), y * np.cos(angles) - x * np.sin(angles)], axis=2
    )
    return boxes[:, None, :2] + turned


def smallest_rectangles(quads: NDArray[np.float64]) -> NDArray[np.float64]:
    """Around (N, 4, 2) points. One side lies along a line through two of them, the first in a tie."""
    edges = quads[:, [1, 2, 3, 0, 2, 3]] - quads[:, [0, 1, 2, 3, 0, 1]]
    angles = np.arctan2(edges[..., 1], edges[..., 0])
    axes = np.stack([np.cos(angles), np.sin(angles), -np.sin(angles), np.cos(angles)], axis=2).reshape(
        -1, 6, 2, 2
    )
    along = np.einsum("neaj,npj->neap", axes, quads)
    sizes, middles = np.ptp(along, axis=3), (along.max(axis=3) + along.min(axis=3)) / 2
    areas = sizes.prod(axis=2)
    best = np.arange(len(quads)), np.argmax(areas <= areas.min(axis=1, keepdims=True) * (1 + 1e-3), axis=1)
    centres = np.einsum("na,naj->nj", middles[best], axes[best])
    return np.column_stack([centres, sizes[best], -np.degrees(angles[best])])


def rectangle_around(points: NDArray[np.float64]) -> NDArray[np.float64]:
    """The smallest one around any number of (x, y)."""
    import shapely

    corners = shapely.get_coordinates(shapely.oriented_envelope(shapely.multipoints(points)))
    return smallest_rectangles(np.resize(corners, (1, 4, 2)))[0]  # a line or a point has fewer corners


def as_rotated(boxes: NDArray[np.float64]) -> NDArray[np.float64]:
    """From upright x, y, width, height."""
    return np.column_stack([boxes[:, :2] + boxes[:, 2:] / 2, boxes[:, 2:], np.zeros(len(boxes))])


def extents_of(boxes: NDArray[np.float64]) -> NDArray[np.float64]:
    """The upright x, y, width, height around each."""
    sizes = np.ptp(corners_of(boxes), axis=1).round(9)
    return np.hstack([boxes[:, :2] - sizes / 2, sizes])
