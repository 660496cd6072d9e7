"""Annotation files: Moment-DETR jsonl, and the JSON by video of Charades-CD and ActivityNet."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vtgfast.data.errors import InputError, brief
from vtgfast.data.files import PathLike, field, number, read_records, write_records
from vtgfast.data.ratings import Benchmark, Ratings, read_ratings

Window = tuple[float, float]

_NO_WINDOWS = ("tvsum", "youtube")


@dataclasses.dataclass(frozen=True)
class Query:
    """A sentence about a video, and its true windows in seconds, as the file gives them."""

    qid: int | str
    vid: str
    text: str
    duration: float | None = None
    windows: tuple[Window, ...] = ()
    where: str = dataclasses.field(default="", compare=False)  # file and line, for messages
    domain: str | None = None
    ratings: Ratings | None = None


def read_queries(path: PathLike, *, labelled: bool = True, ratings: Benchmark | None = None) -> list[Query]:
    """The queries of an annotation file. Unless `labelled`, no labels are read.

    With `ratings`, that benchmark's scores for clips are read too; "tvsum" and "youtube" have no windows.
    """
    records = read_records(path)
    first = records[0][1]
    if len(records) == 1 and "qid" not in first and any(isinstance(v, dict) for v in first.values()):
        if ratings in _NO_WINDOWS:
            queries = [_from_line(*_as_line(path, vid, first), labelled, ratings) for vid in first]
        else:
            queries = list(_from_videos(path, first, labelled))
    else:
        queries = [_from_line(where, record, labelled, ratings) for where, record in records]
    if not queries:
        raise InputError(f"{path}: the file has no queries")
    seen: dict[str, Query] = {}
    for query in queries:
        if (earlier := seen.setdefault(str(query.qid), query)) is not query:
            raise InputError(f"{query.where}: qid {query.qid!r} is already used ({earlier.where})")
    return queries


def write_queries(path: PathLike, queries: Sequence[Query]) -> None:
    """Write Moment-DETR jsonl."""
    records = [
        {"qid": q.qid, "query": q.text, "duration": q.duration, "vid": q.vid, "relevant_windows": q.windows}
        | ({"domain": q.domain} if q.domain else {})
        | (q.ratings.fields() if q.ratings else {})
        for q in queries
    ]
    write_records(path, records)


def read_window(value: Any, where: str) -> Window:
    if not isinstance(value, list) or len(value) != 2:
        raise InputError(f"{where}: a window must be [start, end], as in [[2.5, 9]], not {brief(value)}")
    return number(value[0], "a window's start", where), number(value[1], "a window's end", where)


def read_id(record: dict[str, Any], key: str, where: str) -> int | str:
    value = record.get(key)
    if isinstance(value, float) and value.is_integer():  # as data frames write whole numbers
        return int(value)
    value = field(record, key, (str, int), where)
    if isinstance(value, str) and not (value := value.strip()):
        raise InputError(f"{where}: {key!r} is empty")
    return value


def _from_line(where: str, record: dict[str, Any], labelled: bool, benchmark: Benchmark | None) -> Query:
    qid, vid = read_id(record, "qid", where), str(read_id(record, "vid", where))
    timed = benchmark not in _NO_WINDOWS
    windows = field(record, "relevant_windows", list, where) if labelled and timed else []
    if labelled and timed and not windows:
        raise InputError(f"{where}: 'relevant_windows' is empty")
    # Rated clips have no times, and TVSum's "duration" counts them.
    text, duration = (
        field(record, "query", str, where),
        _duration(record.get("duration"), where) if timed else None,
    )
    domain = None if record.get("domain") is None else str(record["domain"]).strip() or None
    ratings = read_ratings(record, benchmark, where) if labelled and benchmark else None
    return Query(
        qid, vid, text, duration, tuple(read_window(w, where) for w in windows), where, domain, ratings
    )


def _as_line(path: PathLike, vid: str, videos: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """A video of R2-Tuning's JSON for TVSum or YouTube Highlights, whose query is also its domain."""
    video = field(videos, vid, dict, str(path))
    info = video.get("info")
    topic = info[5] if isinstance(info, list) and len(info) > 5 else None
    named = {"qid": vid, "vid": vid, "query": video.get("title", topic or ""), "domain": topic}
    return f"{path}, video {vid}", named | video


def _from_videos(path: PathLike, videos: dict[str, Any], labelled: bool) -> Iterator[Query]:
    for vid, video in videos.items():
        where = f"{path}, video {vid}"
        sentences = field(video, "sentences", list, where)
        if "num_frames" in video:
            raise InputError(f"{where}: times in frames (the TACoS layout) are not read; use its jsonl")
        duration = _duration(video.get("video_duration", video.get("duration")), where)
        times = field(video, "timestamps", list, where) if labelled else [None] * len(sentences)
        if len(times) != len(sentences):
            raise InputError(f"{where}: {len(sentences)} sentences, but {len(times)} timestamps")
        for index, (sentence, time) in enumerate(zip(sentences, times, strict=True)):
            if not isinstance(sentence, str):
                raise InputError(f"{where}: a sentence must be text, not {brief(sentence)}")
            windows = (read_window(time, where),) if labelled else ()
            # Counted within the video, so that saving the file with its keys in another order changes no id.
            qid = f"{Path(path).stem}_{vid.strip()}_{index}"
            yield Query(qid, vid.strip(), sentence.strip(), duration, windows, where)


def _duration(value: Any, where: str) -> float | None:
    if value is None:
        return None
    if (seconds := number(value, "the duration", where)) <= 0:
        raise InputError(f"{where}: the duration must be above 0, not {brief(value)}")
    return seconds
