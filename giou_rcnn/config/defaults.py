"""The project's options and their defaults."""

from detectron2.config import CfgNode, get_cfg

from giou_rcnn.families import FAMILIES


def add_giou_config(cfg: CfgNode) -> None:
    """Add the project's options to a stock config, before any file is merged into it."""
    cfg.GIOU = CfgNode()
    cfg.GIOU.ACCELERATE = True
    cfg.GIOU.CUDA_GRAPHS = True
    cfg.GIOU.COMPILE = False  # train the backbone and FPN through torch.compile
    cfg.GIOU.PRECISION = "auto"  # or fp32, bf16, fp16
    cfg.GIOU.ACCUMULATION_STEPS = 1  # micro-batches that each process splits its share of a batch into
    cfg.GIOU.IMAGES = ""  # where the training images are, if not in a usual place
    cfg.GIOU.VAL_IMAGES = ""
    cfg.GIOU.CLASSES = ""  # what --classes says
    cfg.GIOU.CLASS_NAMES = []  # filled in from the data
    cfg.GIOU.PIXEL_RANGE = []  # black and white in 16-bit or float images; filled in from the data
    cfg.GIOU.ALLOW_LEAKS = False  # score on pictures that are also trained on
    cfg.GIOU.KEEP_CHECKPOINTS = 2  # periodic ones; -1 keeps them all
    cfg.GIOU.STEPS_FOLLOW_LENGTH = False  # filled in: whether SOLVER.STEPS came from a shipped config
    cfg.GIOU.OPTIMIZER = "sgd"  # or adamw
    cfg.GIOU.BACKBONE_LR_FACTOR = 1.0  # AdamW's rate for the pretrained layers, as a share of SOLVER.BASE_LR
    cfg.GIOU.ADAM_BETA2 = 0.999
    cfg.GIOU.IMAGE_SIZE = []  # the training images' usual height and width; filled in from the data
    for family in FAMILIES.values():
        family.add_defaults(cfg)


def default_config() -> CfgNode:
    cfg = get_cfg()
    add_giou_config(cfg)
    return cfg
