"""AP under IoU and GIoU, by COCO's rules or VOC's, and its uncertainty. Nothing here imports torch."""

from giou_rcnn.data.columns import Detections, GroundTruth
from giou_rcnn.metrics.ap import average_precision, mean_over_classes
from giou_rcnn.metrics.arrays import evaluate_arrays, from_arrays
from giou_rcnn.metrics.bootstrap import Difference, compare, interval, resample_images
from giou_rcnn.metrics.matching import MatchRecord, match
from giou_rcnn.metrics.protocols import PROTOCOLS, SIZES, Protocol, detection_limit
from giou_rcnn.metrics.summary import evaluate, summarize
from giou_rcnn.metrics.tables import format_differences, format_results
