"""A device named "sim", written in Python. Its tensors lie in main memory, but are treated as a GPU's are.

It refuses a CPU tensor in its kernels, has a random generator of its own, and counts kernels, bytes and the times that
the host would wait for it. It can't show half precision, streams, a real lack of memory, NCCL or compilation.

`install()` changes the process for good and uses private calls of torch 2.13. So it has a nox session to itself.
"""

import collections
import contextlib
import dataclasses
import os
import traceback
import types
import weakref
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map

NAME = "sim"
aten = torch.ops.aten
_CPU = torch.device("cpu")
_GENERATOR = torch.Generator()
_LIBRARIES = []  # torch forgets a library's kernels when the library is collected.

# The size or the value of their result must be known on the host.
_READS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_consecutive"}
# Their indices may be on the CPU.
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# They only describe memory anew, so the CPU's code serves.
_VIEWS = "as_strided view _reshape_alias unfold view_as_real view_as_complex set_.source_Storage_storage_offset"
# torch has a generic version of these that doesn't reach the fallback, or that needs an allocator.
_NOT_GENERIC = "native_layer_norm native_group_norm convolution convolution_backward mse_loss _embedding_bag"


@dataclasses.dataclass
class Meter:
    """`waits` counts by the file and line that caused them. A blocking copy to the device is one too, as on a GPU."""

    kernels: int = 0
    bytes: int = 0
    peak: int = 0
    waits: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    has_float64: bool = True

    def reset(self):
        self.kernels, self.peak, self.waits = 0, self.bytes, collections.Counter()

    def allocate(self, size):
        self.bytes += size
        self.peak = max(self.peak, self.bytes)

    def wait(self):
        frames = (frame for frame, _ in traceback.walk_stack(None))
        caller = next((f for f in frames if f.f_globals["__name__"].partition(".")[0] not in _BELOW), None)
        self.waits["backward" if caller is None else f"{caller.f_globals['__name__']}:{caller.f_lineno}"] += 1


_BELOW = ("torch", "contextlib", "tests")
meter = Meter()


def _is_here(value):
    return torch.is_tensor(value) and value.device.type == NAME


def _alias(storage, device):
    return torch._C._construct_storage_from_data_pointer(storage.data_ptr(), device, storage.nbytes())


def _on_cpu(operator, *args, **kwargs):
    return operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)


def _host_view(tensor):
    """The same memory, as a CPU tensor."""
    if not _is_here(tensor):
        return tensor
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    storage = _alias(tensor.untyped_storage(), _CPU)
    return torch.empty(0, dtype=tensor.dtype).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _adopt_storage(memory):
    storage = _alias(memory, torch.device(NAME, 0))
    storage.memory = memory  # The alias doesn't own it.
    meter.allocate(memory.nbytes())
    weakref.finalize(memory, meter.allocate, -memory.nbytes())
    return storage


def _adopt(tensor, into=None):
    """Hand a new CPU tensor's memory over to the device."""
    if tensor.dtype == torch.float64 and not meter.has_float64:
        raise TypeError("Cannot convert a tensor to float64, as this device doesn't have it.")
    into = torch._C._acc.create_empty_tensor((0,), tensor.dtype) if into is None else into
    view = tensor.storage_offset(), tensor.shape, tensor.stride()
    return _on_cpu(aten.set_.source_Storage_storage_offset, into, _adopt_storage(tensor.untyped_storage()), *view)


@contextlib.contextmanager
def _own_generator():
    before = torch.get_rng_state()
    torch.set_rng_state(_GENERATOR.get_state())
    try:
        yield
    finally:
        _GENERATOR.set_state(torch.get_rng_state())
        torch.set_rng_state(before)


def _check_and_count(name, args, tensors):
    for tensor in tensors[:1] if name in _INDEXING else tensors:
        if tensor.ndim and not _is_here(tensor):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {NAME}:0 and cpu.")
    indices = [each for each in args[1] if each is not None] if name in _INDEXING else ()
    if name in _READS or any(each.dtype == torch.bool or not _is_here(each) for each in indices):
        meter.wait()
    meter.kernels += not name.startswith("empty")


