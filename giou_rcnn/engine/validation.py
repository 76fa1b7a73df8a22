"""Score a model on held-out data."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.evaluation import inference_context
from detectron2.utils import comm
from torch import nn
from tqdm import tqdm

from giou_rcnn.checkpoint.run_folder import detections_folders
from giou_rcnn.config.overrides import flatten
from giou_rcnn.data import Dataset
from giou_rcnn.engine.distributed import wait_for_main
from giou_rcnn.engine.evaluator import GIoUEvaluator
from giou_rcnn.engine.history import MeanStorage
from giou_rcnn.families import family_of
from giou_rcnn.loading.batches import EvaluationBatches
from giou_rcnn.loading.loader import load
from giou_rcnn.loading.mapper import Sample
from giou_rcnn.metrics import match, summarize
from giou_rcnn.metrics.diagnosis import diagnose
from giou_rcnn.speed.folded_weights import folded_weights
from giou_rcnn.speed.precision import in_inference_precision, inference_dtype
from giou_rcnn.speed.temporary import with_attributes

Results = dict[str, Any]


def _summed_losses(model: nn.Module, samples: list[Sample]) -> dict[str, float]:
    """The training losses, times the number of images, without moving any batch norm's statistics."""
    model.train()
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.eval()
    torch.manual_seed(0)  # the same anchors and RoIs each time, as far as the weights allow
    with MeanStorage():
        losses = {name: float(loss) * len(samples) for name, loss in model(samples).items()}
    model.eval()
    return losses | {"total_loss": sum(losses.values())}


def evaluate(
    cfg: CfgNode, model: nn.Module, dataset: Dataset, output: Path | None, *, with_loss: bool
) -> Results:
    """AP, its "diagnosis" and the "validation" losses, on the main process. Every process must call this."""
    with_loss = with_loss and dataset.labelled and (dataset.masks is not None or not cfg.MODEL.MASK_ON)
    batches = EvaluationBatches(cfg, dataset, with_targets=with_loss)
    mine = range(comm.get_rank(), len(batches), comm.get_world_size())
    evaluator = GIoUEvaluator(dataset, output)
    evaluator.reset()
    losses, decode = [], family_of(cfg).decode
    folded = folded_weights(model, inference_dtype(cfg)) if cfg.GIOU.ACCELERATE else {}
    hidden = None if comm.is_main_process() else True
    loading = load(batches, mine, cfg.DATALOADER.NUM_WORKERS, cfg.MODEL.DEVICE)
    with inference_context(model), torch.no_grad(), loading as loaded:
        for samples in tqdm(loaded, "Evaluating", len(mine), leave=False, unit="batch", disable=hidden):
            with in_inference_precision(cfg), with_attributes(folded):
                found = model.inference(samples, do_postprocess=False)  # type: ignore[operator]
                if with_loss:
                    losses.append(_summed_losses(model, samples))
            decoded = (
                decode(own, each["height"], each["width"]) for own, each in zip(found, samples, strict=True)
            )
            evaluator.process(samples, [{"instances": own} for own in decoded])
    losses = [batch for share in comm.gather(losses) for batch in share]
    results: Results = {}
    if (detections := evaluator.collect()) is not None and dataset.labelled:
        records = match(dataset, detections)
        least_score = flatten(cfg)[family_of(cfg).min_score]
        results = summarize(records) | {"diagnosis": diagnose(dataset, detections, records, least_score)}
    wait_for_main()
    if losses:
        images = len(dataset.image_ids)
        results["validation"] = {name: sum(batch[name] for batch in losses) / images for name in losses[0]}
    return results


def evaluate_all(
    cfg: CfgNode,
    model: nn.Module,
    datasets: Mapping[str, Dataset],
    output: Path | None,
    *,
    with_loss: bool = False,
) -> dict[str, Results]:
    """Results by data set. With several, each one's detections go to a folder of its own."""
    results = {}
    for (name, dataset), folder in zip(datasets.items(), detections_folders(list(datasets)), strict=True):
        results[name] = evaluate(cfg, model, dataset, output and output / folder, with_loss=with_loss)
    return results


def in_stock_shape(results: Mapping[str, Results]) -> Results:
    """Stock leaves out the data set's name when there is only one."""
    return next(iter(results.values())) if len(results) == 1 else dict(results)
