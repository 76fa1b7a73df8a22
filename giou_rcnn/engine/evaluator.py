"""AP under IoU and GIoU, as one of Detectron2's evaluators."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from detectron2.evaluation import DatasetEvaluator
from detectron2.structures import Instances
from detectron2.utils import comm
from numpy.typing import NDArray

from giou_rcnn.data.class_files import folder_for, write_class_files
from giou_rcnn.data.columns import check_columns
from giou_rcnn.data.dataset import Dataset
from giou_rcnn.data.detections import write_coco_results
from giou_rcnn.data.masks import encode_mask
from giou_rcnn.data.rotation import extents_of
from giou_rcnn.errors import UserError
from giou_rcnn.loading.catalog import load_dataset
from giou_rcnn.metrics import Detections, evaluate
from giou_rcnn.metrics.arrays import corners_to_boxes
from giou_rcnn.metrics.protocols import choose_protocol
from giou_rcnn.modeling.rcnn.box_masks import BoxMasks


class _Prediction(NamedTuple):
    classes: NDArray[np.int64]
    scores: NDArray[np.float64]
    boxes: NDArray[np.float64]
    masks: list[dict[str, Any]] | None
    rotated_boxes: NDArray[np.float64] | None


class GIoUEvaluator(DatasetEvaluator):
    """Scores boxes under IoU and GIoU, and masks under IoU. It logs nothing: print `format_results`.

    Args:
        dataset: a `Dataset`, or a name in Detectron2's DatasetCatalog. Predicted classes index its classes.
        output_dir: receives detections.json and, for VOC or DOTA data, comp4/ or task1/.
        protocol: "coco", "voc07" or "voc"; by default the data's own.
        limit: of detections per image and class; by default `detection_limit` under COCO's protocol.
        distributed: gather every process's predictions, and score them on the main one.
    """

    def __init__(
        self,
        dataset: Dataset | str,
        output_dir: str | Path | None = None,
        *,
        protocol: str | None = None,
        limit: int | None = None,
        distributed: bool = True,
    ) -> None:
        if isinstance(dataset, str):
            dataset = load_dataset(dataset)
        self._dataset = dataset
        self._output_dir = None if output_dir is None else Path(output_dir)
        self._protocol = choose_protocol(dataset, protocol).name  # a misspelling fails before inference
        self._limit = limit
        self._distributed = distributed
        self._image_index = {image_id: index for index, image_id in enumerate(dataset.image_ids)}
        self.reset()

    def reset(self) -> None:
        self._predictions: dict[int, _Prediction] = {}

    def process(self, inputs: list[dict[str, Any]], outputs: list[dict[str, Any]]) -> None:
        for image, output in zip(inputs, outputs, strict=True):
            if image["image_id"] not in self._image_index:
                raise UserError(f"image {image['image_id']!r} is not in {self._dataset.source}")
            self._predictions[self._image_index[image["image_id"]]] = _to_arrays(
                output["instances"].to("cpu")
            )

    def evaluate(self) -> dict[str, dict[str, float]]:
        """The tables in percent; empty on the other processes, and for data without labels."""
        detections = self.collect()
        if detections is None or not self._dataset.labelled:
            return {}
        return evaluate(self._dataset, detections, self._protocol, self._limit)

    def collect(self) -> Detections | None:
        """Gather and save the detections. Only the main process gets them."""
        shares = comm.gather(self._predictions, dst=0) if self._distributed else [self._predictions]
        if self._distributed and not comm.is_main_process():
            return None
        # Keyed by image, since samplers repeat images to give each process as many.
        detections = _join({image: found for share in shares for image, found in share.items()})
        check_columns(detections, self._dataset)
        if self._output_dir is not None:
            write_coco_results(self._output_dir / "detections.json", detections, self._dataset)
            if folder := folder_for(self._dataset, detections.rotated_boxes is not None):
                write_class_files(self._output_dir / folder, detections, self._dataset)
        return detections


def _to_arrays(instances: Instances) -> _Prediction:
    masks = None
    if isinstance(small := instances.get_fields().get("pred_masks"), BoxMasks):
        masks = [patch.encoded(*small.size) for patch in small]
    elif instances.has("pred_masks"):
        masks = [encode_mask(mask) for mask in instances.pred_masks.numpy()]
    rotated = instances.get_fields().get("pred_rotated_boxes")
    return _Prediction(
        instances.pred_classes.numpy().astype(np.int64),
        instances.scores.detach().double().numpy().copy(),
        corners_to_boxes(instances.pred_boxes.tensor.detach().numpy()),
        masks,
        None if rotated is None else rotated.detach().double().numpy().copy(),
    )


def _join(predictions: dict[int, _Prediction]) -> Detections:
    images = sorted(predictions)
    ordered = [predictions[image] for image in images]
    has_masks = any(found.masks is not None for found in ordered)
    rotated = [found.rotated_boxes for found in ordered if found.rotated_boxes is not None]
    rotated_boxes = np.concatenate(rotated) if rotated else None
    boxes = np.concatenate([np.empty((0, 4)), *(found.boxes for found in ordered)])
    return Detections(
        image_index=np.repeat(np.array(images, np.int64), [len(found.scores) for found in ordered]),
        class_index=np.concatenate([np.empty(0, np.int64), *(found.classes for found in ordered)]),
        scores=np.concatenate([np.empty(0), *(found.scores for found in ordered)]),
        boxes=boxes if rotated_boxes is None else extents_of(rotated_boxes),
        rotated_boxes=rotated_boxes,
        masks=[mask for found in ordered for mask in found.masks or []] if has_masks else None,
    )
