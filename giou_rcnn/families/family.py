"""What a family of detectors must say about itself."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import detection_utils
from detectron2.data import transforms as T
from detectron2.modeling import detector_postprocess
from detectron2.structures import Instances

from giou_rcnn.modeling.box_loss import BoxLoss


class Family(ABC):
    """Its model, with the losses, is in `modeling/`. The defaults here suit upright boxes.

    Like `GeneralizedRCNN`, the model needs `inference(samples, do_postprocess=False)`. One of its modules
    holds the minimum score as `test_score_thresh`, and its box loss calls `log_overlaps`.
    """

    name: str
    architecture: str  # its MODEL.META_ARCHITECTURE
    box_loss: BoxLoss
    diverged_loss: float  # past this the weights are ruined, though still finite
    sgd_rate_per_image: float  # for fine-tuning, times the batch
    is_rotated = False  # then annotations have `corners`, and detections `pred_rotated_boxes`

    # Config keys.
    num_classes: str
    min_score: str
    own_settings: tuple[str, ...]  # prefixes of its own keys, which a family that does not list them refuses

    @abstractmethod
    def recipe(self, with_masks: bool) -> str:
        """The name of its config in finetune/ and in quick_schedules/."""

    @abstractmethod
    def add_defaults(self, cfg: CfgNode) -> None:
        """Add its options to Detectron2's."""

    @abstractmethod
    def augmentations(self, cfg: CfgNode) -> list[list[T.Augmentation]]:
        """Lists of training augmentations. All the images of a batch go through the same list."""

    def targets(
        self, annotations: list[dict[str, Any]], size: tuple[int, ...], mask_format: str
    ) -> Instances:
        """What the model learns from one image's augmented annotations."""
        return detection_utils.annotations_to_instances(annotations, size, mask_format)

    def decode(self, found: Instances, height: int, width: int) -> Instances:
        """The model's detections, in the pixels of the original image."""
        return detector_postprocess(found, height, width)

    def allow_detections(self, cfg: CfgNode, count: int) -> None:
        cfg.TEST.DETECTIONS_PER_IMAGE = count

    def refusal(self, cfg: CfgNode) -> str | None:
        """Why these settings cannot work, if building the model would not say so."""
        return None

    def study_losses(self) -> dict[str, dict[str, Any]]:
        """The words that `study --losses` takes, and the settings that each stands for."""
        return {name: {self.box_loss.key: name} for name in self.box_loss.own_weights}

    def title(self, settings: Mapping[str, Any]) -> str:
        return self.name
