"""A pytest plugin that gives its process one fake GPU: `python -m pytest -p tests.support.fake_cuda tests/gpu`.

Tensors on it are torch's fake CUDA tensors, so every CUDA branch is taken, and each operation's devices, dtypes and
shapes are checked. They hold no values, so each has a twin on the CPU on which the operation is done as well. No kernel
runs. What this changes in torch cannot be undone, so it needs a process of its own.
"""
# ruff: noqa: SLF001

import os
import warnings
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils import _foreach_utils
from torch.utils._device import _device_constructors
from torch.utils._pytree import tree_leaves, tree_map

from tests.support.fake_backward import run_backward
from tests.support.pretend_gpu import varlen_by_hand

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
TOTAL_BYTES = 4 * 10**9
_NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
_ATEN = torch.ops.aten
_COPIES = (_ATEN._to_copy.default, _ATEN.copy_.default)
_SOFTMAXES = (_ATEN._softmax.default, _ATEN._log_softmax.default)
_SOFTMAX_GRADIENTS = (_ATEN._softmax_backward_data.default, _ATEN._log_softmax_backward_data.default)


class FakeGPU(FakeTensorMode):
    avoid_device_init = True

    def __init__(self):
        super().__init__()
        self.calls, self.allocated, self.peak = Counter(), 0, 0
        self.capability, self.warns_of_waits, self._is_inside = (9, 0), False, False

    def pin(self, tensor):
        self.calls["pin_memory"] += 1
        return tensor.clone()

    def dispatch(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default and not self.in_kernel_invocation:
            return args[0].fake_device  # half of all calls
        if self._is_inside or func.namespace == "prim":
            return super().dispatch(func, types, args, kwargs)
        if not any(map(_is_on_gpu, tree_leaves((args, kwargs)))):
            return func(*args, **kwargs)
        self.calls[func.overloadpacket.__name__] += 1
        twin_args, twin_kwargs = tree_map(_twin, (args, kwargs))
        self._is_inside = True
        try:
            fake_args, fake_kwargs = tree_map(self._faked, (args, kwargs))
            fakes = super().dispatch(func, types, fake_args, fake_kwargs)
        except _NEEDS_VALUES:
            self._wait()
            fakes = tree_map(lambda each: self._faked(each, GPU), values := func(*twin_args, **twin_kwargs))
        else:
            values = _compute(func, twin_args, twin_kwargs, fakes)
        finally:
            self._is_inside = False
            self.fake_tensor_converter.tensor_memo.clear()  # its weak references would stop `Module.to`
        if func in _COPIES and _crosses(args, fakes) and not (kwargs.get("non_blocking") or args[2:] == (True,)):
            self._wait()
        if isinstance(fakes, list | tuple):
            return (list if isinstance(fakes, list) else tuple)(map(self._filled, fakes, values))
        return self._filled(fakes, values)

    def _faked(self, value, device=None):
        if not isinstance(value, torch.Tensor) or isinstance(value, FakeTensor):
            return value
        outline = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
        return FakeTensor(self, outline, device or value.device)

    def _filled(self, fake, value):
        if not _is_on_gpu(fake):
            return None if fake is None else value
        if not hasattr(storage := fake.untyped_storage(), "twin"):  # or it is a view, or was changed in place
            storage.twin = torch.UntypedStorage(storage.nbytes())
            _twin(fake).copy_(value)
            self._count(storage.nbytes())
            weakref.finalize(storage, self._count, -storage.nbytes())
        return fake

    def _count(self, size):
        self.allocated += size
        self.peak = max(self.peak, self.allocated)

    def _wait(self):
        if self.warns_of_waits:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)


def _is_on_gpu(value):
    device = value.fake_device if isinstance(value, FakeTensor) else value
    return isinstance(device, torch.device) and device.type == "cuda"


def _crosses(args, result):
    return len({_is_on_gpu(each) for each in (*args, result) if isinstance(each, torch.Tensor)}) > 1


def _twin(value):
    if not _is_on_gpu(value):
        return value
    if isinstance(value, torch.device):
        return CPU
    storage = value.untyped_storage().twin
    return torch.empty(0, dtype=value.dtype, device=CPU).set_(
        storage, value.storage_offset(), value.shape, value.stride()
    )


