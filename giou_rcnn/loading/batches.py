"""Which images make each batch. A training batch is a function of the seed and the iteration alone."""

import itertools
import logging
from collections.abc import Sequence

import numpy as np
from detectron2.config import CfgNode
from detectron2.utils import comm
from numpy.typing import NDArray

from giou_rcnn.data import Dataset
from giou_rcnn.data.messages import tally
from giou_rcnn.errors import UserError
from giou_rcnn.loading.mapper import Mapper, Sample, usable_objects

logger = logging.getLogger(__name__)

EVALUATION_BATCH = 4

# Separate random streams.
ORDER, AUGMENTATION, MODEL, SIZE = range(4)


def derive_seed(*path: int) -> int:
    return int(np.random.SeedSequence(path).generate_state(1)[0])


def _repeat_factors(datasets: Sequence[Dataset], threshold: float) -> NDArray[np.float64]:
    """LVIS's rule: an image is repeated as often as its rarest class asks."""
    present = np.zeros((sum(len(d.image_ids) for d in datasets), len(datasets[0].class_names)), bool)
    first = 0
    for dataset in datasets:
        present[first + dataset.image_index, dataset.class_index] = True
        first += len(dataset.image_ids)
    by_class = np.sqrt(threshold / present.mean(axis=0).clip(min=1 / len(present)))
    return np.array([by_class[row].max(initial=1) for row in present])


class TrainingBatches:
    """`batches[iteration]` is this process's share of that batch, as a list of micro-batches."""

    def __init__(self, cfg: CfgNode, datasets: Sequence[Dataset]) -> None:
        self._datasets = datasets
        self._seed = cfg.SEED
        self._mappers = Mapper.for_training(cfg)
        self._usable = [usable_objects(dataset, cfg.MODEL.MASK_ON) for dataset in datasets]

        self._batch_size, micro_batches = cfg.SOLVER.IMS_PER_BATCH, cfg.GIOU.ACCUMULATION_STEPS
        if self._batch_size % (comm.get_world_size() * micro_batches):
            raise UserError(
                f"SOLVER.IMS_PER_BATCH {self._batch_size} cannot be split evenly among "
                f"{comm.get_world_size()} process(es) with GIOU.ACCUMULATION_STEPS {micro_batches}"
            )
        # Positions in the batch, one row for each micro-batch.
        self.slots = np.arange(self._batch_size).reshape(comm.get_world_size(), micro_batches, -1)[
            comm.get_rank()
        ]

        images = [(which, index) for which, d in enumerate(datasets) for index in range(len(d.image_ids))]
        objects = [
            np.bincount(dataset.image_index[usable], minlength=len(dataset.image_ids))
            for dataset, usable in zip(datasets, self._usable, strict=True)
        ]
        has_objects = np.concatenate(objects) > 0
        if not has_objects.any():
            raise UserError(f"{datasets[0].source} has no object to train on")
        repeats = np.ones(len(images))
        if cfg.DATALOADER.SAMPLER_TRAIN == "RepeatFactorTrainingSampler":
            repeats = _repeat_factors(datasets, cfg.DATALOADER.REPEAT_THRESHOLD)
        # An image whose objects are all unusable is no example of background.
        is_empty = np.concatenate(
            [np.bincount(d.image_index, minlength=len(d.image_ids)) == 0 for d in datasets]
        )
        kept = has_objects | (is_empty & (not cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS))
        files = [file for dataset in datasets for file in dataset.image_files]
        for line in tally("images left out, having no object to train on", ~kept, files.__getitem__):
            logger.info("%s", line)
        sizes = np.concatenate([dataset.image_sizes for dataset in datasets])[kept]
        self._images = np.array(images)[kept]
        self._repeats_so_far = repeats[kept].cumsum()
        self._is_wide = (sizes[:, 1] > sizes[:, 0]) & cfg.DATALOADER.ASPECT_RATIO_GROUPING
        self._epoch_size = int(self._repeats_so_far[-1])
        self._epoch_batches = -(-self._epoch_size // self._batch_size)
        self._latest_epoch = 0, self._draw_epoch(0)

    def _draw_epoch(self, epoch: int) -> NDArray[np.intp]:
        random = np.random.default_rng(derive_seed(self._seed, ORDER, epoch))
        # Evenly spaced picks round the fractional repeats, and keep every epoch the same length.
        picks = np.searchsorted(self._repeats_so_far, np.arange(self._epoch_size) + random.random(), "right")
        order = np.resize(random.permutation(picks), self._epoch_batches * self._batch_size)
        order = order[np.argsort(self._is_wide[order], kind="stable")]  # like shapes need less padding
        return random.permutation(order.reshape(-1, self._batch_size))

    def _members(self, iteration: int) -> list[list[int]]:
        epoch, position = divmod(iteration, self._epoch_batches)
        latest = self._latest_epoch  # read once, since the loader's thread may replace it
        if epoch != latest[0]:
            latest = self._latest_epoch = epoch, self._draw_epoch(epoch)
        return self._images[latest[1][position]].tolist()

    def files(self, iteration: int) -> list[str]:
        """The images of the whole batch."""
        return [self._datasets[which].image_files[index] for which, index in self._members(iteration)]

    def __getitem__(self, iteration: int) -> list[list[Sample]]:
        members = self._members(iteration)
        mapper = self._mappers[derive_seed(self._seed, SIZE, iteration) % len(self._mappers)]

        def sample(slot: int) -> Sample:
            which, index = members[slot]
            np.random.seed(derive_seed(self._seed, AUGMENTATION, iteration, slot))
            return mapper.from_dataset(self._datasets[which], index, self._usable[which])

        return [[sample(slot) for slot in slots] for slots in self.slots.tolist()]


class EvaluationBatches:
    """Every image once. Only images of one size share a batch, since padding changes detections."""

    def __init__(self, cfg: CfgNode, dataset: Dataset, *, with_targets: bool) -> None:
        self._dataset = dataset
        self._mapper = Mapper.for_testing(cfg)
        self._usable = usable_objects(dataset, cfg.MODEL.MASK_ON) if with_targets else None
        size_of = dataset.image_sizes.tolist().__getitem__
        self._members: list[list[int]] = []
        for _, group in itertools.groupby(sorted(range(len(dataset.image_ids)), key=size_of), key=size_of):
            alike = list(group)
            self._members += [alike[i : i + EVALUATION_BATCH] for i in range(0, len(alike), EVALUATION_BATCH)]

    def __len__(self) -> int:
        return len(self._members)

    def __getitem__(self, number: int) -> list[Sample]:
        return [self._mapper.from_dataset(self._dataset, i, self._usable) for i in self._members[number]]
