"""Which settings may differ when a run is resumed, within a study, and when weights are scored."""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Role:
    resuming_may_change: bool
    study_may_change: bool  # between its runs
    scoring_may_change: bool  # else it comes from the weights, unless the command names it


PLACE = Role(True, True, True)  # where things are; the labels themselves are compared
ROUTINE = Role(True, True, True)  # how the run is carried out, with no bearing on what it learns
METHOD = Role(True, False, True)  # how the remaining steps are taken
FACT = Role(True, True, False)  # noted from the training data, with no bearing on what is learnt
RECIPE = Role(False, False, True)
MODEL = Role(False, False, False)

# The longest prefix of a key decides.
_ROLES = {
    "": RECIPE,
    "CUDNN_BENCHMARK": ROUTINE,
    "DATALOADER.NUM_WORKERS": PLACE,
    "DATASETS.": PLACE,
    "GIOU.ACCELERATE": METHOD,
    "GIOU.ACCUMULATION_STEPS": METHOD,
    "GIOU.ADAM_BETA2": METHOD,
    "GIOU.ALLOW_LEAKS": PLACE,
    "GIOU.BACKBONE_LR_FACTOR": METHOD,
    "GIOU.CLASSES": MODEL,
    "GIOU.COMPILE": METHOD,
    "GIOU.CUDA_GRAPHS": ROUTINE,
    "GIOU.IMAGE_SIZE": FACT,
    "GIOU.IMAGES": PLACE,
    "GIOU.KEEP_CHECKPOINTS": ROUTINE,
    "GIOU.PIXEL_RANGE": MODEL,
    "GIOU.PRECISION": METHOD,
    "GIOU.STEPS_FOLLOW_LENGTH": PLACE,
    "GIOU.VAL_IMAGES": PLACE,
    "INPUT.": MODEL,
    "MODEL.": MODEL,
    "MODEL.DEVICE": PLACE,
    "MODEL.WEIGHTS": METHOD,
    "OUTPUT_DIR": PLACE,
    "SOLVER.": METHOD,
    "SOLVER.CHECKPOINT_PERIOD": ROUTINE,
    "SOLVER.IMS_PER_BATCH": RECIPE,
    "TEST.DETECTIONS_PER_IMAGE": MODEL,
    "TEST.EVAL_PERIOD": ROUTINE,
    "VIS_PERIOD": ROUTINE,
}


def role_of(key: str) -> Role:
    return _ROLES[max(filter(key.startswith, _ROLES), key=len)]
