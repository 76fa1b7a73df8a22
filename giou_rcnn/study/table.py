"""The paper's table, as cells for the report and as text for the terminal."""

import math
from dataclasses import dataclass

from giou_rcnn.metrics.tables import TABLE_TITLES, align_columns
from giou_rcnn.study.findings import Findings
from giou_rcnn.study.intervals import Interval
from giou_rcnn.study.scores import LOCALISATION, Measure, Scores


@dataclass(frozen=True)
class Cell:
    """An arm's score, and how it stands to the baseline's. What is not known is empty."""

    score: str
    relative: str = ""
    difference: str = ""
    ends: str = ""
    interval: Interval | None = None


def columns_of(scores: Scores) -> dict[str, Measure]:
    keys = [
        (table, metric)
        for metric in ("AP", "AP75")
        for table in TABLE_TITLES
        if table.startswith((scores.table, "segm"))
    ]
    keys.sort(key=lambda key: key[0] == "segm")
    columns = {
        f"{metric}, {TABLE_TITLES[table]}": scores.measures[f"{table}/{metric}"]
        for table, metric in keys
        if f"{table}/{metric}" in scores.measures
    }
    return columns | ({"Mean IoU": scores.measures[LOCALISATION]} if LOCALISATION in scores.measures else {})


def cell_of(measure: Measure, arm: str) -> Cell:
    baseline, score = next(iter(measure.mean)), f"{measure.mean[arm]:.2f}"
    if (interval := measure.between(arm, baseline)) is None:
        return Cell(score)
    shared = [value for seed, value in measure.by_seed[baseline].items() if seed in measure.by_seed[arm]]
    base = sum(shared) / len(shared)
    return Cell(
        score,
        relative=f"{interval.difference / base:+.1%}" if base else "",
        difference=f"{interval.difference:+.2f}",
        ends="" if math.isnan(interval.low) else f"{interval.low:+.2f} to {interval.high:+.2f}",
        interval=interval,
    )


def interval_note(scores: Scores) -> str:
    differences = scores.headline.differences
    seeds = {interval.seeds for others in differences.values() for interval in others.values()}
    if seeds == {1}:
        return "The 95% intervals cover the choice of images only, not the seed."
    exception = " Where two losses share one seed, they cover only the images." * (1 in seeds)
    return f"The 95% intervals cover both seeds and images, and allow for the number of losses.{exception}"


def format_findings(findings: Findings) -> str:
    lines = []
    for role, scores in findings.scores.items():
        lines += [f"On {role}: {scores.images} images, {scores.protocol} rules.", *_format_table(scores), ""]
    if "val" in findings.scores:
        lines += [interval_note(findings.scores["val"]), ""]
    verdict = findings.verdict
    lines += [
        verdict.headline,
        *(f"  {line}" for line in verdict.comparisons),
        *verdict.localisation,
        *verdict.cautions,
    ]
    return "\n".join(lines)


def _format_table(scores: Scores) -> list[str]:
    columns = columns_of(scores)
    rows = [["", *columns]]
    for arm, seeds in scores.headline.by_seed.items():
        cells = [cell_of(measure, arm) for measure in columns.values()]
        rows.append([f"{arm} ({len(seeds)} seed{'s' * (len(seeds) > 1)})", *(cell.score for cell in cells)])
        if cells[0].interval:
            rows.append(["  relative improvement", *(cell.relative or "-" for cell in cells)])
            rows.append(["  difference", *(cell.difference for cell in cells)])
            rows.append(["  95% interval", *(cell.ends for cell in cells)])
    return align_columns(rows, "<" + ">" * len(columns))
