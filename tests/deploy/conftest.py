import pytest
import torch
from tiny import FASTER, MASK, narrow_config


@pytest.fixture(scope="session")
def save_model(tmp_path_factory, backbone):
    """Untrained, with heads sharpened so that scores, boxes and masks depend on the image."""

    def save(config=FASTER, **settings):
        classes = {"GIOU.CLASS_NAMES": ["circle", "triangle", "étoile"], "MODEL.ROI_HEADS.NUM_CLASSES": 3}
        # Above the number of proposals, which then varies from image to image.
        cfg = narrow_config(config, **classes | {"MODEL.RPN.POST_NMS_TOPK_TEST": 300} | settings)

        from detectron2.modeling import build_model

        from giou_rcnn.checkpoint.file import Checkpoint, write_checkpoint

        torch.manual_seed(0)
        weights = build_model(cfg).state_dict()
        weights |= torch.load(backbone, weights_only=True)["model"]
        for name, value in weights.items():
            if name.endswith(("cls_score.weight", "bbox_pred.weight", "mask_head.predictor.weight")):
                value.mul_(300)
        folder = tmp_path_factory.mktemp("run")
        write_checkpoint(folder / "model_final.pth", Checkpoint("", weights, cfg, steps=7))
        return folder

    return save


@pytest.fixture(scope="session")
def faster_run(save_model):
    return save_model()


@pytest.fixture(scope="session")
def mask_run(save_model):
    return save_model(MASK)
