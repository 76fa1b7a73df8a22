"""Record a section's forward and backward pass as CUDA graphs, once for each shape, and replay them.

At small batches a GPU finishes each kernel before the host has launched the next. A replay launches hundreds
at once, and they are the same kernels, so no result changes. `make_graphed_callables` would keep its own
activations and gradients for each shape; here all the shapes of a section share theirs.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from detectron2.utils.events import EventStorage, get_event_storage
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils._pytree import tree_flatten, tree_unflatten

from giou_rcnn.speed.precision import autocast
from giou_rcnn.speed.temporary import with_attributes

MOST_RECORDINGS = 256  # of one section; each holds a few MB


class _Scalars(EventStorage):
    def __init__(self) -> None:
        super().__init__()
        self.logged: dict[str, Tensor] = {}

    def put_scalar(self, name: str, value: Tensor, *_: Any, **__: Any) -> None:
        self.logged[name] = value


class SectionGraphs:
    """A runner for one section. Each call's backward pass must come before the next call."""

    def __init__(self, owner: nn.Module, device: torch.device) -> None:
        self.device = device
        self.trained = [
            (module, name, parameter)
            for module in owner.modules()
            for name, parameter in module.named_parameters(recurse=False)
            if parameter.requires_grad
        ]
        self.recordings: dict[Hashable, _Recording] = {}
        self._seen: set[Hashable] = set()
        self._buffers: dict[Hashable, Tensor] = {}
        # A stream of its own: cuBLAS keeps a workspace for each stream, in the pool that is recording.
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def __call__(self, function: Callable[..., Any], owner: nn.Module, *arguments: Any) -> Any:
        tensors, structure = tree_flatten(arguments)
        key = tuple((each.shape, each.stride(), each.dtype, each.requires_grad) for each in tensors)
        if key not in self.recordings:
            # The first call lets cuDNN choose its kernels, and a shape that never returns is not recorded.
            if key not in self._seen or not self._has_room():
                self._seen.add(key)
                return function(owner, *arguments)
            self.recordings[key] = _Recording(
                self, lambda inputs: function(owner, *tree_unflatten(inputs, structure)), tensors
            )
        recording = self.recordings[key]
        outputs = _Replay.apply(recording, *tensors, *(parameter for *_, parameter in self.trained))
        result, scalars = tree_unflatten(outputs, recording.structure)
        get_event_storage().put_scalars(**scalars)
        return result

    def _has_room(self) -> bool:
        """A graph's memory is lost to everything else, so a whole step must still fit beside it."""
        free, _ = torch.cuda.mem_get_info(self.device)
        return len(self.recordings) < MOST_RECORDINGS and free > 2 * torch.cuda.max_memory_allocated(
            self.device
        )

    def buffers_like(self, role: str, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Tensors at fixed addresses, in memory that the section's other shapes use too."""
        buffers = []
        for place, like in enumerate(tensors):
            slot = role, place, like.dtype
            if slot not in self._buffers or len(self._buffers[slot]) < like.numel():
                # With room to spare, since earlier graphs hold on to the buffer that this one replaces.
                spare = like.numel() // 2 if slot in self._buffers else 0
                self._buffers[slot] = like.new_empty(like.numel() + spare)
            strides = torch.empty_like(like, device="meta").stride()
            buffers.append(self._buffers[slot].as_strided(like.shape, strides).detach())
        return buffers

    @contextmanager
    def capturing(self) -> Iterator[torch.cuda.CUDAGraph]:
        """`torch.cuda.graph` would also wait for the device and empty the allocator's cache."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # the loader's thread goes on
            try:
                yield graph
            finally:
                graph.capture_end()


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    with torch.no_grad():
        torch._foreach_copy_(list(targets), list(sources))


class _Recording:
    def __init__(
        self, section: SectionGraphs, run: Callable[[list[Tensor]], Any], examples: list[Tensor]
    ) -> None:
        self.inputs = section.buffers_like("input", examples)
        leaves = [
            own.detach().requires_grad_(example.requires_grad)
            for own, example in zip(self.inputs, examples, strict=True)
        ]
        # Fresh leaves, since autograd ties the real parameters to a stream that is not being recorded.
        aliases: dict[nn.Module, dict[str, Tensor]] = {}
        for module, name, parameter in section.trained:
            leaves.append(parameter.detach().requires_grad_())
            aliases.setdefault(module, {})[name] = leaves[-1]

        with section.capturing() as self.forward, with_attributes(aliases), _Scalars() as scalars:
            results, self.structure = tree_flatten((run(leaves[: len(examples)]), scalars.logged))
            self.outputs = section.buffers_like("output", results)
            _copy(self.outputs, results)

        self.differentiable = [place for place, result in enumerate(results) if result.requires_grad]
        results = [results[place] for place in self.differentiable]
        self.output_gradients = section.buffers_like("output gradient", results)
        wanted = [place for place, leaf in enumerate(leaves) if leaf.requires_grad]
        with section.capturing() as self.backward, autocast(section.device, torch.float32):
            found = torch.autograd.grad(
                results, [leaves[place] for place in wanted], self.output_gradients, allow_unused=True
            )
            used = {place: each for place, each in zip(wanted, found, strict=True) if each is not None}
            self.gradients = section.buffers_like("gradient", [leaves[place] for place in used])
            _copy(self.gradients, list(used.values()))
        self.gradient_places = list(used)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: _Recording, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.recording = recording
        _copy(recording.inputs, tensors[: len(recording.inputs)])
        recording.forward.replay()
        # Losses and logged numbers are kept for longer than the next replay.
        outputs = [each.detach() if each.dim() else each.clone() for each in recording.outputs]
        ctx.mark_non_differentiable(
            *(each for place, each in enumerate(outputs) if place not in recording.differentiable)
        )
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        recording = ctx.recording
        for place, buffer in zip(recording.differentiable, recording.output_gradients, strict=True):
            buffer.zero_() if (gradient := given[place]) is None else buffer.copy_(gradient)
        recording.backward.replay()
        gradients = dict(zip(recording.gradient_places, recording.gradients, strict=True))
        # A parameter keeps the tensor that it is given, and adds the next pass's gradient to it.
        if kept := [place for place in gradients if place >= len(recording.inputs)]:
            gradients.update(
                zip(kept, torch._foreach_mul([gradients[place] for place in kept], 1), strict=True)
            )
        return None, *map(gradients.get, range(len(ctx.needs_input_grad) - 1))
