"""The GPU's own paths. Tests elsewhere that take the `device` fixture run on CUDA too."""

import itertools

import pytest
import torch
from benchmarks.audit import DeviceWork
from detectron2 import solver
from detectron2.engine import AMPTrainer
from detectron2.utils.events import EventStorage
from tiny import FASTER, MASK, ROTATED, YOLO, assert_same_weights, narrow_config, results_of

from giou_rcnn import Predictor
from giou_rcnn.checkpoint.file import read_checkpoint
from giou_rcnn.checkpoint.weights import make_model
from giou_rcnn.data import read_dataset
from giou_rcnn.engine.history import read_metrics
from giou_rcnn.engine.trainer import Trainer
from giou_rcnn.loading.batches import TrainingBatches
from giou_rcnn.loading.loader import load
from giou_rcnn.speed import transfers
from giou_rcnn.speed.gpu import graphs

pytestmark = pytest.mark.usefixtures("cuda")


def model_and_batches(config, shapes, backbone, **settings):
    cfg = narrow_config(config, **{"MODEL.ROI_HEADS.NUM_CLASSES": 3} | settings)
    model = make_model(cfg, read_checkpoint(backbone), fine_tune=True)
    return cfg, model, TrainingBatches(cfg, [read_dataset(shapes / "train.json")])


def work_of_stocks_step(config, shapes, backbone):
    plain = {"GIOU.ACCELERATE": False, "MODEL.ROI_HEADS.NAME": "StandardROIHeads"}
    unclipped = {"SOLVER.CLIP_GRADIENTS.ENABLED": False}  # stock's clipping would flatter us
    cfg, model, batches = model_and_batches(config, shapes, backbone, **plain, **unclipped)
    trainer = AMPTrainer(model, [batches[step][0] for step in range(2)], solver.build_optimizer(cfg, model))
    with EventStorage():
        trainer.run_step()
        with DeviceWork() as work:
            trainer.run_step()
    return work


def work_of_our_step(config, shapes, backbone, monkeypatch, **settings):
    """Without CUDA graphs, each of which would be one launch."""
    settings |= {"GIOU.PRECISION": "auto", "GIOU.CUDA_GRAPHS": False}
    cfg, model, batches = model_and_batches(config, shapes, backbone, **settings)
    trainer, work, read = Trainer(cfg, model, batches), DeviceWork(), transfers.LateRead.read
    with load(batches, range(2), 0, "cuda") as loaded, trainer.storage:
        trainer.step(next(loaded))
        monkeypatch.setattr(
            transfers.LateRead, "read", lambda self: work.syncs.update(["event"]) or read(self)
        )
        with work:
            trainer.step(next(loaded))
    return work


@pytest.mark.filterwarnings("ignore:`torch.cuda.amp")
@pytest.mark.parametrize(("config", "most_syncs"), [(FASTER, 5), (MASK, 8)], ids=["faster", "mask"])
def test_a_step_has_few_syncs_and_far_fewer_launches_than_stocks(
    config, most_syncs, shapes, backbone, monkeypatch
):
    stock = work_of_stocks_step(config, shapes, backbone)
    ours = work_of_our_step(config, shapes, backbone, monkeypatch)
    for side, work in {"stock": stock, "ours": ours}.items():
        print(f"{side}: {work.syncs.total()} syncs, {work.launches.total()} launches")
    assert stock.syncs.total() > 40
    assert ours.syncs.total() <= most_syncs, +ours.syncs
    assert ours.launches.total() <= 0.7 * stock.launches.total()


@pytest.mark.parametrize(
    "settings",
    [
        {"MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE": "smooth_l1"},
        {"MODEL.RPN.BBOX_REG_LOSS_TYPE": "giou"},
        {"MODEL.META_ARCHITECTURE": "RotatedRCNN"},
    ],
    ids=str,
)
def test_other_losses_add_no_sync(settings, shapes, backbone, monkeypatch):
    assert work_of_our_step(FASTER, shapes, backbone, monkeypatch, **settings).syncs.total() <= 5


def losses_of(folder):
    rows = read_metrics(folder / "metrics.json")
    return [{name: value for name, value in row.items() if "time" not in name} for row in rows]


