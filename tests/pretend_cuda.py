"""A pretend GPU, for a machine without one. It needs a CUDA build of torch, but no driver.

Its tensors say that they are on CUDA, and hold real values on the host. CUDA's autocast applies to them, and
they refuse to mix with tensors of the host. Its CUDA graphs record operators, and refuse any sync.
It cannot show what depends on real kernels, streams or memory pools.
"""

import contextlib
import ctypes
from unittest import mock

import torch
from benchmarks.audit import INDEXING, makes_host_wait
from torch.nn import functional as F
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)


class CudaTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, **_):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __repr__(self):
        return f"CudaTensor{tuple(self.shape)}"

    def __format__(self, spec):
        return repr(self) if self.dim() else format(self.item(), spec)


def on_gpu(value):
    return isinstance(value, torch.Tensor) and value.is_cuda


def wrap(tensor):
    wrapper = torch.Tensor._make_wrapper_subclass(
        CudaTensor, tensor.shape, tensor.stride(), tensor.storage_offset(), dtype=tensor.dtype, device=CUDA
    )
    wrapper.untyped_storage().values = (
        tensor.untyped_storage()
    )  # there, so that `p.data = ...` takes it along
    return wrapper


def unwrap(value):
    if on_gpu(value):
        place = value.untyped_storage().values, value.storage_offset(), value.shape, value.stride()
        return torch.empty(0, dtype=value.dtype).set_(*place)
    return torch.device("cpu") if isinstance(value, torch.device) else value


def refuse_what_cuda_refuses(name, args, tensors):
    if name in INDEXING:
        mixed = not on_gpu(args[0]) or (len(args) > 2 and not on_gpu(args[2]) and args[2].numel() > 1)
    else:
        takes_host_scalars = name not in ("cat", "stack")
        mixed = name not in ("copy_", "_to_copy") and any(
            not on_gpu(each) and (each.dim() or not takes_host_scalars) for each in tensors
        )
    if mixed:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
    if name == "_fused_sgd_":
        for alike in zip(*filter(None, args[:3]), strict=True):
            layouts = {tuple(s for s, n in zip(t.stride(), t.shape, strict=True) if n > 1) for t in alike}
            assert len(layouts) == 1, "A parameter, its gradient and its momentum need the same layout"


HOST_KERNELS = {
    aten.cudnn_convolution_relu.default: lambda x, w, *rest: F.conv2d(x, w, *rest).relu(),
    aten.cudnn_convolution_add_relu.default: lambda x, w, z, alpha, *rest: (
        F.conv2d(x, w, *rest) + alpha * z
    ).relu(),
}


def on_host(func, args, kwargs):
    if func is aten.convolution_backward.default or func is aten.convolution.default or func in HOST_KERNELS:
        # Most CPUs only emulate the short types, a hundred times slower.
        dtype = args[0].dtype
        wide = [
            each.to(torch.promote_types(dtype, torch.float32)) if torch.is_tensor(each) else each
            for each in args
        ]
        return tree_map(
            lambda each: each if each is None else each.to(dtype), HOST_KERNELS.get(func, func)(*wide)
        )
    return func(*args, **kwargs)


def run(func, args, kwargs):
    leaves = tree_leaves((args, kwargs))
    tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
    from_gpu = any(map(on_gpu, tensors))
    target = next((each for each in leaves if isinstance(each, torch.device)), None)
    to_gpu = from_gpu if target is None else target.type == "cuda"
    if not from_gpu and not to_gpu:
        return func(*args, **kwargs)
    if from_gpu:
        refuse_what_cuda_refuses(func.overloadpacket.__name__, args, tensors)

    originals = {}

    def to_host(value):
        plain = unwrap(value)
        originals[id(plain)] = value
        return plain

    def back(result):
        if not isinstance(result, torch.Tensor):
            return result
        if not (func._schema.is_mutable and id(result) in originals):
            return wrap(result) if to_gpu else result
        original = originals[id(result)]
        if on_gpu(original) and (original.shape, original.stride()) != (result.shape, result.stride()):
            with no_dispatch(), torch._C._PreserveDispatchKeyGuard():
                torch._C._set_meta_in_tls_dispatch_include(True)
                original.as_strided_(result.shape, result.stride(), result.storage_offset())
        return original

    plain_args, plain_kwargs = tree_map(to_host, (args, kwargs))
    if Graph.recording:
        if makes_host_wait(func, args, kwargs) or not all(on_gpu(each) or not each.dim() for each in tensors):
            raise RuntimeError(f"{func} is not permitted when stream is capturing")
        return tree_map(back, Graph.recording.record(func, plain_args, plain_kwargs))
    return tree_map(back, on_host(func, plain_args, plain_kwargs))


