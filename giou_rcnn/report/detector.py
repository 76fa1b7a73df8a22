"""The report on one detector: of a run, or of `evaluate`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from giou_rcnn.data import Dataset
from giou_rcnn.errors import UserError
from giou_rcnn.metrics.diagnosis import Diagnosis
from giou_rcnn.metrics.protocols import PROTOCOLS
from giou_rcnn.metrics.tables import TABLE_TITLES, main_table
from giou_rcnn.report import charts, sentences
from giou_rcnn.report.page import COLOURS, TEMPLATES, render
from giou_rcnn.report.pictures import picture_of

Rows = Sequence[Mapping[str, float]]

_MATRIX_CLASSES = 25
_IMAGE_SIDE, _CROP_SIDE = 720, 280
# For each chart: its axis, its caption, and each curve's name with the ending of its key in metrics.json.
_TRAINING_CHARTS = (
    (
        "Loss",
        "If the loss is still falling at the end, longer training should help.",
        {"Training": "total_loss", "Validation": "validation/total_loss"},
    ),
    (
        "IoU",
        "How well the boxes fit their objects on the training images.",
        {"Foreground IoU": "fg_iou"},
    ),
    ("AP", "On the validation images.", {"AP": "{table}/AP", "AP50": "{table}/AP50"}),
)


def detector_report(
    subject: str,
    results: Mapping[str, Any],
    images: Dataset | None,
    history: Rows = (),
    notes: Sequence[str] = (),
) -> bytes:
    """`results` are one data set's, with their diagnosis. `history` has the rows of metrics.json."""
    diagnosis, table = results.get("diagnosis"), main_table(results)
    values: dict[str, Any] = {
        "sentences": ["There are no labelled objects to score it on."],
        "cautions": list(notes),
    }
    if diagnosis:
        curves = diagnosis["curves"]
        by_threshold = {name: (curves["threshold"], curves[name]) for name in ("precision", "recall", "f1")}
        values = {
            "sentences": sentences.verdict(results[table], diagnosis),
            "cautions": [*notes, *sentences.cautions(results)],
            "tables": {name: title for name, title in TABLE_TITLES.items() if name in results},
            "protocol": next(rules.title for name, rules in PROTOCOLS.items() if name in results["protocol"]),
            "threshold_chart": charts.lines(
                "Score threshold", "Percent", by_threshold, diagnosis["threshold"]
            ),
            "classes": sorted(diagnosis["classes"], key=lambda each: each["f1"] if each["objects"] else 101),
            "matrix": _matrix(diagnosis),
            "worst": [],
            "unlabelled": [],
        }
        try:
            values |= _pictures(diagnosis, images) if images else {}
        except UserError:  # the scores stand, though an image has gone since
            values["cautions"].append("There are no pictures, because an image could not be read.")
    return render(
        TEMPLATES / "detector.html",
        subject=subject,
        results=results,
        table=table,
        diagnosis=diagnosis,
        errors=sentences.ERRORS,
        colours=COLOURS,
        training=_training_charts(history, table),
        **values,
    )


def _pictures(diagnosis: Diagnosis, images: Dataset) -> dict[str, Any]:
    index = {image_id: place for place, image_id in enumerate(images.image_ids)}
    return {
        "worst": [
            (case, picture_of(images, index[case["image_id"]], _IMAGE_SIDE))
            for case in diagnosis["worst_images"]
        ],
        "unlabelled": [
            (case, picture_of(images, index[case["image_id"]], _CROP_SIDE, case["detections"][0]["rbox"]))
            for case in diagnosis["unlabelled"]
        ],
    }


def _matrix(diagnosis: Diagnosis) -> dict[str, Any]:
    entries = [(each["labelled"], each["detected"], each["count"]) for each in diagnosis["confusion"]]
    errors: Counter[str] = Counter()
    for labelled, detected, count in entries:
        errors.update(
            {name: count * (labelled != detected) for name in (labelled, detected) if name is not None}
        )
    worst = dict(errors.most_common(_MATRIX_CLASSES))
    shown = [each["name"] for each in diagnosis["classes"] if each["name"] in worst]
    names = [*shown, *["Other classes"] * (len(errors) > len(shown)), "Nothing"]
    places = {name: place for place, name in enumerate(shown)} | {None: len(names) - 1}
    cells: Counter[tuple[int, int]] = Counter()
    totals: Counter[int] = Counter()
    for labelled, detected, count in entries:
        row = places.get(labelled, len(shown))
        cells[row, places.get(detected, len(shown))] += count
        totals[row] += count
    return {
        "names": names,
        "cells": [(row, column, count, count / totals[row]) for (row, column), count in cells.items()],
        "left_out": len(errors) - len(shown),
    }


def _training_charts(history: Rows, table: str) -> list[tuple[list[str], str, str]]:
    keys = list(dict.fromkeys(key for row in history for key in row))
    found: list[tuple[list[str], str, str]] = []
    for axis, caption, endings in _TRAINING_CHARTS:
        curves = {}
        for name, ending in endings.items():
            key = next((key for key in keys if f"/{key}".endswith(f"/{ending.format(table=table)}")), None)
            if len(rows := [row for row in history if key in row]) > 1:
                curves[name] = [row["iteration"] + 1 for row in rows], [row[str(key)] for row in rows]
        if curves:
            found.append((list(curves), charts.lines("Training step", axis, curves), caption))
    return found
