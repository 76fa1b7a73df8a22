from tiny import MASK, Launcher, edited, results_of

from giou_rcnn.data.synthetic import generate_shapes


def test_a_mask_rcnn_learns_to_find_shapes_that_it_has_not_seen(tmp_path, backbone):
    generate_shapes(tmp_path, "train", 200, seed=1, size=64)
    generate_shapes(tmp_path, "val", 30, seed=2, size=64)
    one_class = {
        role: edited(tmp_path / f"{role}.json", tmp_path / f"{role}_one.json", merge_classes)
        for role in ("train", "val")
    }
    train = Launcher(tmp_path, backbone, tmp_path / "run")
    settings = {
        "SOLVER.MAX_ITER": 200,
        "SOLVER.STEPS": (170,),
        "SOLVER.WARMUP_ITERS": 20,
        "SOLVER.BASE_LR": 0.03,  # for SGD, which needs clipping at this rate
        "SOLVER.CLIP_GRADIENTS.ENABLED": True,
        "SOLVER.CLIP_GRADIENTS.CLIP_TYPE": "norm",
        "MODEL.BACKBONE.FREEZE_AT": 0,
        "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 32,
    }
    assert train(config=MASK, **one_class, **settings) == 0
    results = results_of(train.output)
    assert results["bbox"]["AP50"] > 70
    assert results["bbox"]["AP"] > 30
    assert results["segm"]["AP50"] > 50


def merge_classes(content):
    content["categories"] = [{"id": 1, "name": "shape"}]
    for annotation in content["annotations"]:
        annotation["category_id"] = 1
