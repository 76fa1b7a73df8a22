"""A study's report.html."""

import math
import shlex
from collections import Counter
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from statistics import fmean
from typing import Any

from giou_rcnn.data.messages import first_few
from giou_rcnn.engine.history import read_metrics
from giou_rcnn.files import atomic_write
from giou_rcnn.report.page import COLOURS, REPORT_FILE, render, without_folder
from giou_rcnn.study import charts
from giou_rcnn.study.examples import choose_examples
from giou_rcnn.study.findings import Findings
from giou_rcnn.study.plan import Plan
from giou_rcnn.study.planning import Study
from giou_rcnn.study.runs import Run
from giou_rcnn.study.scores import RESAMPLES, Scores
from giou_rcnn.study.table import cell_of, columns_of, interval_note


def write_report(study: Study, findings: Findings) -> Path:
    plan = study.plan
    colours = dict(zip((arm.name for arm in plan.arms), cycle(COLOURS)))
    page = render(
        Path(__file__).with_name("templates") / "study.html",
        cell_of=cell_of,
        columns_of=columns_of,
        interval_note=interval_note,
        plan=plan,
        model=plan.family.title(plan.settings),
        findings=findings,
        colours=colours,
        classes=first_few(plan.settings["GIOU.CLASS_NAMES"]),
        resamples=RESAMPLES,
        command=_command(plan),
        details=_details(study, findings, colours) if findings.scores else None,
    )
    path = study.output / REPORT_FILE
    with atomic_write(path) as stream:
        stream.write(page)
    return path


def _details(study: Study, findings: Findings, colours: charts.Colours) -> dict[str, Any]:
    """The charts, breakdowns and images, all of the set that the verdict rests on."""
    role, scores = list(findings.scores.items())[-1]
    by_seed = scores.headline.by_seed
    finished = [run for run in study.runs if run.seed in by_seed.get(run.arm.name, {})]
    curves, disjoint = _curves(finished, "fg_iou", 1), _curves(finished, "fg_disjoint", 100)
    [(seed, _)] = Counter(run.seed for run in finished).most_common(1)
    files = {run.arm.name: path for run in finished if run.seed == seed and (path := run.detections(role))}
    return {
        "role": role,
        "arms": list(by_seed),
        "ap_chart": charts.ap_against_threshold(scores, colours),
        "gain_chart": charts.gain_against_threshold(scores, colours),
        "seed_chart": charts.ap_by_seed(scores, colours),
        "training_chart": charts.training_curves(curves, colours, "Foreground IoU") if curves else None,
        "disjoint_chart": charts.training_curves(disjoint, colours, "Percent without overlap")
        if disjoint
        else None,
        "disjoint_shares": {
            arm: fmean(fmean(curve.values()) for curve in own) for arm, own in disjoint.items()
        },
        "breakdowns": [found for kind in ("class", "size") if (found := _breakdown(scores, kind))],
        "example_seed": seed,
        "examples": choose_examples(study.datasets[role], files),
    }


def _curves(runs: Sequence[Run], ending: str, scale: float) -> dict[str, list[charts.Curve]]:
    """By arm. Of a cascade, the last stage's. Stock's heads record none."""
    curves: dict[str, list[charts.Curve]] = {}
    for run in runs:
        curve = {
            int(row["iteration"]) + 1: scale * row[name]
            for row in read_metrics(run.folder.metrics)
            for name in sorted(row)
            if name.endswith(ending)
        }
        if curve:
            curves.setdefault(run.arm.name, []).append(curve)
    return curves


def _breakdown(scores: Scores, kind: str) -> dict[str, Any] | None:
    prefix = f"{kind}/"
    rows = {
        name.removeprefix(prefix): each for name, each in scores.measures.items() if name.startswith(prefix)
    }
    intervals = [cell_of(measure, arm).interval for measure in rows.values() for arm in measure.mean]
    ends = [abs(end) for each in filter(None, intervals) for end in (each.low, each.high)]
    reach = max(filter(math.isfinite, ends), default=0) or 1  # one scale for all of the table's bars
    return {"kind": kind, "rows": rows, "reach": reach} if rows else None


def _command(plan: Plan) -> str:
    data = [("--train", plan.train[0])] if len(plan.train) == 1 else []
    data += [(f"--{role}", labels) for role, labels in plan.scored_on.items()]
    lines = [
        ["giou-rcnn", "study", "--config-file", plan.config_file],
        [word for pair in data for word in pair],
        ["--losses", *(arm.name for arm in plan.arms), "--seeds", str(plan.seeds), "--output", "study"],
        *([["--num-gpus", str(plan.gpus_per_run)]] if plan.gpus_per_run > 1 else []),
        *([["DATASETS.TRAIN", str(tuple(map(without_folder, plan.train)))]] if len(plan.train) > 1 else []),
        *map(list, plan.overrides.items()),
    ]
    return " \\\n    ".join(shlex.join(map(without_folder, line)) for line in lines)
