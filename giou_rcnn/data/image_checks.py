"""Check a data set's list of images, and the files themselves."""

import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from giou_rcnn.data import limits
from giou_rcnn.data.dataset import Dataset
from giou_rcnn.data.images import Header, probe_image
from giou_rcnn.data.messages import first_few, tally
from giou_rcnn.data.pixel_range import joined, range_of_set
from giou_rcnn.errors import UserError

# Threads help where a file must be waited for or decoded. On cached headers they only fight over the GIL.
_THREADS, _CHUNK, _SLOW_SECONDS = 8, 256, 4e-4


def check_image_list(dataset: Dataset) -> None:
    if not dataset.image_ids:
        raise UserError(f"{dataset.source}: lists no images.")
    if repeated := [key for key, times in Counter(map(str, dataset.image_ids)).items() if times > 1]:
        raise UserError(
            f"{dataset.source}: duplicate image ids: {first_few(repeated)}. "
            "Each image needs an id of its own, or its objects cannot be told from another's."
        )
    for row in np.flatnonzero(dataset.image_sizes.prod(axis=1) > limits.MAX_PIXELS)[:1]:
        height, width = dataset.image_sizes[row]
        raise UserError(
            f"{dataset.source}: image {dataset.image_ids[row]!r} is {width}x{height}, "
            f"over the limit of {limits.MAX_PIXELS:,} pixels; tile it."
        )


def with_checked_files(
    dataset: Dataset, paths: list[str], headers: Sequence[Header] | None = None
) -> Dataset:
    """The data set with these image files, whose sizes confirm the stated ones or fill in for them."""
    headers = headers or probe_all(dataset.source, paths)
    upright = np.array([header.upright_size for header in headers], dtype=np.int64)
    stored = np.array([header.stored_size for header in headers], dtype=np.int64)
    stated = dataset.image_sizes
    fits_upright = ((stated == upright) | (stated == 0)).all(axis=1)
    fits_stored = ((stated == stored) | (stated == 0)).all(axis=1)

    def disagreement(row: int) -> str:
        (height, width), (stated_height, stated_width) = upright[row], stated[row]
        return f"{paths[row]} is {width}x{height}, not {stated_width}x{stated_height}"

    for line in tally("images whose stated size is wrong", ~fits_upright & ~fits_stored, disagreement):
        raise UserError(
            f"{dataset.source}: {line}. If they were resized or turned after labelling, "
            "the boxes no longer fit; otherwise correct the width and height."
        )
    turned = np.array([header.orientation != 1 for header in headers])
    uses = Counter(paths)
    findings = {
        "images turned as their EXIF tag says; draw them to see that the labels follow": turned
        & fits_upright,
        "images whose EXIF tag is ignored, as the labels have the unturned size": ~fits_upright,
        "images with several pages, of which only the first is read": [
            header.pages > 1 for header in headers
        ],
        "images listed under several ids": [uses[path] > 1 for path in paths],
    }
    problems = [line for what, flags in findings.items() for line in tally(what, flags, paths.__getitem__)]
    span = joined(header.value_span for header in headers)
    return replace(
        dataset,
        image_files=paths,
        value_span=span,
        pixel_range=range_of_set(span),
        image_sizes=np.where(fits_upright[:, None], upright, stored),
        problems=dataset.problems + problems,
    )


def probe_all(source: Path, paths: list[str]) -> list[Header]:
    def probe(path: str) -> Header | UserError:
        try:
            return probe_image(path)
        except UserError as error:
            return error

    chunks = [paths[start : start + _CHUNK] for start in range(0, len(paths), _CHUNK)]
    results: list[Header | UserError] = []
    with ThreadPoolExecutor(_THREADS) as pool:
        is_slow = False
        for chunk in chunks:
            start = time.perf_counter()
            results += (pool.map if is_slow else map)(probe, chunk)
            is_slow = (time.perf_counter() - start) / len(chunk) > _SLOW_SECONDS
    if failures := [each for each in results if isinstance(each, UserError)]:
        raise UserError(f"{source}: unreadable images ({len(failures):,}): {first_few(failures)}")
    return [each for each in results if isinstance(each, Header)]
