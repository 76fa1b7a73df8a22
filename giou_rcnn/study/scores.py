"""Score every run on one data set, under the same resamples of its images, and compare the arms."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from giou_rcnn.data import Dataset
from giou_rcnn.data.detections import read_detections
from giou_rcnn.metrics import SIZES, MatchRecord, average_precision, match, mean_over_classes, resample_images
from giou_rcnn.metrics.protocols import THRESHOLD_PERCENTS, choose_protocol
from giou_rcnn.metrics.tables import main_table
from giou_rcnn.study.intervals import Interval, compare_arms
from giou_rcnn.study.localisation import ByRun, mean_overlaps, overlaps_by_object

RESAMPLES = 500  # only their variance is used, which needs fewer than percentiles do
LOCALISATION = "localisation"
FEWEST_IMAGES = 5  # for the interval of one class or size, and for localisation


@dataclass(frozen=True)
class Measure:
    """One kind of score, across the study."""

    objects: int
    by_seed: dict[str, dict[int, float]]  # by arm
    mean: dict[str, float]  # by arm
    differences: dict[str, dict[str, Interval]]  # by arm, then by the earlier arm that is subtracted

    def between(self, arm: str, other: str) -> Interval | None:
        """`arm` less `other`, if they share a seed."""
        if reverse := self.differences.get(other, {}).get(arm):
            return replace(reverse, difference=-reverse.difference, low=-reverse.high, high=-reverse.low)
        return self.differences.get(arm, {}).get(other)


@dataclass(frozen=True)
class Scores:
    protocol: str
    images: int
    measures: dict[str, Measure]  # such as bbox/AP, bbox_giou/AP75, segm/AP, class/NAME and size/small

    @property
    def table(self) -> str:
        return main_table({name.partition("/")[0] for name in self.measures})

    @property
    def headline(self) -> Measure:
        """The one measure that verdicts rest on."""
        return self.measures[f"{self.table}/AP"]


def score_runs(
    dataset: Dataset, files: Mapping[str, Mapping[int, Path]], *, with_masks: bool, rotated: bool = False
) -> Scores:
    """`files` holds saved detections by arm and seed. A class or size without objects gets no measure."""
    draws = resample_images(len(dataset.image_ids), RESAMPLES)
    draws = np.vstack([np.ones_like(draws[0]), draws])
    samples: dict[str, dict[str, dict[int, NDArray[np.float64]]]] = {}
    object_images = {}
    overlaps: ByRun = {}
    runs = [(arm, seed, path) for arm in files for seed, path in files[arm].items()]
    for arm, seed, path in tqdm(runs, "Scoring", leave=False, unit="run", disable=None):
        detections = read_detections(path, dataset)
        if not with_masks:  # an empty file is read as one with masks
            detections = replace(detections, masks=None)
        if not len(detections):
            detections = replace(detections, rotated_boxes=np.empty((0, 5)) if rotated else None)
        records = match(dataset, detections)
        overlaps.setdefault(arm, {})[seed] = overlaps_by_object(records[main_table(records)])
        for table, record in records.items():
            for name, values, objects in _measure(table, record, draws, table == main_table(records)):
                if objects.any():
                    samples.setdefault(name, {}).setdefault(arm, {})[seed] = values
                    object_images[name] = record.object_images[objects]
    means, common = mean_overlaps(overlaps, dataset.image_index, draws)
    if len(np.unique(dataset.image_index[common])) >= FEWEST_IMAGES:
        samples[LOCALISATION], object_images[LOCALISATION] = means, dataset.image_index[common]
    measures = {name: _summarize(name, arms, object_images[name]) for name, arms in samples.items()}
    return Scores(choose_protocol(dataset).title, len(dataset.image_ids), measures)


def _measure(
    table: str, record: MatchRecord, draws: NDArray[np.int32], in_detail: bool
) -> Iterator[tuple[str, NDArray[np.float64], NDArray[np.bool_]]]:
    """Each measure's name, its value under each draw, and which objects bear on it."""
    counted = dict(zip(SIZES, record.object_counts, strict=True))
    per_class = average_precision(record, draws)
    per_threshold = mean_over_classes(per_class)
    yield f"{table}/AP", per_threshold.mean(axis=1), counted["all"]
    for percent, values in zip(THRESHOLD_PERCENTS, per_threshold.T, strict=True):
        yield f"{table}/AP{percent}", values, counted["all"]
    if not in_detail:
        return
    for index, name in enumerate(record.class_names):
        objects = counted["all"] & (record.object_classes == index)
        yield f"class/{name}", per_class[:, index].mean(axis=1), objects
    for size in list(SIZES)[1:]:
        in_size = mean_over_classes(average_precision(record, draws, size))
        yield f"size/{size}", in_size.mean(axis=1), counted[size]


def _summarize(
    name: str, arms: dict[str, dict[int, NDArray[np.float64]]], object_images: NDArray[np.int64]
) -> Measure:
    by_seed = {arm: {seed: float(values[0]) for seed, values in arms[arm].items()} for arm in arms}
    differences: dict[str, dict[str, Interval]] = {}
    images = len(np.unique(object_images))
    for (arm, other), interval in compare_arms(arms, images).items():
        # So few objects can only score a few values, and the runs then agree by chance.
        if name.startswith(("class/", "size/")) and (
            images < FEWEST_IMAGES or interval.low == interval.high != 0
        ):
            interval = replace(interval, low=math.nan, high=math.nan)
        differences.setdefault(arm, {})[other] = interval
    means = {arm: float(np.mean(list(scores.values()))) for arm, scores in by_seed.items()}
    return Measure(len(object_images), by_seed, means, differences)
