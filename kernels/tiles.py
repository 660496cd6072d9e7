"""Each kernel's tiles. The first serves wherever nothing is timed; tuning tries them all.

Each costs a compilation at first use, unless it differs from another only in `resident`.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .launch import INTERPRETED


class Tile(NamedTuple):
    """A product's rows, columns and inner step, with the warps and pipeline stages that compute it."""

    m: int
    n: int
    k: int
    warps: int
    stages: int
    resident: int = 1  # programs to aim for on each multiprocessor, where a sum can be cut into runs

    def constants(self) -> dict[str, int]:
        return {"BM": self.m, "BN": self.n, "BK": self.k, "num_warps": self.warps, "num_stages": self.stages}


class Choices(NamedTuple):
    hopper: list[Tile]  # half types on compute capability 9.0
    half: list[Tile]  # half types elsewhere; the first here and in `single` fit 99 KB of shared memory
    single: list[Tile]  # float32


class Gpu(NamedTuple):
    hopper: bool
    processors: int


Tiles = Mapping[str, Tile]
Candidates = Mapping[str, Sequence[Tile]]

# Each pass may get any of its tiles whatever the other got, so what they share is the same in all:
# - the three kernels of `soft_assign` that compute the same weights have one `k`, and one instruction, which
#   takes an `m` of at least 64 on Hopper and of less elsewhere;
# - the assignments' sides divide the codes' padding, and the gate's scores come in runs of 16 frames.
TILES = {
    "word_gate_project": Choices(
        [Tile(128, 128, 64, 8, 3), Tile(64, 128, 64, 4, 4), Tile(128, 256, 64, 8, 3)],
        [Tile(128, 128, 32, 8, 3), Tile(128, 128, 64, 8, 3), Tile(64, 128, 32, 4, 4)],
        [Tile(64, 64, 32, 4, 3), Tile(128, 64, 32, 8, 3)],
    ),
    "word_gate_score": Choices(
        [Tile(4, 512, 1, 1, 1), Tile(8, 512, 1, 4, 1), Tile(2, 512, 1, 1, 1)],
        [Tile(4, 512, 1, 1, 1), Tile(8, 512, 1, 4, 1), Tile(2, 512, 1, 1, 1)],
        [Tile(4, 512, 1, 1, 1), Tile(8, 512, 1, 4, 1), Tile(2, 512, 1, 1, 1)],
    ),
    "word_gate_apply": Choices(
        [Tile(64, 64, 32, 4, 1), Tile(64, 128, 32, 4, 1), Tile(32, 128, 32, 4, 1)],
        [Tile(64, 64, 32, 4, 1), Tile(32, 128, 32, 4, 1)],
        [Tile(32, 64, 32, 4, 1), Tile(64, 64, 32, 4, 1)],
    ),
    "word_gate_apply_backward": Choices(
        [Tile(64, 64, 32, 4, 1), Tile(32, 64, 32, 4, 1), Tile(64, 128, 32, 8, 1)],
        [Tile(32, 64, 32, 4, 1), Tile(64, 64, 32, 8, 1)],
        [Tile(32, 64, 32, 4, 1), Tile(32, 32, 32, 4, 1)],
    ),
    "word_gate_score_backward": Choices(
        [Tile(8, 128, 1, 1, 1), Tile(16, 128, 1, 1, 1), Tile(8, 256, 1, 2, 1)],
        [Tile(8, 128, 1, 1, 1), Tile(16, 128, 1, 1, 1), Tile(8, 256, 1, 2, 1)],
        [Tile(8, 128, 1, 1, 1), Tile(16, 128, 1, 1, 1), Tile(8, 256, 1, 2, 1)],
    ),
    "word_gate_words_backward": Choices(
        [Tile(64, 64, 64, 4, 4), Tile(64, 32, 128, 4, 3)],
        [Tile(64, 64, 64, 4, 3), Tile(32, 64, 64, 4, 3)],
        [Tile(64, 64, 32, 4, 2), Tile(32, 64, 32, 4, 3)],
    ),
    "word_gate_frames_backward": Choices(
        [Tile(128, 128, 64, 8, 3), Tile(128, 128, 64, 8, 3, 2), Tile(64, 128, 64, 4, 3, 2)],
        [Tile(128, 64, 32, 4, 3), Tile(128, 64, 32, 4, 3, 2), Tile(128, 128, 32, 8, 3)],
        [Tile(64, 64, 32, 4, 2), Tile(64, 64, 32, 4, 2, 2)],
    ),
    "codes_project": Choices(
        [Tile(16, 256, 64, 8, 3), Tile(16, 256, 64, 4, 3), Tile(16, 256, 128, 8, 2)],
        [Tile(16, 128, 64, 4, 3), Tile(16, 256, 64, 8, 2)],
        [Tile(16, 128, 32, 4, 2), Tile(16, 128, 32, 8, 3)],
    ),
    "codes_backward": Choices(
        [Tile(32, 32, 128, 4, 3), Tile(16, 32, 256, 4, 3), Tile(64, 64, 64, 4, 4)],
        [Tile(32, 32, 128, 4, 3), Tile(16, 32, 256, 4, 2)],
        [Tile(32, 32, 64, 4, 2), Tile(32, 32, 32, 4, 3)],
    ),
    "codebook_assign_search": Choices(
        [Tile(128, 64, 256, 8, 2), Tile(128, 128, 256, 8, 2), Tile(64, 64, 256, 4, 2, 2)],
        [Tile(64, 32, 256, 4, 2), Tile(64, 32, 256, 4, 2, 2), Tile(128, 64, 256, 8, 2)],
        [Tile(64, 64, 32, 4, 3), Tile(64, 64, 32, 4, 3, 2)],
    ),
    "soft_assign_mix": Choices(
        [Tile(128, 64, 256, 8, 2), Tile(64, 64, 256, 4, 2)],
        [Tile(32, 32, 256, 4, 2), Tile(32, 64, 256, 4, 2)],
        [Tile(32, 32, 32, 8, 2), Tile(32, 64, 32, 8, 2)],
    ),
    "soft_assign_frames_backward": Choices(
        [Tile(128, 32, 256, 8, 2), Tile(64, 32, 256, 4, 2)],
        [Tile(32, 32, 256, 4, 2), Tile(32, 32, 256, 8, 2)],
        [Tile(32, 32, 32, 8, 1), Tile(32, 32, 32, 8, 2)],
    ),
    "soft_assign_codes_backward": Choices(
        [Tile(128, 32, 256, 8, 3), Tile(128, 32, 256, 8, 2)],
        [Tile(32, 32, 256, 4, 2), Tile(32, 32, 256, 4, 2, 2)],
        [Tile(32, 16, 32, 8, 1), Tile(32, 16, 32, 8, 1, 2)],
    ),
    "soft_assign_weigh": Choices(
        [Tile(128, 128, 64, 8, 3), Tile(64, 128, 64, 4, 3), Tile(64, 128, 64, 4, 2)],
        [Tile(64, 128, 32, 4, 3), Tile(128, 128, 32, 8, 3)],
        [Tile(32, 128, 32, 8, 2), Tile(64, 128, 32, 8, 2)],
    ),
    "soft_assign_combine": Choices(
        [Tile(64, 128, 64, 4, 4), Tile(128, 128, 64, 8, 4), Tile(64, 64, 128, 4, 3)],
        [Tile(64, 128, 32, 4, 4), Tile(64, 64, 64, 4, 3)],
        [Tile(64, 64, 32, 4, 3), Tile(32, 64, 32, 4, 3)],
    ),
    "soft_assign_logits_backward": Choices(
        [Tile(64, 128, 64, 4, 3), Tile(128, 128, 64, 8, 3), Tile(64, 64, 64, 4, 3)],
        [Tile(64, 64, 32, 4, 3), Tile(64, 128, 32, 8, 3)],
        [Tile(64, 64, 32, 8, 2), Tile(32, 64, 32, 4, 3)],
    ),
    "soft_assign_products_backward": Choices(
        [Tile(128, 128, 64, 8, 3), Tile(128, 128, 64, 8, 3, 2), Tile(64, 128, 64, 4, 4, 2)],
        [Tile(64, 128, 32, 4, 3, 2), Tile(128, 128, 32, 8, 3)],
        [Tile(64, 64, 16, 8, 2), Tile(64, 64, 16, 8, 2, 2)],
    ),
    "conv_pyramid_stage": Choices(
        [Tile(64, 256, 64, 8, 3), Tile(32, 256, 64, 4, 3), Tile(128, 256, 64, 8, 3)],
        [Tile(32, 256, 32, 4, 3), Tile(64, 256, 32, 8, 3)],
        [Tile(32, 256, 16, 8, 2), Tile(16, 256, 16, 4, 2)],
    ),
    "conv_pyramid_stage_backward": Choices(
        [Tile(64, 256, 64, 8, 3), Tile(32, 256, 64, 8, 3), Tile(16, 256, 64, 4, 2)],
        [Tile(32, 256, 32, 8, 3), Tile(16, 256, 32, 4, 3)],
        [Tile(32, 256, 16, 8, 2), Tile(16, 256, 16, 8, 2)],
    ),
    "conv_pyramid_products_backward": Choices(
        [Tile(128, 128, 64, 8, 3), Tile(128, 128, 64, 8, 3, 2), Tile(64, 128, 64, 4, 3, 2)],
        [Tile(64, 128, 32, 4, 3), Tile(64, 128, 32, 4, 3, 2), Tile(128, 128, 32, 8, 3)],
        [Tile(64, 64, 16, 8, 2), Tile(64, 64, 16, 8, 2, 2)],
    ),
    "normed_linear_apply": Choices(
        [Tile(128, 256, 64, 8, 3), Tile(64, 256, 64, 4, 2), Tile(64, 256, 32, 4, 4)],
        [Tile(64, 256, 32, 8, 3), Tile(128, 256, 32, 8, 3), Tile(64, 128, 32, 4, 3)],
        [Tile(32, 128, 32, 8, 2), Tile(64, 128, 32, 8, 2)],
    ),
    "normed_linear_tokens_backward": Choices(
        [Tile(64, 256, 64, 8, 3), Tile(32, 256, 64, 4, 2), Tile(64, 256, 64, 16, 3)],
        [Tile(32, 256, 32, 8, 3), Tile(16, 256, 32, 4, 3)],
        [Tile(16, 256, 16, 8, 2), Tile(32, 256, 16, 8, 2)],
    ),
    "normed_linear_sums_backward": Choices(
        [Tile(256, 64, 64, 8, 5), Tile(256, 64, 64, 16, 7), Tile(128, 64, 64, 4, 5, 2)],
        [Tile(128, 64, 32, 8, 5), Tile(128, 64, 32, 8, 5, 2), Tile(256, 64, 32, 8, 5)],
        [Tile(64, 32, 32, 8, 3), Tile(64, 32, 32, 8, 3, 2)],
    ),
}


def candidates(like: Tensor) -> Candidates:
    return _of_kind(_kind(like))[0]


def table(like: Tensor) -> Tiles:
    """Each kernel's first tile."""
    return _of_kind(_kind(like))[1]


def _kind(like: Tensor) -> str:
    if like.dtype == torch.float32:
        return "single"
    return "hopper" if gpu(like.device).hopper else "half"


@functools.cache
def _of_kind(kind: str) -> tuple[Candidates, Tiles]:
    found = {name: getattr(choices, kind) for name, choices in TILES.items()}
    return found, {name: tiles[0] for name, tiles in found.items()}


@functools.cache
def gpu(device: torch.device) -> Gpu:
    if INTERPRETED:
        return Gpu(hopper=False, processors=4)
    properties = torch.cuda.get_device_properties(device)
    return Gpu(properties.major == 9, properties.multi_processor_count)
