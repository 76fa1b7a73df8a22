"""One optimisation step, as a function of the weights, the optimiser's state, the seed and the iteration."""

import time
from collections import defaultdict
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from detectron2.config import CfgNode
from detectron2.utils import comm
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from giou_rcnn.checkpoint.file import Checkpoint
from giou_rcnn.checkpoint.weights import first_non_finite
from giou_rcnn.engine.history import MeanStorage
from giou_rcnn.engine.optimizer import build_optimizer, build_schedule, restore_state, state_of
from giou_rcnn.errors import Diverged
from giou_rcnn.families import family_of
from giou_rcnn.loading.batches import MODEL, TrainingBatches, derive_seed
from giou_rcnn.loading.mapper import Sample
from giou_rcnn.speed import training
from giou_rcnn.speed.precision import compute_dtype, in_precision
from giou_rcnn.speed.temporary import TemporaryAttributes, merged, with_attributes
from giou_rcnn.speed.transfers import LateRead


class _Losses:
    """One step's losses and stop signals from every process, on their way to the host."""

    def __init__(self, losses: dict[str, Tensor], stop_signal: int, iteration: int) -> None:
        self._names, self.iteration = list(losses), iteration
        values = torch.stack(list(losses.values())).float()
        everyone = [torch.cat([values, values.new_full((1,), stop_signal)])]
        if comm.get_world_size() > 1:
            mine = everyone[0]
            everyone = [torch.empty_like(mine) for _ in range(comm.get_world_size())]
            dist.all_gather(everyone, mine)
        self._table = LateRead(torch.stack(everyone, dim=1))

    def read(self) -> tuple[dict[str, float], int]:
        """The mean of each loss, and the highest signal."""
        *columns, signals = self._table.read().tolist()
        return {name: sum(c) / len(c) for name, c in zip(self._names, columns, strict=True)}, int(
            max(signals)
        )


