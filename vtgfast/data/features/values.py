"""What every array of features must be, whether its rows are frames or tokens."""

import math

import numpy as np

from vtgfast.data.features.formats import Stored
from vtgfast.utils.errors import Fault, FeatureError

MAX_ROW_VALUES = 1 << 25  # all 24 layers of ViT-L/14 at 336 pixels have 14 million
MAX_CHANNELS = 1 << 17


def require_numbers(array: Stored, dimensions: tuple[int, ...], expected: str, row: str, most: int) -> None:
    """From the header alone. `row` says what the first axis counts, and `most` is its limit."""
    place, shape = array.place, array.shape
    if not array.is_numeric or len(shape) not in dimensions or 0 in shape:
        fault: Fault = "empty" if 0 in shape else "unreadable"
        raise FeatureError(f"{place}: expected numbers, {expected}, not {array.dtype} {shape}", fault)
    for size, limit, what in (
        (shape[-1], MAX_CHANNELS, "channels"),
        (shape[0] if len(shape) > 1 else 1, most, f"{row}s"),
        (math.prod(shape[1:]), MAX_ROW_VALUES, f"values a {row}"),
    ):
        if size > limit:
            raise FeatureError(f"{place}: {size:,} {what}; the limit is {limit:,}")


def as_floats(array: np.ndarray, *, keep_half: bool) -> np.ndarray:
    """Float32, or float16 if it is that and `keep_half`."""
    with np.errstate(over="ignore", invalid="ignore"):
        return array if keep_half and array.dtype == np.float16 else np.ascontiguousarray(array, np.float32)


def require_finite(array: np.ndarray, place: str, row: str, first: int = 0) -> None:
    if not (finite := np.isfinite(array).reshape(len(array), -1).all(1)).all():
        raise FeatureError(f"{place}: {row} {first + finite.argmin()} holds NaN or infinity", "non_finite")
