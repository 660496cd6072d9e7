"""TVSum's scores for frames, as scores for its clips of 2 s."""

import numpy as np

from vtgfast.data.labels.durations import read_duration
from vtgfast.data.labels.layouts.label_file import LabelFile
from vtgfast.data.labels.query import Query, read_name, read_sentence
from vtgfast.data.labels.ratings import CLIP_SECONDS, read_ratings
from vtgfast.utils.errors import InputError

_AGREEING = 0.8


def rated_query(
    vid: str, title: str, domain: str, scores: np.ndarray, length: float, where: str, source: LabelFile
) -> Query:
    """From `scores` [annotators, frames] of a video of `length` seconds."""
    vid, ratings = read_name(vid, "the video's id", where), None
    if source.wants("tvsum"):
        read_duration(length, where)
        if not ((scores >= 1) & (scores <= 5)).all():
            raise InputError(f"{where}: a frame's score is not from 1 to 5")
        if not CLIP_SECONDS <= length <= scores.shape[1] * CLIP_SECONDS:
            raise InputError(f"{where}: {scores.shape[1]} frames in {length:g} s do not make clips of 2 s")
        ratings = read_ratings({"label": _clip_scores(scores, length).tolist()}, "tvsum", where)
    return Query(vid, vid, read_sentence(title, where), None, (), where, domain.strip() or None, ratings)


def _clip_scores(scores: np.ndarray, length: float) -> np.ndarray:
    """[clips, annotators]: the mean over each whole clip's frames.

    People rated clips, and the release copies each rating to frames with edges a frame or so off. A mean of
    2.98 would fall on the other side of a median of 3, so a score that nearly all the frames have is kept.
    """
    step = scores.shape[1] * CLIP_SECONDS / length
    edges = np.floor(np.arange(int(length // CLIP_SECONDS) + 1) * step + 0.5).astype(np.int64)
    scores, sizes = scores[:, : edges[-1]], np.diff(edges)
    middle = scores[:, edges[:-1] + sizes // 2]
    agreeing = np.add.reduceat(scores == middle.repeat(sizes, 1), edges[:-1], 1, dtype=np.int64) / sizes
    return np.where(agreeing >= _AGREEING, middle, np.add.reduceat(scores, edges[:-1], 1) / sizes).T
