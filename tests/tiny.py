"""The real architecture, narrow enough to train in milliseconds a step."""

import json
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parent.parent
FASTER = "GIoU/quick_schedules/faster_rcnn_R_50_FPN_giou.yaml"
MASK = "GIoU/quick_schedules/mask_rcnn_R_50_FPN_giou.yaml"
ROTATED = "GIoU/quick_schedules/rotated_rcnn_R_50_FPN_giou.yaml"
YOLO = "GIoU/YOLOv3/yolov3_voc_416_giou.yaml"

NARROW = {
    "MODEL.DEVICE": "cpu",
    "GIOU.PRECISION": "fp32",  # the default depends on the CPU
    "INPUT.FORMAT": "RGB",
    "MODEL.PIXEL_STD": [58.395, 57.12, 57.375],
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 8,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 4,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 16,
    "MODEL.FPN.OUT_CHANNELS": 32,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 32,
    "MODEL.ROI_MASK_HEAD.CONV_DIM": 8,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 16,
    "MODEL.RPN.PRE_NMS_TOPK_TRAIN": 50,
    "MODEL.RPN.PRE_NMS_TOPK_TEST": 50,
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 30,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 20,
    "INPUT.MIN_SIZE_TRAIN": (56, 64),
    "INPUT.MIN_SIZE_TEST": 64,
    "INPUT.MAX_SIZE_TRAIN": 96,
    "INPUT.MAX_SIZE_TEST": 96,
    "DATALOADER.NUM_WORKERS": 0,
    "SOLVER.IMS_PER_BATCH": 2,
    "SOLVER.MAX_ITER": 4,
    "SOLVER.WARMUP_ITERS": 2,
    "SOLVER.STEPS": (3,),
    "SEED": 1,
}
NARROW_YOLO = {
    key: value for key, value in NARROW.items() if not key.startswith(("MODEL.R", "MODEL.FPN", "INPUT.MAX"))
} | {
    "MODEL.WEIGHTS": "",
    "MODEL.BACKBONE.NAME": "build_darknet53_backbone",
    "MODEL.BACKBONE.FREEZE_AT": 0,
    "MODEL.DARKNET.STEM_OUT_CHANNELS": 2,
    "MODEL.YOLO.CONV_DIMS": [16, 16, 16],
    "INPUT.MIN_SIZE_TRAIN": (64, 96),
    "INPUT.MAX_SIZE_TEST": 64,
}


def narrow(config, weights=""):
    return NARROW_YOLO if "yolov3" in str(config) else NARROW | {"MODEL.WEIGHTS": weights}


def words(settings):
    return [str(part) for setting in settings.items() for part in setting]


def narrow_config(name=FASTER, **settings):
    from giou_rcnn import load_config

    return load_config(name, words(narrow(name) | settings))


def save_backbone(path):
    """Random weights that, like pretrained ones, keep activations in range under frozen batch norm."""
    from detectron2.modeling import build_model

    torch.manual_seed(0)
    state = build_model(narrow_config()).state_dict()
    weights = {name: value for name, value in state.items() if ".bottom_up." in name}
    for name, value in weights.items():
        if name.endswith("conv3.norm.weight"):
            value.fill_(0.2)
    torch.save({"model": weights}, path)
    return path


class Launcher:
    """`giou-rcnn train` on generated shapes, in this process or as a new one."""

    def __init__(self, shapes, backbone, output):
        self.shapes, self.backbone, self.output = shapes, backbone, output

    def arguments(self, *flags, config=FASTER, train=None, val=None, output=None, **settings):
        data = ["--train", train or self.shapes / "train.json", "--val", val or self.shapes / "val.json"]
        settings = narrow(config, self.backbone) | {"OUTPUT_DIR": output or self.output} | settings
        return [*map(str, ["--config-file", config, *data, *flags]), *words(settings)]

    def __call__(self, *flags, **settings):
        from giou_rcnn.cli import main

        return main(["train", *self.arguments(*flags, **settings)])

    def start(self, *flags, through=(), **settings):
        command = [sys.executable, *through, ROOT / "tools/train_net.py", *self.arguments(*flags, **settings)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(command, text=True, start_new_session=True, **pipes)


def weights_of(path):
    return torch.load(path, "cpu", weights_only=True)["model"]


def assert_same_weights(first, second, atol=0.0):
    torch.testing.assert_close(weights_of(first), weights_of(second), rtol=0, atol=atol)


def results_of(folder):
    return json.loads((folder / "results.json").read_text())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def edited(labels, path, edit):
    """A changed copy of a COCO file, whose images stay where they are."""
    content = json.loads(labels.read_text())
    for image in content["images"]:
        image["file_name"] = str(labels.parent / image["file_name"])
    edit(content)
    path.write_text(json.dumps(content))
    return path
