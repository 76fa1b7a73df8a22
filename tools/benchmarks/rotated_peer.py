"""Detectron2's RRPN and RROIHeads, for a Python that has its compiled build and nothing of giou_rcnn's.

It reads a config and batches from the named files. Then each line of input asks for a number of steps, and
is answered with the seconds that they took.
"""

import itertools
import sys
import time
from pathlib import Path

import torch
import yaml
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import CfgNode, get_cfg
from detectron2.modeling import build_model
from detectron2.solver import build_optimizer
from detectron2.structures import Instances, RotatedBoxes
from detectron2.utils.events import EventStorage

ROTATED = {
    "MODEL.META_ARCHITECTURE": "GeneralizedRCNN",
    "MODEL.ANCHOR_GENERATOR.NAME": "RotatedAnchorGenerator",  # with its default of three angles
    "MODEL.PROPOSAL_GENERATOR.NAME": "RRPN",
    "MODEL.RPN.BBOX_REG_WEIGHTS": (1, 1, 1, 1, 1),
    "MODEL.ROI_HEADS.NAME": "RROIHeads",
    "MODEL.ROI_BOX_HEAD.POOLER_TYPE": "ROIAlignRotated",
    "MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS": (10, 10, 5, 5, 1),
    "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE": "smooth_l1",
}


def main(config: str, batches: str) -> None:
    cfg, settings = get_cfg(), yaml.safe_load(Path(config).read_text())
    settings["MODEL"]["ROI_BOX_HEAD"]["BBOX_REG_LOSS_WEIGHT"] = 1.0
    cfg.set_new_allowed(True)
    cfg.merge_from_other_cfg(CfgNode(settings))
    cfg.merge_from_list([word for pair in ROTATED.items() for word in pair])
    model = build_model(cfg)
    DetectionCheckpointer(model).load(cfg.MODEL.WEIGHTS)
    cfg.SOLVER.BASE_LR = 1e-4  # as in a warm-up
    optimizer, upcoming = build_optimizer(cfg, model), itertools.cycle(torch.load(batches))
    with EventStorage():
        for line in sys.stdin:
            start = time.perf_counter()
            for batch in itertools.islice(upcoming, int(line)):
                samples = [
                    {
                        "image": image,
                        "instances": Instances(
                            image.shape[1:], gt_boxes=RotatedBoxes(boxes), gt_classes=classes
                        ),
                    }
                    for image, boxes, classes in batch
                ]
                optimizer.zero_grad()
                torch.stack(list(model(samples).values())).sum().backward()
                optimizer.step()
            print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
