"""TVSum's TSV: a row for each video and annotator, with its id, its domain and a score for each frame."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from vtgfast.data.labels.durations import Durations
from vtgfast.data.labels.layouts.label_file import LabelFile
from vtgfast.data.labels.layouts.tvsum_frames import rated_query
from vtgfast.data.labels.query import Query
from vtgfast.data.labels.ratings import CLIP_SECONDS
from vtgfast.utils import limits
from vtgfast.utils.errors import InputError
from vtgfast.utils.phrases import brief
from vtgfast.utils.records import numbers

_FIRST_ROW = re.compile(r'\s*[^\t\n]{1,200}\t[^\t\n]{1,200}\t"?[1-5](?:\.\d+)?,[\d,.]+"?[ \t]*(?:\n|$)')
_ENOUGH_CHANGES = 10


def fits(source: LabelFile) -> bool:
    return bool(_FIRST_ROW.match(source.text.lstrip()))


def read(source: LabelFile) -> Iterator[Query]:
    videos: dict[str, list[tuple[str, str, str]]] = {}
    for where, line in source.lines():
        if len(cells := line.split("\t")) != 3:
            raise InputError(f"{where}: expected an id, a domain and scores, between tabs, not {brief(line)}")
        videos.setdefault(cells[0].strip(), []).append((where, cells[1], cells[2].strip('"')))
    beside = info_beside(path := Path(source.path))
    info = source.durations or Durations(beside if beside != path and beside.is_file() else None)
    for vid, rows in videos.items():
        where, domain, first = rows[0]
        if (listed := info.find(vid)) is None or listed.title is None:
            raise InputError(
                f"{where}: video {vid} needs a title and a length; give TVSum's info TSV as --durations"
            )
        if (frames := first.count(",") + 1) * len(rows) > limits.FRAME_SCORES:
            raise InputError(f"{where}: over the limit of {limits.FRAME_SCORES:,} scores for one video")
        for place, _, row in rows:
            if row.count(",") + 1 != frames:
                raise InputError(f"{place}: {row.count(',') + 1} scores, but {where} has {frames}")
        scores = np.array([numbers(row.split(","), "a score", place) for place, _, row in rows])
        yield rated_query(
            vid, listed.title, domain, scores, _exact_length(scores, listed.duration), where, source
        )


def info_beside(path: Path) -> Path:
    """Where the release has the titles and lengths for the scores in `path`."""
    return path.with_name(path.name.replace("anno", "info"))


def _exact_length(scores: np.ndarray, length: float) -> float:
    """The info TSV gives whole seconds. Scores change only between clips, which tells the fraction."""
    changes = np.flatnonzero((np.diff(scores) != 0).any(0))[:1000] + 1
    if len(changes) < _ENOUGH_CHANGES or length % 1 or length < CLIP_SECONDS:
        return length
    lengths = length + np.linspace(-1, 1, 201)
    steps = scores.shape[1] * CLIP_SECONDS / lengths[:, None]
    # About their mean, since the release's edges all lie up to a frame late.
    misses = (changes - (changes / steps).round() * steps).std(1)
    return float(lengths[misses.argmin()]) if misses.min() < min(1, steps.min() / 10) else length
