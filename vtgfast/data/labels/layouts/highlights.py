"""R2-Tuning's JSON by video for TVSum (`anno`) and YouTube Highlights (`match`)."""

from collections.abc import Iterator

from vtgfast.data.labels.layouts.label_file import LabelFile
from vtgfast.data.labels.layouts.moment_detr import read_record
from vtgfast.data.labels.query import Query
from vtgfast.utils.records import number


def fits(source: LabelFile) -> bool:
    return source.has_videos_with("anno") or source.has_videos_with("match")


def read(source: LabelFile) -> Iterator[Query]:
    for where, vid, video in source.videos():
        info = video.get("info")
        topic = info[5] if isinstance(info, list) and len(info) > 5 else None  # YouTube's query and domain
        record = {"qid": vid, "vid": vid, "query": video.get("title", topic or ""), "domain": topic}
        if "match" in video and "frames" in video and (fps := number(video.get("fps") or 0, "'fps'", where)):
            record["duration"] = number(video["frames"], "'frames'", where) / fps
        yield read_record(record | video, where, source)
