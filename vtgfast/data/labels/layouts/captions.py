"""JSON by video with `sentences` and `timestamps` in seconds: ActivityNet Captions and the -CD splits."""

from collections.abc import Iterator
from typing import Any

from vtgfast.data.labels.durations import read_duration
from vtgfast.data.labels.layouts.label_file import LabelFile
from vtgfast.data.labels.query import Query, read_sentence, read_window
from vtgfast.utils.errors import InputError
from vtgfast.utils.records import field


def fits(source: LabelFile) -> bool:
    return source.has_videos_with("sentences") or source.has_videos_with("timestamps")


def read(source: LabelFile) -> Iterator[Query]:
    for where, vid, video in source.videos():
        yield from read_video(video, vid, where, source)


def read_video(video: dict[str, Any], vid: str, where: str, source: LabelFile) -> Iterator[Query]:
    sentences = field(video, "sentences", list, where)
    duration = read_duration(video.get("video_duration", video.get("duration")), where)
    labelled = source.labelled and video.get("timestamps") is not None
    times = field(video, "timestamps", list, where) if labelled else [None] * len(sentences)
    if len(times) != len(sentences):
        raise InputError(f"{where}: {len(sentences)} sentences, but {len(times)} timestamps")
    # Counted within the video, so that saving the file with its keys in another order changes no id.
    for index, (sentence, time) in enumerate(zip(sentences, times, strict=True)):
        place = f"{where}, sentence {index + 1}"
        windows = (read_window(time, place),) if labelled else ()
        yield Query(source.make_id(vid, index), vid, read_sentence(sentence, place), duration, windows, place)
