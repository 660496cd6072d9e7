"""Small integers multiply and add exactly in float32, so these products must be right to the last bit."""

import itertools

import pytest
import torch
from torch.nn import functional as F
from torch.utils.dlpack import to_dlpack

LAYOUTS = list(itertools.product([False, True], repeat=2))
GUARD = 65


def fenced(values):
    """A copy of `values`, off every vector boundary, and the buffer in which NaN surrounds it."""
    buffer = F.pad(values.flatten(), (GUARD, GUARD), value=torch.nan)
    return buffer[GUARD:-GUARD].view(values.shape), buffer


@pytest.fixture
def multiply(kernels, isa):
    """The product that `isa` adds to the sets before it."""
    dtype = torch.bfloat16 if kernels.multiplies_bfloat16() else torch.float32

    def run(a, b, out, layout=(False, False), bias=None, accumulate=False, threads=1):
        operands = tuple(to_dlpack(fenced(x.to(dtype))[0]) for x in (a, b))
        bias = None if bias is None else to_dlpack(fenced(bias)[0])
        kernels.gemm(operands, bias, to_dlpack(out), *layout, accumulate, threads)

    return run


def check(multiply, rows, columns, depth, layout, epilogue, threads=1):
    generator = torch.Generator().manual_seed(rows + columns + depth)
    shapes = (rows, depth), (depth, columns), (columns,), (rows, columns)
    a, b, bias, before = (torch.randint(-8, 9, shape, generator=generator).float() for shape in shapes)
    out, buffer = fenced(before if epilogue == "accumulate" else torch.full_like(before, torch.nan))
    operands = (x.T if flag else x for x, flag in zip((a, b), layout, strict=True))

    multiply(*operands, out, layout, bias if epilogue == "bias" else None, epilogue == "accumulate", threads)

    expected = a @ b + {"none": 0, "bias": bias, "accumulate": before}[epilogue]
    assert torch.equal(out, expected), (rows, columns, depth, epilogue)
    assert buffer[:GUARD].isnan().all()
    assert buffer[-GUARD:].isnan().all()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_around_every_tile_edge(multiply, layout):
    epilogues = itertools.cycle(["none", "bias", "accumulate"])
    depths = itertools.cycle([1, 3, 4, 5, 18, 31, 32, 33])
    for rows in [1, 2, 3, 4, 5, 6, 7, 16, 17, 33, 47, 48, 49, 97]:
        for columns in [1, 3, 4, 7, 8, 9, 15, 16, 17, 33, 63, 64, 65, 130, 160]:
            check(multiply, rows, columns, next(depths), layout, next(epilogues))


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_across_cache_blocks_and_threads(multiply, layout, threads):
    check(multiply, 55, 531, 257, layout, "bias", threads)
    check(multiply, 13, 290, 1025, layout, "accumulate", threads)
    check(multiply, 301, 9, 513, layout, "none", threads)


@pytest.mark.parametrize("epilogue", ["none", "bias", "accumulate"])
def test_few_rows_times_a_large_transposed_matrix(multiply, epilogue):
    for rows in [1, 7, 16, 17, 30, 63, 64, 65]:
        check(multiply, rows, 263, 270, (False, True), epilogue, threads=2)


@pytest.mark.parametrize("epilogue", ["none", "bias", "accumulate"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_empty_extents(multiply, layout, epilogue):
    for extent in [(0, 5, 5), (5, 0, 5), (5, 5, 0)]:
        check(multiply, *extent, layout, epilogue)


@pytest.mark.parametrize("threads", [1, 3])
def test_equal_rows_give_equal_bits(multiply, threads):
    generator = torch.Generator().manual_seed(0)
    row, b = torch.randn(1, 600, generator=generator), torch.randn(600, 130, generator=generator)
    for rows in [*range(7, 14), 33, 49]:
        out = torch.empty(rows, 130)
        multiply(row.repeat(rows, 1), b, out, threads=threads)
        assert (out == out[0]).all()


def test_a_long_sum_stays_accurate(multiply):
    generator = torch.Generator().manual_seed(0)
    a, b = torch.rand(2, 100_000, 8, generator=generator).bfloat16()
    out = torch.empty(8, 8)
    multiply(a, b, out, (True, False))
    torch.testing.assert_close(out.double(), a.double().T @ b.double(), rtol=2e-6, atol=0)


def test_float32_is_never_lowered(kernels, isa):
    a, out = torch.full((40, 64), 1 + 2**-20), torch.empty(40, 64)
    kernels.gemm((to_dlpack(a), to_dlpack(torch.eye(64))), None, to_dlpack(out), False, False, False, 1)
    assert torch.equal(out, a)
