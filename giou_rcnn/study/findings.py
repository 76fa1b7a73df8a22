"""Everything that the saved runs of a study show: the content of study.json."""

from dataclasses import dataclass

from giou_rcnn.errors import UserError
from giou_rcnn.study.planning import Study
from giou_rcnn.study.runs import Outcome
from giou_rcnn.study.scores import LOCALISATION, Scores, score_runs
from giou_rcnn.study.verdict import Verdict, judge


@dataclass(frozen=True)
class Findings:
    complete: bool
    verdict: Verdict
    runs: list[Outcome]
    scores: dict[str, Scores]  # on "val", then on "test"; empty if no run has finished


def collect_findings(study: Study) -> Findings:
    # Read once, since runs may end while this goes on.
    outcomes = [run.outcome() for run in study.runs]
    if all(outcome.status == "unfinished" for outcome in outcomes):
        raise UserError(f"None of the {len(outcomes)} runs in {study.output} has finished yet")
    finished = [run for run, ended in zip(study.runs, outcomes, strict=True) if ended.status == "finished"]
    scores = {}
    for role, dataset in study.datasets.items() if finished else ():
        files = {
            arm.name: {
                run.seed: path for run in finished if run.arm == arm and (path := run.detections(role))
            }
            for arm in study.plan.arms
        }
        scores[role] = score_runs(
            dataset,
            files,
            with_masks=study.plan.settings["MODEL.MASK_ON"],
            rotated=study.plan.family.is_rotated,
        )
    fit = list(scores.values())[-1].measures.get(LOCALISATION) if scores else None
    verdict = judge(outcomes, {role: each.headline for role, each in scores.items()}, fit)
    return Findings(all(outcome.status != "unfinished" for outcome in outcomes), verdict, outcomes, scores)
