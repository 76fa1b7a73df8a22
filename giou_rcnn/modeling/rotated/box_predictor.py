"""The output layers of Rotated R-CNN."""

from dataclasses import replace

import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor

from giou_rcnn.modeling.rcnn import box_predictor as upright
from giou_rcnn.modeling.rotated.boxes import upright_around
from giou_rcnn.modeling.rotated.nms import rotated_nms
from giou_rcnn.ops import RotatedOverlap

BOX_LOSS = replace(
    upright.BOX_LOSS,
    own_weights={
        name: upright.BOX_LOSS.own_weights[name] for name in ("smooth_l1", "iou", "giou", "iou+l1", "giou+l1")
    },
)

_MOST_CANDIDATES = 2000  # of one image, since NMS compares them all


class RotatedOutputLayers(upright.GIoUOutputLayers):
    """Its `box2box_transform` is a `RotatedCoding`, and its targets are (R, 5)."""

    box_loss, overlap_of = BOX_LOSS, RotatedOverlap
    deltas_per_box = 7

    def unit_target(self, unit_box: Tensor) -> Tensor:
        return torch.cat([unit_box[2:] / 2, unit_box[2:], unit_box[:1]])

    def target_deltas(self, proposal_boxes: Tensor, gt_boxes: Tensor) -> Tensor:
        return self.box2box_transform.get_deltas(proposal_boxes, gt_boxes)

    def inference(
        self, predictions: tuple[Tensor, Tensor], proposals: list[Instances]
    ) -> tuple[list[Instances], list[Tensor]]:
        """Detections have `pred_rotated_boxes`, and the upright ones around those as `pred_boxes`."""
        all_deltas = predictions[1].split([own.__len__() for own in proposals])  # `len` would not trace
        found = list(map(self._detections, self.predict_probs(predictions, proposals), all_deltas, proposals))
        return [detections for detections, _ in found], [rows for _, rows in found]

    def _detections(self, scores: Tensor, deltas: Tensor, proposals: Instances) -> tuple[Instances, Tensor]:
        passes = (scores[:, :-1] > self.test_score_thresh) & deltas.sum(1, keepdim=True).isfinite()
        rows, classes = passes.nonzero().unbind(1)
        scores, order = scores[rows, classes].sort(descending=True)
        order = order[: max(_MOST_CANDIDATES, 3 * self.test_topk_per_image)]
        rows, classes = rows[order], classes[order]
        regressors = self.bbox_pred.out_features // self.deltas_per_box
        own_deltas = deltas.reshape(-1, self.deltas_per_box)[rows * regressors + classes % regressors]
        boxes = self.box2box_transform.apply_deltas(own_deltas, proposals.proposal_boxes.tensor[rows])
        kept = rotated_nms(boxes, classes, self.test_nms_thresh)[: self.test_topk_per_image]
        detections = Instances(proposals.image_size)
        detections.get_fields().update(
            pred_boxes=Boxes(upright_around(boxes[kept])),
            pred_rotated_boxes=boxes[kept],
            scores=scores[kept],
            pred_classes=classes[kept],
        )
        return detections, rows[kept]
