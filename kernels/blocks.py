"""What kernels share: tiles of row-major matrices, and their products."""

from typing import TypeAlias

import triton
import triton.language as tl

from .launch import INTERPRETED

Pointer: TypeAlias = tl.tensor
Pointers: TypeAlias = tl.tuple
Block: TypeAlias = tl.tensor


@triton.jit
def program() -> Block:
    # Widened before it meets a stride.
    return tl.program_id(0).to(tl.int64)


@triton.jit
def real_rows(mask: Pointer, rows: Block, inside: Block) -> Block:
    """Which of `rows` exist and are not padding; `mask` may be None."""
    if mask is not None:
        inside = inside & (tl.load(mask + rows, inside, other=0) != 0)
    return inside


@triton.jit
def any_of(flags: Block) -> Block:
    return tl.max(flags.to(tl.int32)) != 0


@triton.jit
def load(matrix: Pointer, rows: Block, real: Block, columns: Block, width: Block) -> Block:
    """A tile, with zeros past the last column and in rows that are not `real`."""
    inside = real[:, None] & (columns < width)[None, :]
    return tl.load(matrix + rows.to(tl.int64)[:, None] * width + columns[None, :], inside, other=0.0)


@triton.jit
def store(matrix: Pointer, rows: Block, real: Block, columns: Block, width: Block, tile: Block) -> None:
    inside = real[:, None] & (columns < width)[None, :]
    tl.store(matrix + rows.to(tl.int64)[:, None] * width + columns[None, :], tile, inside)


@triton.jit
def add_to(
    matrix: Pointer, rows: Block, real: Block, columns: Block, WIDTH: tl.constexpr, tile: Block
) -> None:
    inside = real[:, None] & (columns < WIDTH)[None, :]
    tl.atomic_add(matrix + rows.to(tl.int64)[:, None] * WIDTH + columns[None, :], tile, inside, sem="relaxed")


@triton.jit
def load_vector(vector: Pointer, columns: Block, WIDTH: tl.constexpr) -> Block:
    return tl.load(vector + columns, columns < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def add_to_vector(vector: Pointer, columns: Block, width: Block, values: Block) -> None:
    tl.atomic_add(vector + columns, values, columns < width, sem="relaxed")


@triton.jit
def dot(a: Block, b: Block, total: Block) -> Block:
    """`total + a @ b` on tensor cores, in the dtype of `b`, summed in float32."""
    a = a.to(b.dtype)
    if INTERPRETED:  # its bfloat16 product is wrong
        a, b = a.to(tl.float32), b.to(tl.float32)
    # Three TF32 products are as exact as one in float32. The setting means nothing to half types.
    return tl.dot(a, b, total, input_precision="tf32x3")


@triton.jit
def rows_by_rows(
    x: Pointer,
    rows: Block,
    real: Block,
    y: Pointer,
    others: Block,
    others_real: Block,
    width: Block,
    BK: tl.constexpr,
    wanted: Block = True,
) -> Block:
    """`x[rows] @ y[others].T`, as a linear layer computes it; or zeros, at no cost, if not `wanted`."""
    total = tl.zeros((rows.shape[0], others.shape[0]), tl.float32)
    for first in range(0, tl.where(wanted, width, 0), BK):
        inner = first + tl.arange(0, BK)
        total = dot(load(x, rows, real, inner, width), load(y, others, others_real, inner, width).T, total)
    return total


@triton.jit
def rows_by_columns(
    total: Block,
    x: Pointer,
    rows: Block,
    real: Block,
    y: Pointer,
    columns: Block,
    depth: Block,
    WIDTH: tl.constexpr,
    BK: tl.constexpr,
    wanted: Block = True,
    EVERY: tl.constexpr = 1,
) -> Block:
    """`total + x[rows] @ y[::EVERY, columns]`, a linear layer's input gradient; `total` if not `wanted`."""
    for first in range(0, tl.where(wanted, depth, 0), BK):
        inner = first + tl.arange(0, BK)
        right = load(y, inner * EVERY, inner < depth, columns, WIDTH)
        total = dot(load(x, rows, real, inner, depth), right, total)
    return total


@triton.jit
def columns_by_columns(
    x: Pointer,
    x_columns: Block,
    y: Pointer,
    y_columns: Block,
    mask: Pointer,
    first: Block,
    last: Block,
    x_width: Block,
    Y_WIDTH: tl.constexpr,
    BK: tl.constexpr,
) -> Block:
    """`x[:, x_columns].T @ y[:, y_columns]` over the real rows in [first, last): a weight gradient."""
    total = tl.zeros((x_columns.shape[0], y_columns.shape[0]), tl.float32)
    x += first * x_width
    y += first * Y_WIDTH
    if mask is not None:
        mask += first
    count = (last - first).to(tl.int32)
    for offset in range(0, count, BK):
        rows = offset + tl.arange(0, BK)
        real = real_rows(mask, rows, rows < count)
        left = load(x, rows, real, x_columns, x_width).to(y.dtype.element_ty)
        total = dot(left.T, load(y, rows, real, y_columns, Y_WIDTH), total)
    return total


@triton.jit
def tile_at(index: Block, WIDTH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr) -> tuple[Block, Block]:
    """Rows and columns of a matrix's tile. Neighbouring tiles share rows, which then come from the cache."""
    ACROSS: tl.constexpr = (WIDTH + BN - 1) // BN
    return index // ACROSS * BM + tl.arange(0, BM), (index % ACROSS).to(tl.int32) * BN + tl.arange(0, BN)
