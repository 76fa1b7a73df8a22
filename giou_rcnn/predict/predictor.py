"""A trained model, ready for new images."""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.structures import Instances
from numpy.typing import NDArray
from PIL import Image

from giou_rcnn import speed
from giou_rcnn.checkpoint.run_folder import read_trained
from giou_rcnn.checkpoint.weights import make_model
from giou_rcnn.config.checks import check_settings
from giou_rcnn.config.overrides import apply_settings, flatten, parse_overrides
from giou_rcnn.data.images import ImageSource, read_image
from giou_rcnn.data.masks import Patch
from giou_rcnn.data.pixel_range import PixelRange, as_kind_of, range_to_use, refuse_far_outside
from giou_rcnn.drawing import draw_boxes
from giou_rcnn.errors import UserError
from giou_rcnn.families import family_of
from giou_rcnn.loading.batches import EVALUATION_BATCH
from giou_rcnn.loading.mapper import Mapper, Sample
from giou_rcnn.modeling.rcnn.box_masks import BoxMasks
from giou_rcnn.plugin.registration import register
from giou_rcnn.predict.sources import find_images
from giou_rcnn.speed.precision import in_inference_precision, inference_dtype
from giou_rcnn.threads import map_ahead


@dataclass(frozen=True)
class Prediction:
    """One image's detections, best first, in that image's pixels."""

    image: NDArray[np.uint8]  # (height, width, 3), RGB
    boxes: NDArray[np.float32]  # (N, 4): x1, y1, x2, y2
    scores: NDArray[np.float32]
    classes: NDArray[np.int64]
    labels: list[str]
    small_masks: BoxMasks | None
    rotated_boxes: NDArray[np.float32] | None = None  # (N, 5): centre, width, height, degrees anticlockwise

    def patches(self) -> Iterator[Patch]:
        """Each mask, cut to about its box. One at a time, they take far less memory than `masks`."""
        return itertools.starmap(Patch, self.small_masks or ())

    @cached_property
    def masks(self) -> NDArray[np.bool_] | None:
        """(N, height, width)."""
        if self.small_masks is None:
            return None
        masks = np.zeros((len(self.boxes), *self.image.shape[:2]), bool)
        for mask, (left, top, pixels) in zip(masks, self.patches(), strict=True):
            mask[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
        return masks

    def draw(self) -> Image.Image:
        captions = [f"{label} {score:.0%}" for label, score in zip(self.labels, self.scores, strict=True)]
        masks = None if self.small_masks is None else self.patches()
        names = dict(zip(self.classes.tolist(), self.labels, strict=True))
        boxes = self.boxes if self.rotated_boxes is None else self.rotated_boxes
        return draw_boxes(self.image, boxes, captions, self.classes, masks, names)


class _Input(NamedTuple):
    pixels: NDArray[np.uint8]
    sample: Sample


class Predictor:
    """`Predictor("output")("photo.jpg").draw().save("out.png")`. The checkpoint brings config and classes."""

    def __init__(self, run: str | Path, min_score: float = 0.5, overrides: Sequence[Any] = ()) -> None:
        register()
        checkpoint = read_trained(run)
        if checkpoint.config is None:
            raise UserError(
                f"{checkpoint.source} was not trained by giou_rcnn, so it has no config or classes"
            )
        self.checkpoint, self.steps = checkpoint.source, checkpoint.steps
        self.cfg = checkpoint.config
        self.cfg.GIOU.PRECISION = "auto"  # fp32, whatever it was trained in, unless an override names a type
        named = parse_overrides(overrides)
        apply_settings(self.cfg, {family_of(self.cfg).min_score: min_score} | named)
        check_settings(self.cfg, named)
        self.cfg.MODEL.WEIGHTS = checkpoint.source
        self.cfg.freeze()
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
                module.test_score_thresh = value

    def suit_range_to(self, span: PixelRange | None) -> None:
        """Given the least and greatest value of all the 16-bit or float images to come."""
        if self.pixel_range and self._range_is_named:
            self.pixel_range = as_kind_of(self.pixel_range, span)
        else:
            self.pixel_range = range_to_use(self.pixel_range, span)
            refuse_far_outside(self.pixel_range, span, "The images")

    def __str__(self) -> str:
        return f"{self.checkpoint} (after {self.steps:,} steps), on {self.cfg.MODEL.DEVICE}"

    def __call__(self, image: ImageSource) -> Prediction:
        """Detect in a file, a PIL image or an RGB array."""
        pixels, sample = self._read(image)
        return self._prediction(pixels, *self._detect([sample]))

    def many(
        self, images: Iterable[ImageSource] | str | Path, batch_size: int = EVALUATION_BATCH
    ) -> Iterator[Prediction | UserError]:
        """Each image's prediction, or the error that says why it cannot be read, in order.

        One path stands for the images in that folder. Threads read ahead while the model runs, and
        at most four batches of images are in memory.
        """
        if batch_size < 1:
            raise UserError(f"The batch size must be 1 or more, not {batch_size}")
        if isinstance(images, str | os.PathLike):
            images = [file.path for file in find_images([Path(images)]).images]
        elif isinstance(images, bytes | Image.Image) or (isinstance(images, np.ndarray) and images.ndim < 4):
            raise UserError("`many` takes several images. For one, call the predictor itself.")
        # Kernels follow the batch's size, and in bf16 the rounding shows. A CPU gains little by batches.
        singly = self.model.device.type == "cpu" and inference_dtype(self.cfg) != torch.float32
        return self._in_batches(images, 1 if singly else batch_size)

    def _in_batches(self, images: Iterable[ImageSource], batch_size: int) -> Iterator[Prediction | UserError]:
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
        return Prediction(
            image=pixels,
            boxes=found.pred_boxes.tensor.numpy(),
            scores=found.scores.float().numpy(),
            classes=found.pred_classes.numpy(),
            labels=[self.class_names[index] for index in found.pred_classes.tolist()],
            small_masks=found.get_fields().get("pred_masks"),
            rotated_boxes=found.pred_rotated_boxes.numpy() if found.has("pred_rotated_boxes") else None,
        )


def _batches_of_one_shape(samples: dict[int, Sample], batch_size: int) -> Iterator[list[int]]:
    """Padding an image to another's shape would change its detections."""
    by_shape = defaultdict(list)
    for place, sample in samples.items():
        by_shape[sample["image"].shape].append(place)
    for alike in by_shape.values():
        yield from (alike[start : start + batch_size] for start in range(0, len(alike), batch_size))
