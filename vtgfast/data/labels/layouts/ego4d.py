"""Ego4D-NLQ: videos, their clips, each clip's annotations, and their queries. A clip is our video."""

import logging
from collections.abc import Iterator
from typing import Any

from vtgfast.data.labels.durations import read_duration
from vtgfast.data.labels.layouts.label_file import LabelFile
from vtgfast.data.labels.query import Query, read_id, read_sentence, read_window
from vtgfast.utils.records import field, number

log = logging.getLogger(__name__)


def fits(source: LabelFile) -> bool:
    return isinstance(source.document.get("videos"), list)


def read(source: LabelFile) -> Iterator[Query]:
    skipped = 0
    for count, video in enumerate(source.document["videos"], 1):
        where = f"{source.path}, video {count}"
        for clip in field(video, "clips", list, where):
            annotations = field(clip, "annotations", list, where)
            vid = str(read_id(clip, "clip_uid", where))
            place = f"{source.path}, clip {vid}"
            duration = _duration(clip, place)
            for annotation in annotations:
                entries = field(annotation, "language_queries", list, place)
                uid = read_id(annotation, "annotation_uid", place)
                for index, entry in enumerate(entries):
                    if query := _query(entry, f"{uid}_{index}", vid, duration, source):
                        yield query
                    else:
                        skipped += 1
    if skipped:
        log.info("%s: entries with no query text, skipped: %d", source.path, skipped)


def _query(entry: Any, qid: str, vid: str, duration: float | None, source: LabelFile) -> Query | None:
    where = f"{source.path}, query {qid}"
    if entry is None or (isinstance(entry, dict) and entry.get("query") is None):
        return None
    if not (text := read_sentence(field(entry, "query", str, where), where)):
        return None
    times = [entry.get("clip_start_sec"), entry.get("clip_end_sec")]
    windows = (read_window(times, where),) if source.labelled and times != [None, None] else ()
    return Query(qid, vid, text, duration, windows, where)


def _duration(clip: dict[str, Any], where: str) -> float | None:
    for keys in (("clip_start_sec", "clip_end_sec"), ("video_start_sec", "video_end_sec")):
        if all(clip.get(key) is not None for key in keys):
            start, end = (number(clip[key], repr(key), where) for key in keys)
            return read_duration(end - start, where)
    return None
