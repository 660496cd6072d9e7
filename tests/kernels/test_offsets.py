"""No 32-bit number in a Triton kernel overflows when the tensors have 2^32 elements.

The interpreter runs some of each launch's programs, and the first and last turns of their loops, on memory
that is never filled. So this checks the arithmetic of offsets, and no result.
"""

import contextlib
import importlib
import inspect
import sys
from unittest import mock

import numpy as np
import pytest
import torch

from tests.kernels.test_compile import OPS
from tests.stress import huge
from tests.support import interpreter

triton = pytest.importorskip("triton", reason="needs Triton, which exists only for Linux")

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter"),
    pytest.mark.filterwarnings("ignore:::triton.runtime.interpreter"),
]


def _calls(B, T=256, N=16, D=64, K=64):
    def x(*shape):
        return huge.zeros(*shape, dtype=torch.float16)

    codes, spans = [x(B, T, D), x(K, D), x(D, D), x(D), None], [x(B * D, T), x(B * D, T), None]
    gate = [x(B, T, D), x(B, N, D), x(D, D), x(D, D), x(D), x(D), x(D, D), x(D), None, None]
    keep = huge.zeros(B, T // 4, 4, D // 8 + 1, dtype=torch.uint8)
    mapped = [x(D, D + 2), x(B, T // 4, 4, D), x(D + 2), x(D + 2), x(D), x(B, T // 4, 2), keep, None]
    return {
        "word_gate": (gate, ()),
        "codebook_assign": (codes, ()),
        "soft_assign": (codes, (1.0,)),
        "conv_pyramid": ([x(B, T, D), None, *[x(D, D, 2), x(D), x(D), x(D)] * 3], ([0, 1, 2],)),
        "normed_linear": (mapped, (True, 0.5)),
        "span_argmax": (spans, (9, True)),
        "span_topk": (spans, (9, True, 2, 0.5)),
        "temporal_nms": ([x(B * D, T, 2), x(B * D, T), None], (0.7, "hard", 0.5)),
    }


def _ends_of_range(*bounds):
    turns = range(*bounds)
    return turns if len(turns) <= 2 else [turns[0], turns[-1]]


def _unfilled(like, *shape, dtype=None, device=None):
    shape = shape[0] if len(shape) == 1 and not isinstance(shape[0], int) else shape
    return huge.zeros(*shape, dtype=dtype or like.dtype)


@contextlib.contextmanager
def _watching(programs):
    """Runs about `programs` of each launch, and raises where 32-bit arithmetic differs from 64-bit."""
    import triton.language as tl
    from triton.runtime import interpreter as runtime
    from vtgfast.kernels import launch

    builder, start = runtime.interpreter_builder, launch.Kernel.start
    binary_op, cast, set_grid_idx, grid = builder.binary_op, builder.cast_impl, builder.set_grid_idx, []

    def checked_op(left, right, op):
        result = binary_op(left, right, op)
        if result.data.dtype == np.int32 and op in (np.add, np.subtract, np.multiply):
            assert (result.data == op(left.data.astype(np.int64), right.data)).all(), "32 bits overflow"
        return result

    def checked_cast(value, to):
        result = cast(value, to)
        if value.data.dtype == np.int64 and result.data.dtype == np.int32:
            assert (result.data == value.data).all(), "32 bits overflow"
        return result

    def place(index, *others):
        builder.set_grid_dim(grid[-1] + 1, 1, 1)
        set_grid_idx(grid[index], *others)

    def start_some(kernel, count, arguments, constants):
        grid[:] = np.unique(np.linspace(0, count - 1, programs).astype(int)).tolist()
        # The interpreter goes by a number's value, where the compiler goes by its annotation.
        parameters = inspect.signature(kernel.jit.fn).parameters.values()
        arguments = [
            tl.tensor(runtime.TensorHandle(np.array([value], np.int64), tl.int64), tl.int64)
            if parameter.annotation is tl.int64
            else value
            for value, parameter in zip(arguments, parameters, strict=False)
        ]
        start(kernel, len(grid), arguments, constants)

    with contextlib.ExitStack() as stack:
        for patch in (
            interpreter.patching_once_a_launch(),
            mock.patch.multiple(builder, binary_op=checked_op, cast_impl=checked_cast, set_grid_idx=place),
            mock.patch.object(launch.Kernel, "start", start_some),
            mock.patch.multiple(torch.Tensor, new_empty=_unfilled, new_zeros=_unfilled),
            mock.patch.object(torch, "empty_like", lambda x, dtype=None: _unfilled(x, x.shape, dtype=dtype)),
        ):
            stack.enter_context(patch)
        for name, module in list(sys.modules.items()):
            if name.startswith("vtgfast.kernels."):
                stack.enter_context(mock.patch.object(module, "range", _ends_of_range, create=True))
        yield


def _both_passes(op, programs, **sizes):
    module, (inputs, options) = importlib.import_module(f"vtgfast.kernels.{op}"), _calls(**sizes)[op]
    with _watching(programs):
        outputs, saved = module.allocate(inputs, True, *options)
        module.forward(inputs, outputs, saved, *options)
        if hasattr(module, "backward"):
            grads = [y if y.is_floating_point() else None for y in outputs]
            module.backward(inputs, saved, grads, [True] * len(inputs), *options)


@pytest.mark.parametrize("op", OPS)
def test_a_huge_batch(op):
    _both_passes(op, 2, B=2**18)


@pytest.mark.full
@pytest.mark.parametrize(
    ("op", "sizes"),
    [
        *((op, {"B": 2**18}) for op in OPS),
        *((op, {"B": 1, "T": 2**26}) for op in OPS[:5]),
        ("soft_assign", {"B": 2**10, "D": 2**14}),  # the most frames whose weights are kept
        ("word_gate", {"B": 2**10, "T": 4, "N": 2**16}),
        ("word_gate", {"B": 1, "T": 2**16, "N": 2**16}),
        *((op, {"B": 1, "K": 2**26}) for op in ("codebook_assign", "soft_assign")),
    ],
    ids=str,
)
def test_each_way_to_be_huge(op, sizes):
    _both_passes(op, 24, **sizes)


def test_a_planted_32_bit_offset_is_caught():
    import triton.language as tl
    from vtgfast.kernels import blocks

    def not_widened():
        return tl.program_id(0)

    with mock.patch.object(blocks, "program", not_widened), pytest.raises(Exception, match="32 bits"):
        _both_passes("span_argmax", 2, B=2**18)


@pytest.mark.parametrize(
    ("op", "sizes", "name"),
    [
        ("word_gate", {"B": 2**23, "D": 1}, "frames"),
        ("word_gate", {"B": 2**23, "T": 1, "N": 256, "D": 1}, "words"),
        ("soft_assign", {"B": 2**23, "D": 1}, "z"),
        ("normed_linear", {"B": 2**23, "D": 1}, "x"),
        ("conv_pyramid", {"B": 2**23, "D": 1}, "x"),
        ("conv_pyramid", {"B": 1, "T": 2**29, "D": 1}, "x"),
        ("span_argmax", {"B": 1, "T": 2**30, "D": 1}, "start"),
    ],
    ids=str,
)
def test_what_is_counted_in_32_bits_is_refused(op, sizes, name):
    with pytest.raises(ValueError, match=f"^{name} has .* the triton back end takes fewer than"):
        _both_passes(op, 2, **sizes)