@pytest.mark.parametrize(
    "settings",
    [
        {"GIOU.PRECISION": "auto", "INPUT.MIN_SIZE_TRAIN": (64, 96)},
        {
            "GIOU.ACCUMULATION_STEPS": 2,
            "MODEL.RESNETS.NORM": "BN",
            "SOLVER.MAX_ITER": 3,
            "SOLVER.BASE_LR": 1e-4,
        },
    ],
    ids=["two_shapes", "passes_and_batch_norm"],
)
def test_cuda_graphs_change_no_weight_and_no_logged_number(train, tmp_path, monkeypatch, settings):
    settings = {"config": MASK, "SOLVER.MAX_ITER": 7, "DATASETS.TEST": ()} | settings
    replayed, forward = [], graphs._Replay.forward
    spy = staticmethod(
        lambda ctx, recording, *rest: replayed.append(recording) or forward(ctx, recording, *rest)
    )
    monkeypatch.setattr(graphs._Replay, "forward", spy)
    assert train(output=tmp_path / "plain", **settings, **{"GIOU.CUDA_GRAPHS": False}) == 0
    assert not replayed
    assert train(**settings) == 0
    assert len(replayed) > len(set(replayed)) >= 4  # the pyramid, the RPN, the box head and the mask head
    assert_same_weights(tmp_path / "plain/model_final.pth", train.output / "model_final.pth")
    assert losses_of(tmp_path / "plain") == losses_of(train.output)


def test_without_memory_to_spare_nothing_is_recorded(train, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1, 2**33))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", None)
    assert train(**{"DATASETS.TEST": ()}) == 0


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        (FASTER, {"MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO": 0}),
        (FASTER, {"MODEL.ROI_HEADS.NAME": "StandardROIHeads"}),
        (
            FASTER,
            {"MODEL.ROI_HEADS.NAME": "GIoUCascadeROIHeads", "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": True},
        ),
        (FASTER, {"GIOU.ACCELERATE": False}),
        (MASK, {"DATALOADER.NUM_WORKERS": 2, "TEST.EVAL_PERIOD": 2}),
        (YOLO, {}),
        (ROTATED, {}),
    ],
    ids=["adaptive_sampling", "stock_heads", "cascade", "plain", "workers", "yolo", "rotated"],
)
def test_a_model_trains_and_scores_on_cuda_and_predicts_alike_on_a_cpu(train, config, settings):
    assert train(config=config, **settings, **{"SOLVER.MAX_ITER": 3}) == 0
    assert "bbox" in results_of(train.output)
    image = train.shapes / "val" / min(path.name for path in (train.shapes / "val").iterdir())
    on_gpu, on_cpu = (Predictor(train.output, 0, ["MODEL.DEVICE", name])(image) for name in ("cuda", "cpu"))
    assert len(on_cpu.scores) > 5
    torch.testing.assert_close(on_gpu.scores[:5], on_cpu.scores[:5], atol=1e-4, rtol=0)


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_arrive_on_the_gpu_unchanged_and_without_a_wait(shapes, workers):
    large = {"INPUT.MIN_SIZE_TRAIN": (256,), "INPUT.MAX_SIZE_TRAIN": 256, "INPUT.MASK_FORMAT": "bitmask"}
    batches = TrainingBatches(narrow_config(MASK, **large), [read_dataset(shapes / "train.json")])
    with load(batches, range(3), workers, "cuda") as loaded, DeviceWork() as work:
        arrived = [sample for passes in loaded for sample in passes[0]]
    assert (work.syncs.total(), work.launches.total()) == (0, 3)

    def tensors(sample):
        truth = sample["instances"]
        return sample["image"], truth.gt_boxes.tensor, truth.gt_classes, truth.gt_masks.tensor

    for sample, expected in zip(
        arrived, itertools.chain(*(batches[key][0] for key in range(3))), strict=True
    ):
        assert all(tensor.is_cuda for tensor in tensors(sample))
        torch.testing.assert_close(
            [tensor.cpu() for tensor in tensors(sample)], tensors(expected), rtol=0, atol=0
        )


def test_tensors_of_two_devices_do_not_mix_and_each_kind_of_wait_is_counted():
    ones = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        ones + torch.ones(3)
    waits = [
        ones.tolist,
        lambda: ones[0].item(),
        lambda: ones[ones > 0],
        lambda: torch.ones(3).cuda(),
        lambda: torch.ones(2**15).cuda(non_blocking=True),
    ]
    for wait in waits:
        with DeviceWork() as work:
            wait()
        assert work.syncs.total() == 1
