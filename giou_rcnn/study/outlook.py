"""What it would take to settle a comparison whose interval includes zero."""

import math
from collections.abc import Sequence

from scipy.special import stdtrit

from giou_rcnn.study.intervals import ERROR_RATE, Interval
from giou_rcnn.study.runs import Outcome

_MOST_SEEDS, _MOST_TIMES_THE_IMAGES = 100, 100


def needed(interval: Interval, arms: int) -> tuple[int, float] | None:
    """The seeds, and the multiple of the images, at which the same difference and scatter would show."""
    room = abs(interval.difference)
    if not room or interval.seeds < 2 or math.isnan(interval.low):
        return None
    image_margin = min(interval.image_margin, room / math.sqrt(2))  # the seeds get at least half of the room
    times = (interval.image_margin / image_margin) ** 2 if image_margin else 1.0

    def spread(seeds: int) -> float:
        quantile = 1 - ERROR_RATE / math.comb(arms, 2) / 2
        return float(stdtrit((arms - 1) * (seeds - 1), quantile)) / math.sqrt(seeds)

    for seeds in range(interval.seeds, _MOST_SEEDS + 1):
        if math.hypot(interval.seed_margin * spread(seeds) / spread(interval.seeds), image_margin) < room:
            return (seeds, times) if times <= _MOST_TIMES_THE_IMAGES else None
    return None


def outlook(arm: str, other: str, interval: Interval, runs: Sequence[Outcome]) -> str:
    arms = len({run.arm for run in runs})
    if (need := needed(interval, arms)) is None:
        return (
            f"Settling {arm} against {other} would take over {_MOST_SEEDS} seeds or "
            f"{_MOST_TIMES_THE_IMAGES} times the images, if the difference is as small as it looks."
        )
    (seeds, times), steps = need, []
    if more := seeds - interval.seeds:
        seconds = [run.seconds for run in runs if run.seconds]
        minutes = more * arms * sum(seconds) / max(len(seconds), 1) / 60
        cost = f"{minutes / 60:.1f} hours" if minutes > 90 else f"{math.ceil(minutes)} minutes"
        steps.append(
            f"{more} more seed{'s' * (more > 1)}"
            + f" ({cost} of training, one run at a time)" * bool(seconds)
        )
    if times > 1:
        steps.append(f"{math.ceil(10 * times) / 10:g} times as many images to score on")
    return f"Settling {arm} against {other} would take about {' and '.join(steps)}, if the difference holds."
