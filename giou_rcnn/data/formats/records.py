"""Read Detectron2's dataset dicts, as a registered data set returns them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

import msgspec
import numpy as np

from giou_rcnn.data.checks import checked
from giou_rcnn.data.columns import Id
from giou_rcnn.data.dataset import Dataset
from giou_rcnn.data.formats import coco
from giou_rcnn.data.masks import encode_mask
from giou_rcnn.errors import UserError

_XYXY, _XYWH = 0, 1  # BoxMode.XYXY_ABS and XYWH_ABS


def from_records(
    records: Iterable[Mapping[str, Any]],
    class_names: Sequence[str],
    *,
    source: str | Path = "records",
    category_ids: Sequence[Id] | None = None,
    check_images: bool = True,
) -> Dataset:
    """Check dataset dicts as `read_dataset` checks a file.

    A record's `category_id` indexes `class_names`. `category_ids` are what saved detections call the
    classes, by default those indices. `source` names the data set in messages.
    """
    images, annotations = [], []
    for index, record in enumerate(records):
        try:
            image_id = record.get("image_id", index)
            size = {side: record.get(side) for side in ("height", "width")}
            images.append(_convert({"id": image_id, "file_name": record["file_name"], **size}, coco.Image))
            for number, each in enumerate(record.get("annotations") or ()):
                annotations.append(_convert(_as_coco(each, number, image_id), coco.Annotation))
        except KeyError as error:
            raise UserError(f"{source}: record {index} lacks {error}.") from None
        except (ValueError, TypeError, AttributeError) as error:
            raise UserError(f"{source}: record {index}: {error}") from None
    categories = [coco.Category(index, name) for index, name in enumerate(class_names)]
    raw = coco.from_lists(Path(source), images, annotations, categories, [Path()])
    dataset = checked(raw, None, check_images)
    return dataset if category_ids is None else replace(dataset, category_ids=list(category_ids))


def _as_coco(annotation: Mapping[str, Any], number: int, image_id: Any) -> dict[str, Any]:
    box, mode = [float(value) for value in annotation["bbox"]], int(annotation["bbox_mode"])
    if mode not in (_XYXY, _XYWH):
        raise ValueError(f"bbox_mode {mode} is not supported; use BoxMode.XYXY_ABS or XYWH_ABS.")
    if mode == _XYXY and len(box) == 4:
        box[2:] = box[2] - box[0], box[3] - box[1]
    mask = annotation.get("segmentation")
    if isinstance(mask, np.ndarray) and mask.ndim == 2:
        mask = encode_mask(mask)
    if isinstance(mask, Mapping) and isinstance(mask["counts"], bytes):
        mask = {**mask, "counts": mask["counts"].decode()}
    return {
        "id": number,
        "image_id": image_id,
        "category_id": annotation["category_id"],
        "bbox": box,
        "area": annotation.get("area"),
        "iscrowd": annotation.get("iscrowd"),
        "ignore": annotation.get("ignore"),
        "segmentation": mask,
    }


def _convert(fields: dict[str, Any], struct: Any) -> Any:
    """Through JSON, so that records meet the same schema as files."""
    return msgspec.json.decode(msgspec.json.encode(fields, enc_hook=_plain), type=struct, strict=False)


def _plain(value: Any) -> Any:
    return str(value) if isinstance(value, PurePath) else value.tolist()
