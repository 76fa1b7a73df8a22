"""report.html: one file that needs no network, and names no folder of the machine that made it."""

import math
import shlex
from collections import Counter
from itertools import cycle
from pathlib import Path
from typing import Any

import jinja2

from giou_rcnn.data.messages import first_few
from giou_rcnn.engine.history import read_metrics
from giou_rcnn.files import atomic_write
from giou_rcnn.study import charts
from giou_rcnn.study.examples import choose_examples
from giou_rcnn.study.findings import Findings
from giou_rcnn.study.plan import REPORT_FILE, Plan
from giou_rcnn.study.planning import Study
from giou_rcnn.study.runs import Run
from giou_rcnn.study.scores import RESAMPLES, Scores
from giou_rcnn.study.table import cell_of, columns_of, interval_note

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#7a5195", "#8c8c00")


def write_report(study: Study, findings: Findings) -> Path:
    plan = study.plan
    colours = dict(zip((arm.name for arm in plan.arms), cycle(_COLOURS)))
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(cell_of=cell_of, columns_of=columns_of, interval_note=interval_note)
    environment.filters["without_folder"] = _without_folder
    environment.filters["with_data_folder"] = _with_data_folder
    page = environment.get_template("report.html").render(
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
        stream.write(page.encode(errors="replace"))  # a file's name need not be Unicode
    return path


def _details(study: Study, findings: Findings, colours: charts.Colours) -> dict[str, Any]:
    """The charts, breakdowns and images, all of the set that the verdict rests on."""
    role, scores = list(findings.scores.items())[-1]
    by_seed = scores.headline.by_seed
    finished = [run for run in study.runs if run.seed in by_seed.get(run.arm.name, {})]
    curves: dict[str, list[charts.Curve]] = {}
    for run in finished:
        if curve := _foreground_iou(run):
            curves.setdefault(run.arm.name, []).append(curve)
    [(seed, _)] = Counter(run.seed for run in finished).most_common(1)
    files = {run.arm.name: path for run in finished if run.seed == seed and (path := run.detections(role))}
    return {
        "role": role,
        "arms": list(by_seed),
        "ap_chart": charts.ap_against_threshold(scores, colours),
        "gain_chart": charts.gain_against_threshold(scores, colours),
        "seed_chart": charts.ap_by_seed(scores, colours),
        "training_chart": charts.training_curves(curves, colours) if curves else None,
        "breakdowns": [found for kind in ("class", "size") if (found := _breakdown(scores, kind))],
        "example_seed": seed,
        "examples": choose_examples(study.datasets[role], files),
    }


def _foreground_iou(run: Run) -> charts.Curve:
    """Of a cascade, the last stage's. Stock's heads record none."""
    return {
        int(row["iteration"]) + 1: row[name]
        for row in read_metrics(run.folder.metrics)
        for name in sorted(row)
        if name.endswith("fg_iou")
    }


def _breakdown(scores: Scores, kind: str) -> dict[str, Any] | None:
    prefix = f"{kind}/"
    rows = {
        name.removeprefix(prefix): each for name, each in scores.measures.items() if name.startswith(prefix)
    }
    intervals = [cell_of(measure, arm).interval for measure in rows.values() for arm in measure.mean]
    ends = [abs(end) for each in filter(None, intervals) for end in (each.low, each.high)]
    reach = max(filter(math.isfinite, ends), default=0) or 1  # one scale for all of the table's bars
    return {"kind": kind, "rows": rows, "reach": reach} if rows else None


def _without_folder(value: str) -> str:
    return Path(value).name if Path(value).is_absolute() else value


def _with_data_folder(labels: str) -> str:
    """`train.json` alone tells a colleague little, and a whole path tells them too much."""
    path = Path(labels)
    generic = ("annotations", "imagesets", "main", "train", "")
    folder = next((parent.name for parent in path.parents if parent.name.lower() not in generic), None)
    return f"{folder} ({path.name})" if folder else path.name


def _command(plan: Plan) -> str:
    data = [("--train", plan.train[0])] if len(plan.train) == 1 else []
    data += [(f"--{role}", labels) for role, labels in plan.scored_on.items()]
    lines = [
        ["giou-rcnn", "study", "--config-file", plan.config_file],
        [word for pair in data for word in pair],
        ["--losses", *(arm.name for arm in plan.arms), "--seeds", str(plan.seeds), "--output", "study"],
        *([["--num-gpus", str(plan.gpus_per_run)]] if plan.gpus_per_run > 1 else []),
        *([["DATASETS.TRAIN", str(tuple(map(_without_folder, plan.train)))]] if len(plan.train) > 1 else []),
        *map(list, plan.overrides.items()),
    ]
    return " \\\n    ".join(shlex.join(map(_without_folder, line)) for line in lines)
