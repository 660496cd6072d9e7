"""The sanity check of arXiv 2207.14698: a video cut into pieces, which are put in another order."""

import zlib

import numpy as np
from numpy.typing import ArrayLike

LONGEST_PIECE = 24


def piece_length(lengths: ArrayLike) -> int:
    """A quarter of the typical video, capped: the released code's 8 on Charades and 24 on ActivityNet."""
    return int(np.clip(np.round(np.median(np.asarray(lengths)) / 4), 1, LONGEST_PIECE))


def scrambled_order(vid: str, length: int, *, piece: int, seed: int) -> np.ndarray:
    """The frames' new order, which is the old one only if the video is a single piece."""
    pieces = np.split(np.arange(length), range(piece, length, piece))
    rng = np.random.default_rng([seed, zlib.crc32(vid.encode(errors="replace"))])
    order = np.arange(len(pieces))
    while len(order) > 1 and (np.diff(order) == 1).all():
        rng.shuffle(order)
    return np.concatenate([pieces[index] for index in order])