class Trainer:
    """Call `step` inside `with trainer.storage:`, with `batches[trainer.steps]`."""

    def __init__(self, cfg: CfgNode, model: nn.Module, batches: TrainingBatches) -> None:
        self.cfg, self.model, self.batches = cfg, model, batches
        self.steps = 0
        self.storage = MeanStorage()
        self._device = torch.device(cfg.MODEL.DEVICE)
        self._latest_micro_batches: list[list[Sample]] = []
        self._step_ended = time.perf_counter()
        self._unread: _Losses | None = None
        self._agreed_signal = 0

        self._optimizer = build_optimizer(cfg, model)
        self._scaler = torch.amp.GradScaler(self._device.type, enabled=compute_dtype(cfg) == torch.float16)
        self._schedule = build_schedule(cfg, self._optimizer)
        self._parallel: nn.Module = model
        if comm.get_world_size() > 1:
            device_ids = [torch.cuda.current_device()] if self._device.type == "cuda" else None
            self._parallel = DistributedDataParallel(model, device_ids=device_ids, broadcast_buffers=False)
        self._attributes = self._faster_attributes() if cfg.GIOU.ACCELERATE else {}
        model.train()

    def _faster_attributes(self) -> TemporaryAttributes:
        cfg, model, alone = self.cfg, self.model, comm.get_world_size() == 1
        groups = [training.folded_norms(model, compute_dtype(cfg))]
        if self._device.type == "cuda":
            groups.append(training.remembered_anchors(model))
        if alone and self._device.type == "cuda" and cfg.GIOU.CUDA_GRAPHS:
            groups.append(training.graph_runners(model, self._device))
        if cfg.GIOU.COMPILE:
            groups.append(training.compiled_runners(model))
        return merged(*groups)

    def step(self, micro_batches: list[list[Sample]], stop_signal: int = 0) -> int:
        """Take one step. Return the highest `stop_signal` of any process, so that all stop together.

        The host reads a step's losses, and other processes' signals, only after it has started the next.
        """
        self.storage.iter = self.steps
        self.storage.put_scalar("data_time", time.perf_counter() - self._step_ended)
        self._latest_micro_batches = micro_batches
        # Read from the schedule afresh, so that it has no state to save and a changed one applies on resume.
        self._schedule.last_epoch = self.steps
        for group, rate in zip(self._optimizer.param_groups, self._schedule.get_lr(), strict=True):
            group["lr"] = rate
        self._optimizer.zero_grad()
        losses: dict[str, Any] = defaultdict(float)
        for number, samples in enumerate(micro_batches):
            more_to_come = number + 1 < len(micro_batches) and isinstance(
                self._parallel, DistributedDataParallel
            )
            with self._parallel.no_sync() if more_to_come else nullcontext():  # type: ignore[operator]
                # Seeded by place in the batch, so that k micro-batches here equal one on each of k processes.
                torch.manual_seed(
                    derive_seed(self.cfg.SEED, MODEL, self.steps, self.batches.slots[number, 0])
                )
                with with_attributes(self._attributes):
                    own_losses = self._losses(self._parallel, samples, self.steps)
                    total = torch.stack(list(own_losses.values())).sum() / len(micro_batches)
                    self._scaler.scale(total).backward()
            for name, loss in own_losses.items():
                losses[name] += loss.detach() / len(micro_batches)

        self.read_losses()
        self._unread = _Losses(losses, stop_signal, self.steps)
        self._scaler.unscale_(self._optimizer)
        self._scaler.step(self._optimizer)
        self._scaler.update()

        self.steps += 1
        previous, self._step_ended = self._step_ended, time.perf_counter()
        groups = self._optimizer.param_groups
        main = (
            groups[0] if self.cfg.GIOU.OPTIMIZER == "adamw" else max(groups, key=lambda g: len(g["params"]))
        )
        rate = main["lr"]
        self.storage.put_scalars(lr=rate, time=self._step_ended - previous)
        return stop_signal if comm.get_world_size() == 1 else self._agreed_signal

    def read_losses(self) -> None:
        """Log the losses of the latest step, or raise if they show that training has diverged."""
        unread, self._unread = self._unread, None
        if unread:
            means, self._agreed_signal = unread.read()
            self._check_loss(sum(means.values()), unread.iteration)
            self.storage.put_scalars(total_loss=sum(means.values()), **means)

    def restart_clock(self) -> None:
        """Leave a pause out of the next step's time."""
        self._step_ended = time.perf_counter()

    def _losses(self, model: nn.Module, samples: list[Sample], iteration: int) -> dict[str, Tensor]:
        try:
            with in_precision(self.cfg):
                return model(samples)
        except FloatingPointError as error:
            self.read_losses()  # the step before may be the one to blame
            raise self._diverged("the proposals hold NaN or infinity", iteration) from error
        except AssertionError as error:
            if "infinite or NaN" in str(error) or "bad box" in str(error):
                self.read_losses()
                raise self._diverged("the boxes hold NaN or infinity", iteration) from error
            raise

    def _check_loss(self, loss: float, iteration: int) -> None:
        if not loss < family_of(self.cfg).diverged_loss:
            raise self._diverged(f"the loss is {loss:.3g}", iteration)

    def _diverged(self, symptom: str, iteration: int) -> Diverged:
        rate, batch = self.cfg.SOLVER.BASE_LR, self.cfg.SOLVER.IMS_PER_BATCH
        return Diverged(
            f"Training diverged at iteration {iteration}: {symptom}. The diverged weights are not saved.\n"
            f"Images in that batch: {', '.join(self.batches.files(iteration))}\n"
            f"Lower SOLVER.BASE_LR (now {rate:g} for a batch of {batch}), raise "
            "SOLVER.WARMUP_ITERS, or set SOLVER.CLIP_GRADIENTS.ENABLED True. Then add --resume."
        )

    def share_statistics(self) -> None:
        """Give every process the batch norm statistics that are saved, so that all score the same model."""
        if comm.get_world_size() > 1:
            for module in self.model.modules():
                if isinstance(module, nn.modules.batchnorm._BatchNorm):
                    for buffer in module.buffers():
                        dist.broadcast(buffer, src=0)

    def check_health(self) -> None:
        """Raise if the latest update ruined the weights, which the next step would be the first to show."""
        self.read_losses()
        if bad := first_non_finite(self.model.state_dict()):
            raise self._diverged(f"{bad} holds NaN or infinity", self.steps - 1)
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        with torch.no_grad(), MeanStorage(self.steps):
            losses = self._losses(self.model, self._latest_micro_batches[0], self.steps - 1)
            for buffer, before in buffers:  # a trainable batch norm has just moved its statistics
                buffer.copy_(before)
        self._check_loss(sum(_Losses(losses, 0, self.steps - 1).read()[0].values()), self.steps - 1)

    def snapshot(self) -> Checkpoint:
        weights, optimizer = self.model.state_dict(), state_of(self._optimizer, self.model)
        return Checkpoint(
            "", weights, self.cfg, self.steps, optimizer=optimizer, scaler=self._scaler.state_dict()
        )

    def restore(self, checkpoint: Checkpoint) -> None:
        """Take up a checkpoint's place in training."""
        self.steps = checkpoint.steps
        restore_state(self._optimizer, self.model, checkpoint.optimizer or {})
        if checkpoint.scaler:
            self._scaler.load_state_dict(checkpoint.scaler)
