import torch
from detectron2.modeling.poolers import ROIPooler
from detectron2.structures import Boxes

from giou_rcnn.speed.pooler import pool_with_stock_kernel


def test_the_gpus_pooler_keeps_boxes_exact_under_bf16():
    torch.manual_seed(0)
    pooler = ROIPooler(7, (1 / 4, 1 / 8), 2, "ROIAlignV2")
    maps = [torch.randn(1, 4, 96 // scale, 272 // scale).bfloat16() for scale in (1, 2)]
    boxes = [Boxes(torch.tensor([[1029.0, 300, 1035, 320], [701, 33, 1001, 333]]))]
    expected = pooler([level.float() for level in maps], boxes).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        channels_last = [level.contiguous(memory_format=torch.channels_last) for level in maps]
        torch.testing.assert_close(pool_with_stock_kernel(pooler, channels_last, boxes), expected)
