"""What a study found, in plain words."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

from giou_rcnn.study.intervals import Interval, erratic_arms
from giou_rcnn.study.outlook import outlook
from giou_rcnn.study.runs import Outcome
from giou_rcnn.study.scores import Measure

_LEARNT_NOTHING = 1.0  # points of AP


@dataclass(frozen=True)
class Verdict:
    headline: str
    comparisons: list[str]
    cautions: list[str]
    localisation: list[str]


def judge(runs: Sequence[Outcome], ap: Mapping[str, Measure], fit: Measure | None = None) -> Verdict:
    """`ap` is AP under IoU on "val", and perhaps on "test", which then decides. The baseline comes first.

    `fit` is the boxes' mean IoU on the set that decides. It is reported beside AP, and decides nothing.
    """
    arms = list(dict.fromkeys(run.arm for run in runs))
    cautions = list(_missing_runs(runs, arms))
    final = ap.get("test") or ap.get("val")
    if final is None or not final.differences:
        headline, comparisons = "No comparison: no two losses have finished with the same seed.", []
    else:
        baseline, *rivals = final.mean
        if baseline != arms[0]:
            cautions.append(f"{arms[0]} has no finished run, so {baseline} stands in as the baseline.")
        pairs = [(arm, baseline) for arm in rivals]
        ranked = sorted(rivals, key=ap["val"].mean.__getitem__, reverse=True)
        pairs += combinations(ranked, 2)
        found = {
            (arm, other): interval
            for arm, other in pairs
            if (interval := final.between(arm, other))
            and (other == baseline or arm == ranked[0] or interval.measurable)
        }
        headline = _headline(found, baseline)
        comparisons = [_comparison(*pair, interval) for pair, interval in found.items()]
        cautions += _limits(ap, final, list(found.values()))
        if unsettled := [
            pair for pair, interval in found.items() if interval.seeds > 1 and not interval.measurable
        ]:
            nearest = max(unsettled, key=lambda pair: abs(found[pair].difference))
            cautions.append(outlook(*nearest, found[nearest], runs))
        if erratic := erratic_arms({arm: seeds.values() for arm, seeds in final.by_seed.items()}):
            headline += f" The scores of {_listed(erratic)} swing widely from seed to seed."
    if diverged := list(dict.fromkeys(run.arm for run in runs if run.status == "diverged")):
        headline = f"{_listed(diverged)} diverged. Of the runs that did not: {headline}"
    if any(run.status == "unfinished" for run in runs):
        headline = f"Unfinished study. So far: {headline}"
    return Verdict(headline, comparisons, cautions, list(_localisation(fit)) if fit else [])


def _localisation(fit: Measure) -> Iterator[str]:
    baseline, *rivals = fit.mean
    for arm in rivals:
        if (interval := fit.between(arm, baseline)) and interval.seeds > 1:
            word = (
                ("tighter" if interval.difference > 0 else "looser")
                if interval.measurable
                else "not measurably tighter or looser"
            )
            yield (
                f"The boxes of {arm} are {word} than those of {baseline}: {interval.difference:+.2f} points "
                f"of mean IoU ({interval.low:+.2f} to {interval.high:+.2f})."
            )


def _headline(found: Mapping[tuple[str, str], Interval], baseline: str) -> str:
    if all(interval.seeds == 1 for interval in found.values()):
        return "One seed cannot tell whether the losses differ."
    clear = {pair: interval for pair, interval in found.items() if interval.measurable}
    if not clear:
        return "No measurable difference between the losses."
    signs = {arm: interval.difference > 0 for (arm, other), interval in clear.items() if other == baseline}
    clauses = []
    for better, word in ((True, "better"), (False, "worse")):
        if names := [arm for arm in signs if signs[arm] == better]:
            clauses.append(f"{_listed(names)} {'is' if len(names) == 1 else 'are'} {word} than {baseline}")
    return "; ".join(clauses) + "." if clauses else f"No measurable difference from {baseline}."


def _comparison(arm: str, other: str, interval: Interval) -> str:
    numbers = f"{interval.difference:+.2f} AP ({interval.low:+.2f} to {interval.high:+.2f})"
    if interval.seeds == 1:
        return f"{arm} against {other}: {numbers} with one seed; another seed may reverse it."
    if not interval.measurable:
        return f"{arm} against {other}: no measurable difference, {numbers}."
    return f"{arm} is {'better' if interval.difference > 0 else 'worse'} than {other}: {numbers}."


def _missing_runs(runs: Sequence[Outcome], arms: Sequence[str]) -> Iterator[str]:
    if unfinished := sum(run.status == "unfinished" for run in runs):
        yield f"{unfinished} of {len(runs)} runs are unfinished and left out, so the figures will change."
    for arm in arms:
        statuses = [run.status for run in runs if run.arm == arm]
        if diverged := statuses.count("diverged"):
            flattered = " Its scores leave those out, which flatters it." * ("finished" in statuses)
            yield f"{arm} diverged in {diverged} of {len(statuses)} runs.{flattered}"


def _limits(ap: Mapping[str, Measure], final: Measure, intervals: Sequence[Interval]) -> Iterator[str]:
    if max(final.mean.values()) < _LEARNT_NOTHING:
        yield f"No loss reaches {_LEARNT_NOTHING:g} AP: the models have learnt next to nothing."
    if any(interval.seeds == 1 for interval in intervals):
        yield (
            "With one seed, it is unknown how much a score changes when the same loss is trained again. "
            "Such an interval covers only the choice of images. Add more --seeds."
        )
    elif unclear := [interval for interval in intervals if not interval.measurable and interval.high]:
        seeds_dominate = sum(each.seed_margin - each.image_margin for each in unclear) > 0
        yield (
            "No measurable difference does not mean equal: any value within an interval fits these runs. "
            f"More {'seeds' if seeds_dominate else 'images to score on'} would narrow the intervals most."
        )

    best = max(ap["val"].mean, key=ap["val"].mean.__getitem__)
    if "test" in ap:
        yield _confirmation(best, final)
    elif len(final.mean) > 2:
        yield (
            f"{best} has the highest AP, {final.mean[best]:.2f}. As the best of {len(final.mean)} on these "
            "images, that score is optimistic: check it on other images with --test."
        )


def _confirmation(best: str, test: Measure) -> str:
    leader = max(test.mean, key=test.mean.__getitem__)
    opening = f"{best} has the highest AP on val. On test, which had no part in that choice, it scores"
    rank = "still the highest" if test.mean[best] == test.mean[leader] else f"behind {leader}"
    return f"{opening} {test.mean[best]:.2f}, {rank}."


def _listed(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"
