"""Choose the images to hold out for validation."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import DisjointSet

from giou_rcnn.data.dataset import Dataset
from giou_rcnn.data.leaks import SharedImage, alike_within
from giou_rcnn.data.masks import PackedMasks
from giou_rcnn.data.rotation import as_rotated
from giou_rcnn.errors import UserError

# Roboflow's flipped and recoloured versions of one picture. More than this are pictures that shared a name.
_AUGMENTED, _MOST_VERSIONS = re.compile(r"([^/]*)\.rf\.[0-9a-f]{32}\.\w+$"), 16
_FRAME, _FRAMES_TOGETHER = re.compile(r"(.*)\.frame-(\d{6,9})\.\w+"), 100  # as `predict` names them


def joined(datasets: Sequence[Dataset]) -> Dataset:
    """Several sets as one, which is scored by the first one's rules."""
    if len(datasets) == 1:
        return datasets[0]
    names = list(dict.fromkeys(name for each in datasets for name in each.class_names))
    parts = [each.with_classes(names) for each in datasets]
    starts = np.cumsum([0, *(len(each.image_ids) for each in parts)])
    columns: Any = {
        name: np.concatenate([getattr(each, name) for each in parts])
        for name in ("image_sizes", "class_index", "boxes", "areas", "crowd", "difficult")
    }
    masks = [
        msgspec.json.encode(each.masks and each.masks[row])
        for each in parts
        for row in range(len(each.boxes))
    ]
    kinds = np.concatenate([each.mask_kinds for each in parts])
    rotated = [as_rotated(each.boxes) if each.rotated_boxes is None else each.rotated_boxes for each in parts]
    return replace(
        parts[0],
        category_ids=list(range(1, len(names) + 1)),
        image_ids=list(range(1, starts[-1] + 1)),
        image_files=[file for each in parts for file in each.image_files],
        image_index=np.concatenate(
            [each.image_index + start for each, start in zip(parts, starts, strict=False)]
        ),
        masks=PackedMasks(masks, kinds) if kinds.any() else None,
        rotated_boxes=None if all(each.rotated_boxes is None for each in parts) else np.vstack(rotated),
        stated_boxes=None,
        degenerate=None,
        **columns,
    )


def choose_held_out(
    dataset: Dataset, share: float, keys: Sequence[str], earlier: Sequence[bool | None]
) -> NDArray[np.bool_]:
    """A flag for each image. `keys` give the order of the draw, and `earlier` the flags that must stay."""
    pairs = alike_within(dataset)
    # From a fixed camera, near copies may link nearly all images. Then only copies stay together.
    # Likewise a video stays whole unless it is most of the data.
    for linked, frames in (pairs, sys.maxsize), ([pair for pair in pairs if pair.is_copy], _FRAMES_TOGETHER):
        held_out = _stratified(dataset, share, _groups(dataset, linked, keys, frames), earlier)
        if share / 2 <= held_out.mean() <= (1 + share) / 2:
            break
    if len(set(held_out[dataset.image_index[dataset.trainable]])) < 2:
        cause = (
            "its starting weights were trained on them"
            if False in earlier
            else "there are too few different ones with objects"
        )
        raise UserError(
            f"Cannot hold out {share:.0%} of the images of {dataset.source}: {cause}. "
            "Name other labels with --val."
        )
    return held_out


def _groups(
    dataset: Dataset, pairs: Iterable[SharedImage], keys: Sequence[str], frames: int
) -> list[list[int]]:
    pictures, versions = DisjointSet(dataset.image_files), defaultdict(list)
    for file in dataset.image_files:
        if found := _AUGMENTED.search(file):
            versions[found[1]].append(file)
    for own in versions.values():
        for file in own if len(own) <= _MOST_VERSIONS else ():
            pictures.merge(own[0], file)
    clips: dict[tuple[str, int], str] = {}
    for file in dataset.image_files:
        if found := _FRAME.fullmatch(file):
            pictures.merge(clips.setdefault((found[1], int(found[2]) // frames), file), file)
    for pair in pairs:
        pictures.merge(pair.file, pair.other_file)
    groups = defaultdict(list)
    for image in sorted(range(len(keys)), key=keys.__getitem__):
        groups[pictures[dataset.image_files[image]]].append(image)
    return list(groups.values())


def _stratified(
    dataset: Dataset, share: float, groups: Sequence[list[int]], earlier: Sequence[bool | None]
) -> NDArray[np.bool_]:
    """Each class in turn, the rarest first, gets its share of the images that hold it."""
    holds = np.zeros((len(earlier), len(dataset.class_names) + 1), bool)
    holds[dataset.image_index, dataset.class_index] = True
    holds[:, -1] = ~holds.any(axis=1)  # images without objects are a class too
    counts = np.array([holds[group].sum(axis=0) for group in groups])
    # A group with any image that has been trained on stays in training.
    sides = [
        min((side for image in group if (side := earlier[image]) is not None), default=None)
        for group in groups
    ]
    wanted = share * counts.sum(axis=0) - counts[[bool(side) for side in sides]].sum(axis=0)
    for stratum in np.argsort(counts.sum(axis=0), kind="stable"):
        for group in np.flatnonzero(counts[:, stratum]).tolist():
            if sides[group] is None:
                sides[group] = bool(wanted[stratum] > counts[group, stratum] / 2)
                wanted -= counts[group] * sides[group]
    held_out = np.zeros(len(earlier), bool)
    for members, side in zip(groups, sides, strict=True):
        held_out[members] = side
    return held_out
