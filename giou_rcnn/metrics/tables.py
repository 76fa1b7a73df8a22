"""Results and comparisons as text."""

import math
from collections.abc import Container, Mapping, Sequence
from itertools import groupby
from typing import Any

from giou_rcnn.metrics.bootstrap import Difference
from giou_rcnn.metrics.protocols import COCO_LIMIT, PROTOCOLS, THRESHOLD_PERCENTS

TABLE_TITLES = {
    "rbox": "Rotated IoU",
    "rbox_giou": "Rotated GIoU",
    "bbox": "IoU",
    "bbox_giou": "GIoU",
    "bbox_giou_paper": "GIoU (paper)",
    "segm": "Mask IoU",
}
_OTHER_THRESHOLDS = {f"AP{percent}" for percent in THRESHOLD_PERCENTS} - {"AP50", "AP75"}


def main_table(tables: Container[str]) -> str:
    """The one that a model is judged by."""
    return next((table for table in TABLE_TITLES if table in tables), "bbox")


def format_results(results: Mapping[str, Any], per_class: bool = True) -> str:
    """The tables of `evaluate` or of results.json, side by side, under a line that names the protocol."""
    tables = [table for table in TABLE_TITLES if table in results]
    if not tables:
        return "No scores: the data has no labels."
    names = [name for name in results[tables[0]] if name not in _OTHER_THRESHOLDS]
    rows = [["", *(TABLE_TITLES[table] for table in tables)]]
    for name in names:
        if per_class or not name.startswith("AP-"):
            rows.append([name, *(_percent(results[table][name]) for table in tables)])

    lines = [*_describe_protocol(results["protocol"]), *align_columns(rows, "<" + ">" * len(tables))]
    if any("-" in row[1:] for row in rows):
        lines.append("-: no objects of this size or class; left out of the means.")
    if counts := [
        f"{what.replace('_', ' ')} ({count:,.0f})" for what, count in results.get("left_out", {}).items()
    ]:
        lines.append(f"Left out: {', '.join(counts)}.")
    if "bbox_giou_paper" in tables:
        lines.append(
            "GIoU scores crowd regions by COCO's rule; GIoU (paper) subtracts the penalty there too."
        )
    return "\n".join(lines)


def format_differences(differences: Sequence[Difference], protocol: Mapping[str, float]) -> str:
    """What `compare` found, with a verdict per line. `protocol` is the results' "protocol" entry."""
    lines = _describe_protocol(protocol)
    for (run, baseline), group in groupby(differences, lambda found: (found.run, found.baseline)):
        rows = [["", "A", "B", "B - A", "95% interval", ""]]
        for found in group:
            winner = "B is better" if found.low > 0 else "A is better"
            rows.append(
                [
                    f"{found.metric} under {TABLE_TITLES[found.table]}",
                    _percent(found.baseline_score),
                    _percent(found.run_score),
                    f"{found.difference:+.2f}",
                    f"{found.low:+.2f} to {found.high:+.2f}",
                    winner if found.distinguishable else "cannot be told from zero",
                ]
            )
        lines += ["", f"A: {baseline}", f"B: {run}", *align_columns(rows, "<>>>><")]
    lines += ["", "The intervals cover the choice of test images, not the training seed."]
    if len({found.run for found in differences}) > 1:
        lines.append("Each holds on its own: among many, about 1 in 20 excludes zero by chance.")
    return "\n".join(lines)


def _describe_protocol(entry: Mapping[str, float]) -> list[str]:
    title = next(protocol.title for name, protocol in PROTOCOLS.items() if name in entry)
    lines = [f"Protocol: {title}. AP is the mean over thresholds 0.50:0.95, in percent."]
    if (limit := int(entry.get("detection_limit", COCO_LIMIT))) != COCO_LIMIT:
        change = "raised" if limit > COCO_LIMIT else "lowered"
        lines.append(f"The detection limit is {change} from COCO's {COCO_LIMIT} to {limit} an image.")
    return lines


def _percent(value: float | None) -> str:
    return "-" if value is None or math.isnan(value) else f"{value:.2f}"


def align_columns(rows: list[list[str]], sides: str) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "   ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths, strict=True)
        ).rstrip()
        for row in rows
    ]
