"""The input settings that `hf://` weights need."""

import copy
from collections.abc import Collection
from operator import attrgetter
from typing import Any

from detectron2.config import get_cfg

from giou_rcnn.errors import UserError

PREFIX = "hf://"


# Under other settings these weights load without complaint and train badly.
NEEDED_SETTINGS = {
    "INPUT.FORMAT": "RGB",
    "MODEL.PIXEL_MEAN": [123.675, 116.28, 103.53],
    "MODEL.PIXEL_STD": [58.395, 57.12, 57.375],
    "MODEL.RESNETS.STRIDE_IN_1X1": False,
}


def unmet_settings(cfg: Any) -> dict[str, Any]:
    """The settings that the config's `hf://` weights need and it lacks."""
    if not cfg.get("MODEL", {}).get("WEIGHTS", "").startswith(PREFIX):
        return {}
    return {key: needed for key, needed in NEEDED_SETTINGS.items() if attrgetter(key)(cfg) != needed}


def meet_settings(cfg: Any, named: Collection[str] = ()) -> None:
    """Fill in those that are left at Detectron2's defaults. Refuse any that were chosen, or are `named`."""
    for key, needed in unmet_settings(cfg).items():
        value = attrgetter(key)(cfg)
        if key in named or value != attrgetter(key)(get_cfg()):
            raise UserError(
                f"{cfg.MODEL.WEIGHTS} needs {key} {needed}, not {value}. Set that, or choose other weights."
            )
        cfg.defrost()
        cfg.merge_from_list([key, copy.copy(needed)])
