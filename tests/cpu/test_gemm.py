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


def check(kernels, rows, columns, depth, layout, epilogue, threads=1):
    generator = torch.Generator().manual_seed(rows + columns + depth)
    shapes = (rows, depth), (depth, columns), (columns,), (rows, columns)
    a, b, bias, before = (torch.randint(-8, 9, shape, generator=generator).float() for shape in shapes)
    out, buffer = fenced(before if epilogue == "accumulate" else torch.full_like(before, torch.nan))
    operands = (to_dlpack(fenced(x.T if flag else x)[0]) for x, flag in zip((a, b), layout, strict=True))
    given_bias = to_dlpack(fenced(bias)[0]) if epilogue == "bias" else None

    kernels.gemm(*operands, given_bias, to_dlpack(out), *layout, epilogue == "accumulate", threads)

    expected = a @ b + {"none": 0, "bias": bias, "accumulate": before}[epilogue]
    assert torch.equal(out, expected), (rows, columns, depth, epilogue)
    assert buffer[:GUARD].isnan().all()
    assert buffer[-GUARD:].isnan().all()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_around_every_tile_edge(kernels, isa, layout):
    epilogues = itertools.cycle(["none", "bias", "accumulate"])
    depths = itertools.cycle([1, 3, 4, 5, 18])
    for rows in [1, 2, 3, 4, 5, 6, 7, 47, 48, 49]:
        for columns in [1, 3, 4, 7, 8, 9, 15, 16, 17, 63, 64, 65, 130]:
            check(kernels, rows, columns, next(depths), layout, next(epilogues))


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_across_cache_blocks_and_threads(kernels, isa, layout, threads):
    check(kernels, 55, 531, 257, layout, "bias", threads)
    check(kernels, 13, 290, 1025, layout, "accumulate", threads)
    check(kernels, 301, 9, 513, layout, "none", threads)


@pytest.mark.parametrize("epilogue", ["none", "bias", "accumulate"])
def test_few_rows_times_a_large_transposed_matrix(kernels, isa, epilogue):
    for rows in [1, 7, 16, 17, 30, 63, 64, 65]:
        check(kernels, rows, 263, 270, (False, True), epilogue, threads=2)


@pytest.mark.parametrize("epilogue", ["none", "bias", "accumulate"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_empty_extents(kernels, isa, layout, epilogue):
    for extent in [(0, 5, 5), (5, 0, 5), (5, 5, 0)]:
        check(kernels, *extent, layout, epilogue)


@pytest.mark.parametrize("threads", [1, 3])
def test_equal_rows_give_equal_bits(kernels, isa, threads):
    generator = torch.Generator().manual_seed(0)
    row, b = torch.randn(1, 600, generator=generator), torch.randn(600, 130, generator=generator)
    for rows in range(7, 14):
        out = torch.empty(rows, 130)
        kernels.gemm(
            to_dlpack(row.repeat(rows, 1)), to_dlpack(b), None, to_dlpack(out), False, False, False, threads
        )
        assert (out == out[0]).all()


def test_a_long_sum_stays_accurate(kernels, isa):
    generator = torch.Generator().manual_seed(0)
    a, b = torch.rand(2, 100_000, 8, generator=generator)
    out = torch.empty(8, 8)
    kernels.gemm(to_dlpack(a), to_dlpack(b), None, to_dlpack(out), True, False, False, 1)
    torch.testing.assert_close(out.double(), a.double().T @ b.double(), rtol=2e-6, atol=0)
