"""What both assignments share: the projected codes, their gradient, and frames' products with them.

The codes are padded to whole tiles with rows of infinite length, so that loops over them need no masks.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import blocks
from .blocks import Block, Pointer
from .launch import Kernel, cdiv, floats, padded_width, split, zeroed
from .tiles import gpu, tile

_MOST_RUNS = 8
PADDING = 256  # rows; a multiple of every tile's height and step


@triton.jit
def whole(x: Pointer, first: Block, columns: Block, ROWS: tl.constexpr, D: tl.constexpr) -> Block:
    """A tile whose rows all exist."""
    places = tl.arange(0, ROWS)[:, None] * D + columns[None, :]
    return tl.load(x + tl.cast(first, tl.int64) * D + places, columns[None, :] < D, other=0.0)


@triton.jit
def products(
    x_tile: Block,
    x: Pointer,
    x_first: Block,
    y_tile: Block,
    y: Pointer,
    y_first: Block,
    x_rows: Block,
    D: tl.constexpr,
) -> Block:
    """The products of two runs of rows, given each one's first tile. `x_rows` is None if `x` is padded."""
    BM: tl.constexpr = x_tile.shape[0]
    BN: tl.constexpr = y_tile.shape[0]
    BK: tl.constexpr = x_tile.shape[1]
    if D <= BK:
        total = blocks.dot(x_tile, y_tile.T, tl.zeros((BM, BN), tl.float32))
    else:
        rows, others = x_first + tl.arange(0, BM), y_first + tl.arange(0, BN)
        inside = rows >= 0 if x_rows is None else rows < x_rows
        total = blocks.rows_by_rows(x, rows, inside, y, others, others >= 0, D, BK)
    return total