def _filled(like, value):
    memory = torch.full((like.untyped_storage().nbytes() // like.itemsize,), value, dtype=like.dtype)
    return memory.as_strided(like.shape, like.stride(), like.storage_offset())


class Graph:
    recording = None

    def capture_begin(self, pool, capture_error_mode):
        self._calls = []
        Graph.recording = self

    def record(self, func, args, kwargs):
        """As in a real capture, nothing is computed yet."""
        if func.is_view or func is aten._unsafe_view.default or "empty" in str(func):
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            self._calls.append((func, args, kwargs, None))
            return kwargs.get("out", args[0] if func._schema.returns else None)
        # Values that any operator accepts, for the results' shapes and layouts.
        value = 1 if "divide" in str(func) or "remainder" in str(func) else 0
        results = on_host(func, tree_map_only(torch.Tensor, lambda each: _filled(each, value), args), kwargs)
        self._calls.append((func, args, kwargs, results))
        return results

    def capture_end(self):
        Graph.recording = None

    def replay(self):
        with plain_tensors():
            for func, args, kwargs, results in self._calls:
                fresh = on_host(func, args, kwargs)
                for old, new in zip(tree_leaves(results), tree_leaves(fresh), strict=False):
                    if old is not None:
                        old.copy_(new)


@contextlib.contextmanager
def plain_tensors():
    with torch.utils._python_dispatch._disable_current_modes(), torch.no_grad():
        yield


class _OnPretendDevice(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})


def _pin(tensor):
    pinned = tensor.clone()
    pinned.untyped_storage().pinned = True
    return pinned


@contextlib.contextmanager
def _with_primary_context():
    """Autograd asks torch's CUDA hooks whether the GPU is in use, which fails without a driver.

    No Python name reaches that virtual method, so a copy of their table sends it to `isBuilt` instead.
    """
    is_built, has_primary_context = 2, 4  # after two destructors, as in ATen's AcceleratorHooksInterface.h
    get_hooks = ctypes.CDLL(torch._C.__file__)["_ZN2at6detail12getCUDAHooksEv"]
    get_hooks.restype = ctypes.POINTER(ctypes.c_void_p)
    hooks = get_hooks()
    original, table_type = hooks[0], ctypes.c_void_p * 128
    table = table_type.from_buffer_copy(table_type.from_address(original))
    table[has_primary_context] = table[is_built]
    hooks[0] = ctypes.addressof(table)
    try:
        yield
    finally:
        hooks[0] = original


@contextlib.contextmanager
def pretend_cuda(capability=(9, 0)):
    torch._C._ensureCUDADeviceGuardSet()  # what torch's own fake tensors use where there is no driver
    lifted = torch._C._only_lift_cpu_tensors()
    torch._C._set_only_lift_cpu_tensors(True)
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_capability": capability,
        "is_bf16_supported": capability >= (8, 0),
        "is_current_stream_capturing": False,
        "mem_get_info": (2**36, 2**36),
        "max_memory_allocated": 2**30,
        "current_stream": mock.Mock(),
        "device": contextlib.nullcontext(),
        "stream": contextlib.nullcontext(),
    } | dict.fromkeys(["_lazy_init", "set_device", "synchronize", "Stream", "graph_pool_handle"])
    functions = {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()}
    pinning = {"pin_memory": _pin, "is_pinned": lambda tensor: hasattr(tensor.untyped_storage(), "pinned")}
    try:
        with (
            mock.patch.multiple(torch.cuda, CUDAGraph=Graph, **functions),
            mock.patch.multiple(torch.Tensor, **pinning),
            torch.autograd.set_multithreading_enabled(False),
            mock.patch("torch.optim.optimizer._foreach_supported_types", [torch.nn.Parameter, CudaTensor]),
            torch.backends.cudnn.flags(enabled=False),  # or batch norm would ask for its kernels
            _with_primary_context(),
            _OnPretendDevice(),
        ):
            yield
    finally:
        torch._C._set_only_lift_cpu_tensors(lifted)