def _kernel(operator, *args, **kwargs):
    """Run any operator with the CPU's code, on views of its arguments."""
    tensors = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
    _check_and_count(operator._schema.name.removeprefix("aten::"), args, tensors)
    views = {id(tensor): (tensor, _host_view(tensor)) for tensor in tensors if _is_here(tensor)}

    def for_cpu(value):
        return views[id(value)][1] if _is_here(value) else _CPU if isinstance(value, torch.device) else value

    with _own_generator() if torch.Tag.nondeterministic_seeded in operator.tags else contextlib.nullcontext():
        result = operator(*tree_map(for_cpu, args), **tree_map(for_cpu, kwargs))
    given = {id(view): tensor for tensor, view in views.values()}
    for tensor, view in views.values():
        if tensor.shape != view.shape:  # It was an `out` argument, and has been resized.
            _adopt(view, into=tensor)

    def for_device(value):
        return value if not torch.is_tensor(value) else given[id(value)] if id(value) in given else _adopt(value)

    return tree_map(for_device, result)


def _copy(source, target, non_blocking=False):
    if _is_here(source) != _is_here(target) and not non_blocking:
        meter.wait()
    _host_view(target).copy_(_host_view(source))
    return target


def _resize(tensor, size, memory_format=None):
    if tuple(size) == tensor.shape:
        return tensor
    resized = torch.empty(size, dtype=tensor.dtype)
    kept = min(tensor.numel(), resized.numel())
    resized.view(-1)[:kept] = _host_view(tensor).reshape(-1)[:kept]
    return _adopt(resized, into=tensor)


def _set_storage(tensor, storage):
    length = storage.nbytes() // tensor.element_size()
    return _on_cpu(aten.set_.source_Storage_storage_offset, tensor, storage, 0, [length], [1])


def _operator(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _register_kernels():
    fallbacks, operators = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _LIBRARIES.extend([fallbacks, operators])
    fallbacks.fallback(_kernel, "PrivateUse1")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    kernels = {"_copy_from": _copy, "resize_": _resize, "set_.source_Storage": _set_storage}
    kernels |= {name: partial(_on_cpu, _operator(name)) for name in [*_VIEWS.split(), "set_.source_Tensor"]}
    kernels |= {name: partial(_kernel, _operator(name)) for name in _NOT_GENERIC.split()}
    for name, kernel in kernels.items():
        operators.impl(name, kernel, "PrivateUse1")


def _register_storages():
    """torch.load and deepcopy would ask for an allocator, which a device written in Python doesn't have."""
    torch.serialization.register_package(
        5,
        lambda storage: f"{NAME}:0" if storage.device.type == NAME else None,
        lambda storage, location: _adopt_storage(storage) if location.startswith(NAME) else None,
    )
    clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda storage: (
        _adopt_storage(clone(_alias(storage, _CPU))) if storage.device.type == NAME else clone(storage)
    )


def install():
    """Make it the device that Trainer takes."""
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    def nothing(*args, **kwargs):
        return None

    module = types.SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        current_device=lambda: 0,
        device_count=lambda: 1,
        manual_seed=_GENERATOR.manual_seed,
        manual_seed_all=_GENERATOR.manual_seed,
        get_rng_state=lambda device=None: _GENERATOR.get_state(),
        set_rng_state=lambda state, device=None: _GENERATOR.set_state(state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        synchronize=nothing,
        current_stream=nothing,
        default_stream=nothing,
        stream=lambda stream: contextlib.nullcontext(),
    )
    _setup_privateuseone_for_python_backend(NAME, module)
    torch.accelerator.empty_cache = torch.accelerator.synchronize = nothing
    torch.__future__.set_swap_module_params_on_conversion(True)  # Then `to()` keeps tied weights tied, as on a GPU.
    _register_kernels()
    _register_storages()
    # The Hub's kernels know a fixed list of devices.
    os.environ.update(ACCELERATE_TORCH_DEVICE=f"{NAME}:0", USE_HUB_KERNELS="0")