@Kernel
def codes_project(
    codebook: Pointer,
    weight: Pointer,
    bias: Pointer,
    codes: Pointer,
    norms: Pointer,
    counts: Pointer,
    K: tl.int32,
    C: tl.constexpr,
    D: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """The codes, and the squared lengths of them as rounded. Clears `counts`, to save a launch."""
    rows = blocks.program() * BM + tl.arange(0, BM)
    norm = tl.zeros((BM,), tl.float32)
    for first in range(0, D, BN):
        columns = first + tl.arange(0, BN)
        if weight is None:
            code = blocks.load(codebook, rows, rows < K, columns, D).to(tl.float32)
        else:
            code = blocks.rows_by_rows(codebook, rows, rows < K, weight, columns, columns < D, C, BK)
        if bias is not None:
            code += blocks.load_vector(bias, columns, D)[None, :]
        rounded = tl.where(rows[:, None] < K, code, 0.0).to(codes.dtype.element_ty)
        blocks.store(codes, rows, rows >= 0, columns, D, rounded)
        code = rounded.to(tl.float32)
        norm += tl.sum(code * code, 1)
    tl.store(norms + rows, tl.where(rows < K, norm, float("inf")))
    if counts is not None:
        tl.store(counts + rows, 0, rows < K)


@triton.jit
def _gradient(
    d_codes: Pointer, d_norms: Pointer, codes: Pointer, rows: Block, K: Block, columns: Block, D: tl.constexpr
) -> Block:
    """A tile of the codes' gradient, with what reaches them through their squared lengths, if anything."""
    total = blocks.load(d_codes, rows, rows < K, columns, D)
    if d_norms is not None:
        code = blocks.load(codes, rows, rows < K, columns, D).to(tl.float32)
        total += 2 * tl.load(d_norms + rows, rows < K, other=0.0)[:, None] * code
    return total


@Kernel
def codes_backward(
    d_codes: Pointer,
    d_norms: Pointer,
    codes: Pointer,
    codebook: Pointer,
    weight: Pointer,
    d_codebook: Pointer,
    d_weight: Pointer,
    d_bias: Pointer,
    partials: Pointer,
    arrivals: Pointer,
    K: tl.int32,
    runs: tl.int32,
    run: tl.int32,
    C: tl.constexpr,
    D: tl.constexpr,
    MOST_RUNS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """The gradients of weight and bias, summed in runs of codes; then that of the codebook."""
    TILES: tl.constexpr = ((D + BM - 1) // BM) * ((C + BN - 1) // BN)
    index = tl.program_id(0)
    if index < runs * TILES:
        rows, columns = blocks.tile_at(index % TILES, C, BM, BN)
        total, row_total = tl.zeros((BM, BN), tl.float32), tl.zeros((BM,), tl.float32)
        for first in range(index // TILES * run, tl.minimum(index // TILES * run + run, K), BK):
            some = first + tl.arange(0, BK)
            upstream = _gradient(d_codes, d_norms, codes, some, K, rows, D)
            if weight is not None:
                entries = blocks.load(codebook, some, some < K, columns, C)
                total = blocks.dot(upstream.to(entries.dtype).T, entries, total)
            row_total += tl.sum(upstream, 0)
        PARTIAL: tl.constexpr = BM * BN + BM
        cells, ends = tl.arange(0, BM)[:, None] * BN + tl.arange(0, BN)[None, :], BM * BN + tl.arange(0, BM)
        partials += (index % TILES * runs).to(tl.int64) * PARTIAL
        tl.store(partials + index // TILES * PARTIAL + cells, total)
        tl.store(partials + index // TILES * PARTIAL + ends, row_total)
        if blocks.last_to_arrive(arrivals + index % TILES, runs):
            total, row_total = tl.zeros((BM, BN), tl.float32), tl.zeros((BM,), tl.float32)
            for part in tl.static_range(MOST_RUNS):
                total += tl.load(
                    partials + part * PARTIAL + cells, part < runs, other=0.0, cache_modifier=".cg"
                )
                row_total += tl.load(
                    partials + part * PARTIAL + ends, part < runs, other=0.0, cache_modifier=".cg"
                )
            if weight is not None:
                blocks.store(d_weight, rows, rows < D, columns, C, total)
            if d_bias is not None:
                tl.store(d_bias + rows, row_total, (rows < D) & (tl.min(columns) == 0))
    else:
        own, channels = blocks.tile_at(index - runs * TILES, C, BM, BN)
        if weight is None:
            d_entries = _gradient(d_codes, d_norms, codes, own, K, channels, D)
        else:
            d_entries = tl.zeros((BM, BN), tl.float32)
            for first in range(0, D, BK):
                inner = first + tl.arange(0, BK)
                right = blocks.load(weight, inner, inner < D, channels, C)
                d_entries = blocks.dot(_gradient(d_codes, d_norms, codes, own, K, inner, D), right, d_entries)
        blocks.store(d_codebook, own, own < K, channels, C, d_entries)


def padded(rows: int) -> int:
    return cdiv(rows, PADDING) * PADDING


def allocate_codes(z: Tensor, codebook: Tensor) -> tuple[Tensor, Tensor]:
    rows = padded(codebook.shape[0])
    return z.new_empty(rows, z.shape[2]), floats(z, rows)


def project(
    codebook: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    codes: Tensor,
    norms: Tensor,
    counts: Tensor | None = None,
) -> None:
    (K, C), D = codebook.shape, codes.shape[1]
    t = tile("codes_project", codebook)
    t = t._replace(n=min(t.n, padded_width(D)))
    codes_project(padded(K) // t.m, codebook, weight, bias, codes, norms, counts, K, C, D, **t.constants())


def zeroed_gradient(z: Tensor, codebook: Tensor) -> tuple[Tensor, ...]:
    """Where the gradients of the codes and their norms are summed, and counters for `project_backward`."""
    (K, C), D, t = codebook.shape, z.shape[2], tile("codes_backward", z)
    return zeroed(z, K * D, K, cdiv(D, t.m) * cdiv(C, t.n))


def project_backward(
    d_codes: Tensor,
    d_norms: Tensor | None,
    arrivals: Tensor,
    codes: Tensor,
    codebook: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
) -> list[Tensor | None]:
    (K, C), D = codebook.shape, codes.shape[1]
    gradients = [x if x is None else torch.empty_like(x) for x in (codebook, weight, bias)]
    t = tile("codes_backward", codebook)
    tiles = cdiv(D, t.m) * cdiv(C, t.n)
    runs, run = split(K, t.k, min(t.resident * gpu(codebook.device).processors // tiles, _MOST_RUNS))
    if weight is None and bias is None:
        runs = 0
    partials = floats(codes, tiles * runs, t.m * t.n + t.m)
    codes_backward(
        runs * tiles + cdiv(K, t.m) * cdiv(C, t.n),
        *(d_codes, d_norms, codes, codebook, weight, *gradients, partials, arrivals),
        *(K, runs, run, C, D, _MOST_RUNS),
        **t.constants(),
    )
    return gradients
