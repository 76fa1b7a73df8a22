import pytest
import torch
from detectron2 import _C
from detectron2.modeling import build_model
from tiny import YOLO, narrow_config

from giou_rcnn.errors import UserError
from giou_rcnn.modeling.extension import refuse_missing_extension

DEFORM = {"MODEL.RESNETS.DEFORM_ON_PER_STAGE": [False, False, False, True]}
NEEDING = {
    "in training": (DEFORM, True),
    "MODEL.DEVICE": (DEFORM | {"MODEL.DEVICE": "cuda:1"}, False),
    "DEFORM_MODULATED": (DEFORM | {"MODEL.RESNETS.DEFORM_MODULATED": True}, False),
    "DEFORM_NUM_GROUPS 2": (DEFORM | {"MODEL.RESNETS.DEFORM_NUM_GROUPS": 2}, False),
    "RotatedAnchorGenerator": ({"MODEL.ANCHOR_GENERATOR.NAME": "RotatedAnchorGenerator"}, False),
    "RRPN": ({"MODEL.PROPOSAL_GENERATOR.NAME": "RRPN"}, False),
    "RROIHeads": ({"MODEL.ROI_HEADS.NAME": "RROIHeads"}, False),
    "ROI_BOX_HEAD.POOLER_TYPE": ({"MODEL.ROI_BOX_HEAD.POOLER_TYPE": "ROIAlignRotated"}, False),
    "ROI_MASK_HEAD.POOLER_TYPE": ({"MODEL.ROI_MASK_HEAD.POOLER_TYPE": "ROIAlignRotated"}, False),
}

pytestmark = pytest.mark.skipif(not _C.__file__.endswith(".py"), reason="this Detectron2 is compiled")


def config(settings):
    cfg = narrow_config()
    cfg.merge_from_list([part for setting in settings.items() for part in setting])
    return cfg


@pytest.mark.parametrize("named", NEEDING)
def test_a_setting_is_refused_by_name_only_without_the_extension(named, monkeypatch):
    settings, training = NEEDING[named]
    with pytest.raises(UserError, match=f"{named}.* compiled extension"):
        refuse_missing_extension(config(settings), training=training)
    monkeypatch.setattr("detectron2._C.deform_conv_forward", print, raising=False)
    refuse_missing_extension(config(settings), training=training)


def test_plain_deformable_convolution_predicts_on_a_cpu():
    cfg = config(DEFORM)
    refuse_missing_extension(cfg, training=False)
    with torch.no_grad():
        assert "instances" in build_model(cfg).eval()([{"image": torch.rand(3, 64, 64)}])[0]


def test_frozen_deformable_stages_need_no_backward_pass():
    cfg = config(DEFORM | {"MODEL.BACKBONE.FREEZE_AT": 5})
    refuse_missing_extension(cfg, training=True)
    build_model(cfg).backbone(torch.rand(1, 3, 64, 64))["p5"].sum().backward()
    cfg.MODEL.BACKBONE.FREEZE_AT = 4
    with pytest.raises(UserError, match="in training"):
        refuse_missing_extension(cfg, training=True)


def test_a_backbone_that_ignores_the_setting_is_not_refused():
    refuse_missing_extension(narrow_config(YOLO, **DEFORM), training=True)


def test_our_heads_refuse_in_any_trainer():
    with pytest.raises(UserError, match="compiled extension"):
        build_model(config(NEEDING["DEFORM_MODULATED"][0]))
