"""How a fine-tuning config's own values follow the length, batch and optimiser that the user names."""

from collections.abc import Mapping
from typing import Any

from giou_rcnn.config.defaults import default_config
from giou_rcnn.config.overrides import LENGTH, STEPS, apply_settings, flatten
from giou_rcnn.families import family_of

_RATE, _BATCH, _OPTIMIZER = "SOLVER.BASE_LR", "SOLVER.IMS_PER_BATCH", "GIOU.OPTIMIZER"
_SCHEDULER = "SOLVER.LR_SCHEDULER_NAME"
_LEAST_STEPS = {"SOLVER.WARMUP_ITERS": 1, "TEST.EVAL_PERIOD": 50}
_HIGHEST_ADAMW_RATE = 2e-3
_SGD_ONLY = "SOLVER.MOMENTUM", "SOLVER.NESTEROV", "SOLVER.BIAS_LR_FACTOR"


def followed(recipe: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """New values for those of the `recipe` that the `later` settings leave alone."""
    cfg = default_config()
    apply_settings(
        cfg,
        {
            key: value
            for key, value in {**recipe, **later}.items()
            if key in (LENGTH, _RATE, _BATCH, _OPTIMIZER, "MODEL.META_ARCHITECTURE")
        },
    )
    now = flatten(cfg)
    values: dict[str, Any] = {
        key: max(least, round(recipe[key] * now[LENGTH] / recipe[LENGTH]))
        for key, least in _LEAST_STEPS.items()
        if recipe[key]
    }
    # Either would be lost on AdamW, or make it diverge.
    speaks_of_sgd = now[_RATE] > _HIGHEST_ADAMW_RATE or not later.keys().isdisjoint(_SGD_ONLY)
    if now[_OPTIMIZER] == "sgd" or (speaks_of_sgd and _OPTIMIZER not in later):
        rate = family_of(cfg).sgd_rate_per_image * now[_BATCH]
        values |= {_OPTIMIZER: "sgd", _RATE: rate, "SOLVER.WEIGHT_DECAY": 1e-4}
    else:
        values[_RATE] = recipe[_RATE] * (max(now[_BATCH], 1) / recipe[_BATCH]) ** 0.5  # Adam's rule
    if STEPS in later:
        values[_SCHEDULER] = "WarmupMultiStepLR"
    return {key: value for key, value in values.items() if key not in later}
