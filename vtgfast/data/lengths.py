"""Durations from the features, for labels that give none."""

import dataclasses
from collections.abc import Sequence

from vtgfast.data.arrays import Features
from vtgfast.data.errors import InputError, located
from vtgfast.data.features import open_features, stored_duration
from vtgfast.data.layouts.query import Query, first_of_each_video
from vtgfast.data.rates import Timing, stated_rate
from vtgfast.data.streams import Streams


def with_durations(
    queries: Sequence[Query], features: Features | Sequence[Features], fps: float | None = None
) -> list[Query]:
    """The queries, with any missing duration taken from the features. Only their headers are read."""
    if all(query.duration for query in queries):
        return list(queries)
    sources = open_features(features)
    fps, streams = stated_rate(fps, sources), Streams(sources, None)
    lengths: dict[str, int] = {}
    for query in first_of_each_video(query for query in queries if fps is None or not query.duration):
        with located(query.where), streams.open(query.vid) as video:
            lengths[query.vid] = video.length
    if fps is None:
        if not (timing := Timing(queries, lengths)):
            raise InputError("durations follow from the features only at a known rate; give --fps")
        fps = timing.inferred_rate()
    return [
        q
        if q.duration
        else dataclasses.replace(q, duration=stored_duration(sources, q.vid) or lengths[q.vid] / fps)
        for q in queries
    ]