def _compute(func, args, kwargs, fakes):
    if func in _SOFTMAXES and args[2]:  # from fp16 to fp32 in one step, which a CPU has no kernel for
        return func(args[0].float(), args[1], False)
    if func in _SOFTMAX_GRADIENTS:
        return func(*args[:3], args[0].dtype)
    if func is _ATEN._fused_rms_norm_backward.default:
        return _rms_norm_backward(*args)
    if func.namespace != "torch_attn":
        return func(*args, **kwargs)
    named = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
    with ThreadPoolExecutor(1) as thread:  # autograd is off in this one, while it dispatches
        values = thread.submit(_varlen, **named).result()
    return [*values, *(torch.zeros(each.shape) for each in fakes[len(values) :])]


def _rms_norm_backward(grad_output, states, _shape, factor, weight, _wanted):
    normed, grad_normed = states * factor, grad_output.float() * weight
    grad_states = (grad_normed - normed * (grad_normed * normed).mean(-1, keepdim=True)) * factor
    return grad_states, (grad_output * normed).flatten(0, -2).sum(0)


def _varlen(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, window_size, grad_out=None, scale=None, **options):
    """The kernel's forward or backward pass."""
    assert query.dtype == key.dtype == value.dtype != torch.float32
    states = [each.float().requires_grad_() for each in (query, key, value)]
    bounds = cu_seq_q, cu_seq_k, max_q, max_k
    output = varlen_by_hand(*states, *bounds, window_size=window_size, scale=scale, enable_gqa=True)
    return [output.detach()] if grad_out is None else torch.autograd.grad(output, states, grad_out.float())


def _read(data):
    return [each.tolist() if _is_on_gpu(each) else each for each in data] if isinstance(data, list) else data


def _copy(tensor, _):
    kind = torch.nn.Parameter if isinstance(tensor, torch.nn.Parameter) else torch.Tensor.requires_grad_
    return kind(tensor.detach().clone(), tensor.requires_grad)


def _driver(gpu):
    """Stand-ins for what `torch.cuda` asks the driver."""

    def properties(*_):
        major, minor = gpu.capability
        return SimpleNamespace(name="Fake GPU", major=major, minor=minor, total_memory=TOTAL_BYTES)

    nothing = ("set_device", "synchronize", "empty_cache", "manual_seed_all", "set_rng_state", "set_rng_state_all")
    return dict.fromkeys(nothing, lambda *_, **__: None) | {
        "is_available": lambda: True,
        "is_current_stream_capturing": lambda: False,
        "current_stream": lambda *_: SimpleNamespace(record_event=lambda: SimpleNamespace(synchronize=lambda: None)),
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_rng_state": lambda *_: torch.zeros(16, dtype=torch.uint8),
        "get_rng_state_all": list,
        "get_device_properties": properties,
        "mem_get_info": lambda *_: (TOTAL_BYTES - gpu.allocated, TOTAL_BYTES),
        "memory_allocated": lambda *_: gpu.allocated,
        "memory_reserved": lambda *_: gpu.allocated,
        "max_memory_allocated": lambda *_: gpu.peak,
        "reset_peak_memory_stats": lambda *_: setattr(gpu, "peak", gpu.allocated),
        "set_sync_debug_mode": lambda mode: setattr(gpu, "warns_of_waits", mode == "warn"),
    }


FAKE_GPU = FakeGPU()


def pytest_configure():
    torch.set_num_threads(1)  # the mode serves one thread at a time
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    for name, answer in _driver(FAKE_GPU).items():
        setattr(torch.cuda, name, answer)
    torch.accelerator.current_device_index, torch.accelerator.set_device_index = lambda: 0, lambda _: None
    torch.Tensor.pin_memory = lambda tensor: FAKE_GPU.pin(tensor)
    fake_tensor.init_gpu_context = lambda _: None
    FakeTensor.__deepcopy__ = _copy  # torch's own copies the mode too
    FakeTensor.tolist = lambda tensor: tensor.cpu().tolist()  # one read, and not one for each element
    torch.__future__.set_swap_module_params_on_conversion(True)  # a parameter stays the same object, as on a GPU
    _device_constructors()  # `with torch.device` must note the real function first, and keeps it
    tensor = torch.tensor  # which reads a list's elements past the dispatcher
    torch.tensor = lambda data, *args, **kwargs: tensor(_read(data), *args, **kwargs)
    _foreach_utils._foreach_supported_types.append(FakeTensor)
    engine = torch.autograd._engine_run_backward
    torch.autograd._engine_run_backward = lambda outputs, *args, **kwargs: (
        run_backward if any(map(_is_on_gpu, outputs)) else engine
    )(outputs, *args, **kwargs)


@pytest.fixture(autouse=True)
def fake_gpu():
    FAKE_GPU.calls.clear()
    FAKE_GPU.capability = (9, 0)
    with FAKE_GPU:
        yield FAKE_GPU
