"""What a diagnosis comes to, in plain words."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from giou_rcnn.data.messages import first_few
from giou_rcnn.metrics.diagnosis import Diagnosis

_FEW_OBJECTS = 100
_ALREADY_CUT = 0.1


class Error(NamedTuple):
    name: str
    meaning: str
    advice: str


ERRORS = {
    "class": Error(
        "Wrong class",
        "The box fits an object of another class.",
        "Check that the confused classes are labelled consistently, and add examples of them.",
    ),
    "location": Error(
        "Poor location",
        "The class is right, but the box overlaps its object by only 0.1 to 0.5.",
        "Longer training, larger images or another box loss may help.",
    ),
    "both": Error(
        "Class and location",
        "The box overlaps an object of another class, and only loosely.",
        "Longer training may help.",
    ),
    "duplicate": Error(
        "Duplicate",
        "A better detection has found this object already.",
        "A lower NMS threshold may help.",
    ),
    "background": Error(
        "Background",
        "No label is near the box.",
        "Look for missing labels below, and add images of whatever it mistakes for an object.",
    ),
    "miss": Error(
        "Missed object",
        "No detection comes near the object, at any score.",
        "More examples may help, or larger images if the objects are small.",
    ),
}


def verdict(scores: Mapping[str, float], diagnosis: Diagnosis) -> list[str]:
    """How good the detector is, which threshold to use, and what costs it most."""
    if diagnosis["best_threshold"] is None:
        return ["No detection is right, at any score.", "Check the labels, or train for longer."]
    lost = diagnosis["ap50_lost"]
    worst, slack = max(lost, key=lost.__getitem__), scores["AP50"] - scores["AP"]
    sentences = [
        f"It finds {diagnosis['recall']:.0f}% of the objects, and {diagnosis['precision']:.0f}% of its "
        "detections are right.",
        f"That is with a score threshold of {diagnosis['threshold']:.4g}, which is the one to use: it gives "
        f"the best F1, {diagnosis['f1']:.0f}%. Over all thresholds, AP is {scores['AP']:.1f} and AP50 is "
        f"{scores['AP50']:.1f}.",
    ]
    if lost[worst] >= 0.05:
        sentences.append(
            f'The costliest kind of error is "{ERRORS[worst].name.lower()}", which takes {lost[worst]:.1f} '
            f"points of AP50. {ERRORS[worst].advice}"
        )
    return [
        *sentences,
        f"Its right boxes overlap their objects by an IoU of {diagnosis['mean_iou'] / 100:.2f} on average. A "
        f"box loss can win back at most the {slack:.1f} points between AP and AP50, and the "
        f"{lost['location']:.1f} that poor location takes.",
    ]


def cautions(results: Mapping[str, Any]) -> list[str]:
    objects = sum(each["objects"] for each in results["diagnosis"]["classes"])
    lines = [
        f"Left out: {what.replace('_', ' ')} ({count:,.0f})."
        for what, count in results.get("left_out", {}).items()
    ]
    classes = results["diagnosis"]["classes"]
    if silenced := [
        each["name"] for each in classes if each["best_threshold"] is not None and not each["recall"]
    ]:
        lines.append(f"These classes are found only at a lower threshold: {first_few(silenced)}.")
    if (lowest := results["diagnosis"]["curves"]["threshold"][0]) > _ALREADY_CUT:
        lines.append(
            f"No detection scores under {lowest:.4g}. If lower ones were dropped, AP is too low and a lower "
            "threshold may be better: score all detections above 0.05."
        )
    if objects < _FEW_OBJECTS:
        lines.append(f"These figures rest on only {objects} labelled object(s), so they are rough.")
    return lines
