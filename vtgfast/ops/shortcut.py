"""When a call may go round PyTorch's dispatcher, which costs more than a small kernel does."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _dispatch_keys, _dispatch_tls_local_include_set
from torch.compiler import is_compiling
from torch.overrides import has_torch_function

# The keys of an ordinary CPU tensor in an ordinary thread. A tracer, a dispatch mode, a functorch transform,
# a fake tensor or a lazily negated view each adds another.
_UNUSUAL = ~(
    DispatchKeySet(DispatchKey.CPU)
    .add(DispatchKey.AutogradCPU)
    .add(DispatchKey.AutocastCPU)
    .add(DispatchKey.ADInplaceOrView)
    .add(DispatchKey.BackendSelect)
    .raw_repr()
)


def unobserved(arguments: Iterable[object]) -> bool:
    """True if no compiler, tracer, mode, tensor subclass or profiler expects to see an op on `arguments`."""
    return not (
        is_compiling()
        or has_torch_function(arguments)
        or _dispatch_tls_local_include_set().raw_repr() & _UNUSUAL
        or torch.autograd._profiler_enabled()
    )


def plain_cpu(tensors: Iterable[Tensor | None]) -> bool:
    """True if the dispatcher would hand `tensors` to a CPU kernel as they are."""
    keys = 0
    for x in tensors:
        if x is not None:
            keys |= _dispatch_keys(x).raw_repr()
    return not keys & _UNUSUAL


def ready_for_inference(tensors: Sequence[Tensor | None], differentiable: bool) -> bool:
    """True if a CPU kernel can read `tensors` as they lie, and nothing has to record that it did."""
    if not unobserved(tensors):
        return False
    recording = differentiable and torch.is_grad_enabled()
    for x in tensors:
        if x is not None and (
            (recording and x.requires_grad)
            or _dispatch_keys(x).raw_repr() & _UNUSUAL
            or not x.is_contiguous()
            or not x.numel()
        ):
            return False
    return True
