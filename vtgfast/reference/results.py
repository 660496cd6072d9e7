"""What the ops with several results return."""

from typing import NamedTuple

from torch import Tensor


class Spans(NamedTuple):
    """First frame, last frame (inclusive) and score of each span."""

    start: Tensor
    end: Tensor
    score: Tensor


class Ranking(NamedTuple):
    """Windows from best to worst: `scores[b, i]` is the final score of window `order[b, i]`."""

    order: Tensor
    scores: Tensor


class Assignment(NamedTuple):
    """Each frame's nearest code, and what training needs from that choice."""

    indices: Tensor
    quantized: Tensor
    codebook_loss: Tensor
    commitment_loss: Tensor
    counts: Tensor


class Pyramid(NamedTuple):
    """All levels joined along time, which positions are real, and each level's length."""

    features: Tensor
    mask: Tensor
    sizes: tuple[int, ...]
