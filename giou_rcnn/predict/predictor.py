"""A trained model, ready for new images."""

import itertools
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.structures import Instances
from numpy.typing import NDArray
from PIL import Image
from tqdm import tqdm

from giou_rcnn import speed
from giou_rcnn.checkpoint.run_folder import read_trained
from giou_rcnn.checkpoint.weights import make_model
from giou_rcnn.config.overrides import flatten, parse_overrides
from giou_rcnn.data.images import ImageSource, read_image
from giou_rcnn.data.pixel_range import PixelRange, as_kind_of, range_to_use, refuse_far_outside
from giou_rcnn.errors import UserError
from giou_rcnn.families import family_of
from giou_rcnn.loading.batches import EVALUATION_BATCH
from giou_rcnn.loading.mapper import Mapper, Sample
from giou_rcnn.plugin.registration import register
from giou_rcnn.predict.model_config import config_for
from giou_rcnn.predict.prediction import Prediction
from giou_rcnn.predict.sources import find_sources
from giou_rcnn.predict.tiles import OVERLAP, WEAKEST_PART, Tiling, stitched
from giou_rcnn.speed.precision import in_inference_precision, inference_dtype
from giou_rcnn.threads import map_ahead

USUAL_MIN_SCORE = 0.5
_FAR_LARGER = 2.5  # times the training images' side


class _Input(NamedTuple):
    pixels: NDArray[np.uint8]
    sample: Sample


