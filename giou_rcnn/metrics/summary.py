"""The named numbers of an evaluation, in the shape of Detectron2's results."""

from collections.abc import Mapping

from giou_rcnn.data.columns import Detections, GroundTruth
from giou_rcnn.metrics.ap import average_precision, average_recall, mean_over_classes
from giou_rcnn.metrics.matching import MatchRecord, match
from giou_rcnn.metrics.protocols import SIZES, THRESHOLD_PERCENTS

Results = dict[str, dict[str, float]]


def evaluate(
    truth: GroundTruth, detections: Detections, protocol: str | None = None, limit: int | None = None
) -> Results:
    """AP and AR in percent, table by table. The protocol and the limit default to what suits the data."""
    return summarize(match(truth, detections, protocol, limit))


def summarize(records: Mapping[str, MatchRecord]) -> Results:
    results = {table: _summarize_table(record) for table, record in records.items()}
    left_out = {what: float(count) for record in records.values() for what, count in record.left_out.items()}
    return results | {"protocol": protocol_entry(records)} | ({"left_out": left_out} if left_out else {})


def protocol_entry(records: Mapping[str, MatchRecord]) -> dict[str, float]:
    """The rules behind the records. Detectron2's hooks accept only numbers, so the name is a key."""
    record = next(iter(records.values()))
    limit = {} if record.limit is None else {"detection_limit": float(record.limit)}
    return {record.protocol.name: 1.0, **limit}


def _summarize_table(record: MatchRecord) -> dict[str, float]:
    per_class = average_precision(record)
    per_threshold = mean_over_classes(per_class)
    at_thresholds = {
        f"AP{percent}": ap for percent, ap in zip(THRESHOLD_PERCENTS, per_threshold, strict=True)
    }
    numbers = {"AP": per_threshold.mean(), "AP50": at_thresholds["AP50"], "AP75": at_thresholds["AP75"]}
    if not record.protocol.voc_matching:
        sizes = [size for size in SIZES if size != "all"]
        for size in sizes:
            numbers[f"AP{size[0]}"] = mean_over_classes(average_precision(record, size=size)).mean()
        for best in (1, min(10, record.limit or 10), record.limit):
            numbers[f"AR{best}"] = mean_over_classes(average_recall(record, best=best), axis=0)
        for size in sizes:
            numbers[f"AR{size[0]}"] = mean_over_classes(average_recall(record, size), axis=0)
    numbers |= at_thresholds
    numbers |= {f"AP-{name}": ap for name, ap in zip(record.class_names, per_class.mean(axis=1), strict=True)}
    return {name: float(value) for name, value in numbers.items()}
