"""An op's weights, cast, projected and packed once, for the modules of `vtgfast.nn.freeze`."""

import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from vtgfast.ops import backends, checks, native, ranges, shortcut
from vtgfast.ops.cpu.dlpack import capsules, deliver, element_type, staging
from vtgfast.ops.fused import Tensors


def can_run(op: str, x: object) -> bool:
    """Whether `op` would now take `x` straight to its C++ kernel."""
    return (
        not torch.compiler.is_compiling()
        and isinstance(x, Tensor)
        and x.is_cpu
        and shortcut.unobserved((x,))
        and not ranges.on
        and forward_ad._current_level < 0
        and backends.choose(op, x.device, x.dtype, backends.requested()) == "cpu"
    )


class _State(NamedTuple):
    key: list[Any]
    weights: Tensors  # held, so that no other tensor can take an address in the key
    capsules: tuple[Any, ...]
    packed: Any  # filled by the kernel's first run


class PreparedWeights:
    """Made on the first call, and again when a weight is replaced or changed, other than through `.data`."""

    def __init__(self, op: str) -> None:
        self._op, self._kernel = op, f"{op}_forward"
        self._allocate = importlib.import_module(f"vtgfast.ops.cpu.{op}").allocate
        self._state: _State | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return PreparedWeights, (self._op,)

    def run(self, before: Tensors, weights: Tensors, after: Tensors, *options: Any) -> Sequence[Any] | None:
        """The op's outputs; or None if it has to record a gradient, or to refuse these weights.

        Its inputs are `before`, `weights` and `after`. All but the weights have been checked.
        """
        given = [x if x is None else x.contiguous() for x in (*before, *after)]
        first = given[0]
        assert first is not None
        if not shortcut.ready_for_inference(given, True):
            return None
        # A fused optimiser's changes are not counted, nor those to a tensor made in inference mode.
        if any(x is not None and (x.requires_grad or x.is_inference()) for x in weights):
            self._state = None
            return None
        element = element_type(first.dtype)
        if (state := self._prepare(weights, first, element)) is None:
            return None
        split = len(before)
        outputs = self._allocate([*given[:split], *weights, *given[split:]], False, *options)[0]
        staged, wrapped = staging(outputs, element), capsules(given, element)
        inputs = wrapped[:split] + state.capsules + wrapped[split:]
        getattr(native.module().cpu, self._kernel)(
            inputs, capsules(staged, element), (), *options, state.packed, torch.get_num_threads()
        )
        deliver(staged, outputs)
        return outputs

    def _prepare(self, weights: Tensors, x: Tensor, element: torch.dtype) -> _State | None:
        key: list[Any] = [x.dtype, element, checks.autocasting(x)]
        key += [w if w is None else (w.data_ptr(), w._version) for w in weights]
        if (state := self._state) and state.key == key:
            return state
        held = [w if w is None else w.detach() for w in weights]
        allowed = (torch.float32, torch.float16, torch.bfloat16) if checks.autocasting(x) else (x.dtype,)
        if not shortcut.plain_cpu(held) or any(w is not None and w.dtype not in allowed for w in held):
            return None
        cast = [w if w is None else w.to(x.dtype).contiguous() for w in held]
        self._state = state = _State(key, held, capsules(cast, element), native.module().cpu.Prepared())
        return state