class Predictor:
    """`Predictor("output")("photo.jpg").draw().save("out.png")`. The checkpoint brings config and classes."""

    def __init__(
        self,
        run: str | os.PathLike[str],
        min_score: float | None = None,
        overrides: Sequence[Any] | Mapping[str, Any] = (),
        *,
        config_file: str | os.PathLike[str] = "",
        tile: bool | int | None = False,
        tile_overlap: float = OVERLAP,
    ) -> None:
        """`min_score` is by default the run's own. `tile` is a side, or True for the training size."""
        register()
        checkpoint = read_trained(Path(run) if isinstance(run, os.PathLike) else run, lazily=True)
        self.checkpoint, self.steps = checkpoint.source, checkpoint.steps
        self.best_min_score = checkpoint.min_score
        if min_score is None:
            min_score = USUAL_MIN_SCORE if checkpoint.min_score is None else checkpoint.min_score
        named = parse_overrides(overrides)
        self.cfg = config_for(checkpoint, os.fspath(config_file), named, min_score)
        # Weights that do not say how large their training images were get what they take without resizing.
        self.usual_size = (
            self.cfg.GIOU.IMAGE_SIZE or [self.cfg.INPUT.MIN_SIZE_TEST or self.cfg.INPUT.MAX_SIZE_TEST] * 2
        )
        height, width = self.usual_size if tile is True else (tile or 0,) * 2
        self.tiling = None if tile is False or tile is None else Tiling(height, width, tile_overlap)
        self.pixel_range: PixelRange | None = tuple(self.cfg.GIOU.PIXEL_RANGE) or None
        self._range_is_named = "GIOU.PIXEL_RANGE" in named
        self.class_names: list[str] = self.cfg.GIOU.CLASS_NAMES
        self.model: Any = make_model(self.cfg, checkpoint).eval()
        self.min_score = flatten(self.cfg)[family_of(self.cfg).min_score]
        if self.cfg.GIOU.ACCELERATE:
            speed.fold_for_good(self.model, inference_dtype(self.cfg))
        self._mapper = Mapper.for_testing(self.cfg)

    @property
    def min_score(self) -> float:
        return self._min_score

    @min_score.setter
    def min_score(self, value: float) -> None:
        if not 0 <= value <= 1:
            raise UserError(f"The minimum score must be from 0 to 1, not {value}")
        self._min_score = value
        for module in self.model.modules():
            if hasattr(module, "test_score_thresh"):
                module.test_score_thresh = value * (WEAKEST_PART if self.tiling else 1)

    def suit_range_to(self, span: PixelRange | None) -> None:
        """Given the least and greatest value of all the 16-bit or float images to come."""
        if self.pixel_range and self._range_is_named:
            self.pixel_range = as_kind_of(self.pixel_range, span)
        else:
            self.pixel_range = range_to_use(self.pixel_range, span)
            refuse_far_outside(self.pixel_range, span, "The images")

    def __str__(self) -> str:
        steps = f" (after {self.steps:,} steps)" * bool(self.steps)
        reason = " (the best F1 in its validation)" * (self.min_score == self.best_min_score)
        tiles = f", in tiles of {self.tiling.width}x{self.tiling.height}" if self.tiling else ""
        scores = f"keeping scores above {self.min_score:g}{reason}"
        return f"{self.checkpoint}{steps}, on {self.cfg.MODEL.DEVICE}{tiles}, {scores}"

    def __repr__(self) -> str:
        return f"<Predictor: {self}>"

    def shrinks_too_much(self, height: int, width: int) -> bool:
        """Whether such an image is so much larger than the training images that it may need tiles."""
        margin = _FAR_LARGER * (1 if self.cfg.GIOU.IMAGE_SIZE else 2)  # a guessed size is often too small
        return not self.tiling and height * width > margin**2 * math.prod(self.usual_size)

    def __call__(self, image: ImageSource) -> Prediction:
        """Detect in a file, a PIL image or an RGB array."""
        if self.tiling:
            return self._in_tiles(read_image(image, self.pixel_range), EVALUATION_BATCH)
        pixels, sample = self._read(image)
        return self._prediction(pixels, *self._detect([sample]))

    def many(
        self, images: Iterable[ImageSource] | str | Path, batch_size: int = EVALUATION_BATCH
    ) -> Iterator[Prediction | UserError]:
        """Each image's prediction, or the error that says why it cannot be read, in order.

        One path stands for the images in that folder. Threads read ahead while the model runs, and
        at most four batches of images are in memory.
        """
        check_batch_size(batch_size)
        if isinstance(images, str | os.PathLike):
            images = [file.path for file in find_sources([Path(images)], with_videos=False).files]
        elif isinstance(images, bytes | Image.Image) or (isinstance(images, np.ndarray) and images.ndim < 4):
            raise UserError("`many` takes several images. For one, call the predictor itself.")
        return (self._each_in_tiles if self.tiling else self._in_batches)(images, batch_size)

    def _each_in_tiles(
        self, images: Iterable[ImageSource], batch_size: int
    ) -> Iterator[Prediction | UserError]:
        for image in images:
            try:
                yield self._in_tiles(read_image(image, self.pixel_range), batch_size)
            except UserError as error:
                yield UserError(str(error))

    def _in_tiles(self, pixels: NDArray[np.uint8], batch_size: int) -> Prediction:
        assert self.tiling
        windows, found = self.tiling.windows(*pixels.shape[:2]), []
        tiles = (pixels[top:bottom, left:right] for left, top, right, bottom in windows.reshape(-1, 4))
        each = self._in_batches(tiles, batch_size)
        for own in tqdm(each, total=windows.size // 4, leave=False, unit="tile", disable=None, delay=2):
            if isinstance(own, UserError):
                raise own
            found.append(replace(own, image=pixels))  # so that the tile's own pixels are freed
        whole = stitched(pixels, windows, found)
        return whole[whole.scores > self.min_score]

    def _in_batches(self, images: Iterable[ImageSource], batch_size: int) -> Iterator[Prediction | UserError]:
        # Kernels follow the batch's size, and in bf16 the rounding shows. A CPU gains little by batches.
        if self.model.device.type == "cpu" and inference_dtype(self.cfg) != torch.float32:
            batch_size = 1
        window_size = 2 * batch_size  # so that a mix of upright and wide photos still fills batches
        inputs = map_ahead(self._read_or_error, images, window_size)
        while window := list(itertools.islice(inputs, window_size)):
            samples = {place: item.sample for place, item in enumerate(window) if isinstance(item, _Input)}
            found: dict[int, Instances] = {}
            for batch in _batches_of_one_shape(samples, batch_size):
                found.update(zip(batch, self._detect([samples[place] for place in batch]), strict=True))
            for place, item in enumerate(window):
                yield self._prediction(item.pixels, found[place]) if isinstance(item, _Input) else item

    def _read(self, image: ImageSource) -> _Input:
        pixels = read_image(image, self.pixel_range)
        height, width = pixels.shape[:2]
        if self.cfg.INPUT.MIN_SIZE_TEST and max(height, width) >= (
            2 * self.cfg.INPUT.MAX_SIZE_TEST * min(height, width)
        ):
            name = "image" if isinstance(image, np.ndarray | Image.Image | bytes) else image
            raise UserError(f"{name}: is {width}x{height}, so thin that resizing leaves no pixels.")
        return _Input(pixels, self._mapper.from_pixels(pixels)[0])

    def _read_or_error(self, image: ImageSource) -> _Input | UserError:
        try:
            return self._read(image)
        except UserError as error:
            return UserError(str(error))  # the original's traceback would keep half-read pixels alive

    def _detect(self, samples: list[Sample]) -> list[Instances]:
        # Masks stay small until their image's turn comes: at full size, a batch of them can take gigabytes.
        with torch.no_grad(), in_inference_precision(self.cfg):
            return self.model.inference(samples, do_postprocess=False)

    def _prediction(self, pixels: NDArray[np.uint8], found: Instances) -> Prediction:
        found = family_of(self.cfg).decode(found, *pixels.shape[:2]).to("cpu")
        masks = found.get_fields().get("pred_masks")
        return Prediction(
            image=pixels,
            boxes=found.pred_boxes.tensor.numpy(),
            scores=found.scores.float().numpy(),
            classes=found.pred_classes.numpy(),
            labels=[self.class_names[index] for index in found.pred_classes.tolist()],
            mask_makers=None if masks is None else [partial(masks.patch, row) for row in range(len(masks))],
            rotated_boxes=found.pred_rotated_boxes.numpy() if found.has("pred_rotated_boxes") else None,
        )


def check_batch_size(batch_size: int) -> None:
    if batch_size < 1:
        raise UserError(f"The batch size must be 1 or more, not {batch_size}")


def _batches_of_one_shape(samples: dict[int, Sample], batch_size: int) -> Iterator[list[int]]:
    """Padding an image to another's shape would change its detections."""
    by_shape = defaultdict(list)
    for place, sample in samples.items():
        by_shape[sample["image"].shape].append(place)
    for alike in by_shape.values():
        yield from (alike[start : start + batch_size] for start in range(0, len(alike), batch_size))
