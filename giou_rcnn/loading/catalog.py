"""From the names and paths in `DATASETS` to checked data sets."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog

from giou_rcnn.data import Dataset, from_records, read_dataset
from giou_rcnn.data.class_choice import with_chosen_classes
from giou_rcnn.data.ids import IdIndex
from giou_rcnn.data.messages import first_few
from giou_rcnn.errors import UserError


def is_registered(name: str) -> bool:
    return name in DatasetCatalog


def is_official(name: str) -> bool:
    return is_registered(name) and name.startswith(("coco_20", "voc_20"))


def load_dataset(name: str, images: str = "", classes: str = "") -> Dataset:
    """A data set by its name in Detectron2's catalog, or by the path of its labels."""
    return with_chosen_classes(_load(name, images), classes)


def _load(name: str, images: str) -> Dataset:
    folder = Path(images) if images else None
    if not is_registered(name):
        return read_dataset(Path(name), folder)

    # Where the catalog names the files, our readers take them, with their checks and VOC's `difficult`.
    metadata = MetadataCatalog.get(name)
    if metadata.get("evaluator_type") == "pascal_voc" or (metadata.get("dirname") and metadata.get("split")):
        labels = Path(metadata.dirname, "ImageSets", "Main", f"{metadata.split}.txt")
    elif (
        metadata.get("json_file") and metadata.get("image_root") and metadata.get("evaluator_type") == "coco"
    ):
        labels, folder = Path(metadata.json_file), folder or Path(metadata.image_root)
    else:
        records = DatasetCatalog.get(name)
        if not metadata.get("thing_classes"):
            raise UserError(f"{name} has no class names: set MetadataCatalog.get({name!r}).thing_classes")
        return from_records(records, metadata.thing_classes, source=name)
    if not labels.is_file():
        raise UserError(
            f"{name} needs {labels}, which is missing. Set DETECTRON2_DATASETS to the folder that holds "
            "coco/ or VOC2007/, or name your own data with --train and --val."
        )
    dataset = read_dataset(labels, folder)
    if dataset.format.startswith("VOC"):
        return dataset.with_classes(metadata.get("thing_classes") or dataset.class_names)
    if not metadata.get("thing_dataset_id_to_contiguous_id"):
        DatasetCatalog.get(name)  # Detectron2 numbers the classes as it loads them
    numbers = metadata.get("thing_dataset_id_to_contiguous_id")
    return _numbered_as(dataset, numbers, metadata.thing_classes) if numbers else dataset


def _numbered_as(dataset: Dataset, numbers: Mapping[Any, int], names: Sequence[str]) -> Dataset:
    """As a model that Detectron2 trained on it does, placeholder categories included."""
    ids, own = sorted(numbers, key=numbers.__getitem__), set(dataset.category_ids)
    renumbered = IdIndex(numbers.items()).positions(dataset.category_ids)[dataset.class_index]
    if len(ids) != len(names) or (renumbered < 0).any():
        raise UserError(f"{dataset.source}: its categories are not the registered ones, {first_few(names)}")
    distinct = [
        name if each in own or names.count(name) == 1 else f"{name} ({each})"
        for each, name in zip(ids, names, strict=True)
    ]
    return replace(dataset, class_names=distinct, category_ids=ids, class_index=renumbered)
