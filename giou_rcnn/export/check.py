"""Compare an exported model with the live one, detection by detection."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from giou_rcnn.data.rotation import corners_of
from giou_rcnn.errors import UserError
from giou_rcnn.export.graph import keeping_scores_above
from giou_rcnn.export.onnx_file import Runner
from giou_rcnn.predict.prediction import Prediction
from giou_rcnn.predict.predictor import Predictor

BOX_TOLERANCE = 1e-4  # of the image's longer side
SCORE_TOLERANCE = 1e-3  # of the score itself, since a generated image's scores can all be tiny
MASK_TOLERANCE = 0.01  # of the mask's pixels, and one pixel more
# Rounding can tip a near tie in NMS or in the choice of proposals. A fault in the file moves far more.
UNMATCHED_TOLERANCE = 0.1
MOST_COMPARED = 40


class Disagreement(UserError):
    pass


@dataclass
class Agreement:
    images: int = 0
    detections: int = 0
    matched: int = 0
    mask_pixels: int = 0
    # Over the matched detections:
    box_gap: float = 0.0
    score_gap: float = 0.0
    mask_pixels_changed: int = 0

    def __str__(self) -> str:
        masks = f", {self.mask_pixels_changed:,} of {self.mask_pixels:,} mask pixels differ"
        return (
            f"{self.matched} of {self.detections} detections match on {self.images} images (boxes within "
            f"{self.box_gap:.1g} px, scores within {self.score_gap:.1g}{masks if self.mask_pixels else ''}), "
            "and an input with no detections gives none."
        )


def probe_image(height: int, width: int) -> NDArray[np.uint8]:
    """Coloured blobs at several scales. A flat region would give tied scores."""
    random = np.random.default_rng([height, width])
    layers = [
        Image.fromarray(random.integers(0, 256, (cells, cells, 3), np.uint8)).resize((width, height))
        for cells in (5, 16, 64)
    ]
    return np.average(np.array(layers), axis=0, weights=(3, 3, 1)).astype(np.uint8)


def revealing_min_score(live: Predictor, image: NDArray[np.uint8]) -> float:
    """A minimum score that leaves some detections in any image, and that no score lies close to."""
    with keeping_scores_above(live.model, 0.0):
        scores = live(image).scores[: MOST_COMPARED + 1].astype(np.float64)
    if len(scores) < 2:
        return 0.0
    later = scores[(len(scores) - 1) // 2 :]
    widest = np.argmax(later[:-1] / later[1:])
    return float(later[widest : widest + 2].mean())


def check(exported: Runner, live: Predictor, images: Sequence[NDArray[np.uint8]]) -> Agreement:
    """Raise `Disagreement` unless the two agree, on enough detections for that to mean something."""
    agreement = Agreement(images=len(images))
    cases = [(image, revealing_min_score(live, image)) for image in images]
    for image, min_score in [*cases, (images[0], 1.0)]:  # no score is above 1
        with keeping_scores_above(live.model, min_score):
            expected = live(image)
        _compare(exported(image, min_score), expected, agreement)
    if not agreement.matched or (live.cfg.MODEL.MASK_ON and not agreement.mask_pixels):
        raise Disagreement(
            "the live model finds nothing to compare, at any score; give --check-images that show its objects"
        )
    return agreement


def _compare(outputs: list[NDArray[Any]], expected: Prediction, agreement: Agreement) -> None:
    height, width = expected.image.shape[:2]
    boxes, scores, classes, *more = outputs
    count = len(scores)
    shapes = [(count, 4), (count,), (count,)] + [(count, height, width)] * (expected.masks is not None)
    shapes += [(count, 5)] * (expected.rotated_boxes is not None)
    if (given := [output.shape for output in outputs]) != shapes:
        raise Disagreement(f"on a {width}x{height} image its outputs have shapes {given}, not {shapes}")

    # (expected, exported). Nearly equal scores may come in either order.
    box_gaps = np.abs(expected.boxes[:, None] - boxes).max(axis=2)
    if expected.rotated_boxes is not None:  # by corners, since one box can be written in several ways
        own, theirs = corners_of(expected.rotated_boxes.astype(np.float64)), corners_of(more[0])
        corner_gaps = np.abs(own[:, None, :, None] - theirs[None, :, None]).max(axis=4)
        box_gaps = np.maximum(box_gaps, corner_gaps.min(axis=3).max(axis=2))
    score_gaps = np.abs(expected.scores[:, None] - scores)
    alike = (
        (expected.classes[:, None] == classes)
        & (box_gaps <= BOX_TOLERANCE * max(height, width))
        & (score_gaps <= SCORE_TOLERANCE * expected.scores[:, None])
    )
    partners: set[int] = set()
    for row, column in np.argwhere(alike).tolist():
        if expected.masks is not None:
            area = int(np.count_nonzero(expected.masks[row]))
            changed = int(np.count_nonzero(expected.masks[row] != more[0][column]))
            if changed > MASK_TOLERANCE * area + 1:
                continue
            agreement.mask_pixels += area
            agreement.mask_pixels_changed += changed
        partners.add(column)
        agreement.box_gap = max(agreement.box_gap, float(box_gaps[row, column]))
        agreement.score_gap = max(agreement.score_gap, float(score_gaps[row, column]))

    matched, most = min(len(partners), len(expected.scores)), max(count, len(expected.scores))
    if most - matched > UNMATCHED_TOLERANCE * most:
        raise Disagreement(
            f"on a {width}x{height} image it gives {count} detections and the live model "
            f"{len(expected.scores)}, of which {matched} match"
        )
    agreement.detections += most
    agreement.matched += matched
