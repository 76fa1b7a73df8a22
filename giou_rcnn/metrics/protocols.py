"""The rules in which COCO's and VOC's evaluations differ."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from giou_rcnn.data.columns import GroundTruth
from giou_rcnn.errors import UserError

THRESHOLD_PERCENTS = tuple(range(50, 100, 5))
ALL_THRESHOLDS = (1 << len(THRESHOLD_PERCENTS)) - 1  # a set of thresholds is a bit mask, with 0.50 in bit 0
COCO_LIMIT = 100

# Ranges of area. Both ends are included, as in pycocotools, so a 32 x 32 box is both small and medium.
SIZES = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}


@dataclass(frozen=True)
class Protocol:
    name: str
    title: str
    voc_matching: bool
    thresholds: tuple[float, ...]  # the least overlap that matches
    recall_points: tuple[float, ...]  # where precision is sampled; none means the area under the curve


# Spelled as in the reference programs: a recall of exactly 0.3 falls short of their 0.30000000000000004.
_VOC_THRESHOLDS = tuple(percent / 100 for percent in THRESHOLD_PERCENTS)
PROTOCOLS = {
    protocol.name: protocol
    for protocol in [
        Protocol("coco", "COCO", False, tuple(np.linspace(0.5, 0.95, 10)), tuple(np.linspace(0, 1, 101))),
        Protocol("voc07", "VOC 2007 (11 points)", True, _VOC_THRESHOLDS, tuple(np.arange(0, 1.1, 0.1))),
        Protocol("voc", "VOC 2010 (area under the curve)", True, _VOC_THRESHOLDS, ()),
        # VOC 2007's, but an overlap must exceed the threshold.
        Protocol(
            "dota", "DOTA", True, tuple(np.nextafter(_VOC_THRESHOLDS, 1)), tuple(np.arange(0, 1.1, 0.1))
        ),
    ]
}


def choose_protocol(truth: GroundTruth, name: str | None = None) -> Protocol:
    """The named protocol, or else the data's own."""
    name = truth.protocol if name is None else name
    if name not in PROTOCOLS:
        raise UserError(f"unknown protocol {name!r}; choose from {', '.join(PROTOCOLS)}")
    return PROTOCOLS[name]


def detection_limit(dataset: GroundTruth) -> int:
    """How many detections an image may have: COCO's 100, unless an image has more objects than that."""
    most = int(np.bincount(dataset.image_index).max(initial=0))
    # Half as many again, since false positives take places too.
    return COCO_LIMIT if most <= COCO_LIMIT else math.ceil(1.5 * most / 100) * 100


def within_sizes(areas: NDArray[np.float64]) -> NDArray[np.bool_]:
    """(sizes, boxes): whether each area lies in each range of `SIZES`."""
    return np.stack([(areas >= low) & (areas <= high) for low, high in SIZES.values()])
