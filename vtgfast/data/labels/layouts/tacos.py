"""TACoS: JSON by video, with times in frames."""

from collections.abc import Iterator

from vtgfast.data.labels.layouts import captions
from vtgfast.data.labels.layouts.label_file import LabelFile
from vtgfast.data.labels.query import Query, pair
from vtgfast.utils.errors import InputError
from vtgfast.utils.records import field, number, numbers


def fits(source: LabelFile) -> bool:
    return captions.fits(source) and source.has_videos_with("num_frames")


def read(source: LabelFile) -> Iterator[Query]:
    for where, vid, video in source.videos():
        if (fps := number(video.get("fps"), "'fps'", where)) <= 0:
            raise InputError(f"{where}: 'fps' must be above 0, not {fps:g}")
        if video.keys() & {"duration", "video_duration"}:
            raise InputError(
                f"{where}: with both 'num_frames' and a duration, the times could be frames or seconds; "
                "remove the duration if they are frames, else 'num_frames'"
            )
        in_seconds = video | {"duration": number(video.get("num_frames"), "'num_frames'", where) / fps}
        if source.labelled and video.get("timestamps") is not None:
            in_seconds["timestamps"] = [
                [frame / fps for frame in numbers(pair(window, where), "a frame", where)]
                for window in field(video, "timestamps", list, where)
            ]
        yield from captions.read_video(in_seconds, vid.removesuffix(".avi"), where, source)
