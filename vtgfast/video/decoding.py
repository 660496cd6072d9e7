"""A local video file's frames, by their timestamps.

Time 0 is where the file's first stream starts, as in a player.
"""

import collections
import contextlib
import functools
import heapq
import itertools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import av

from vtgfast.utils.errors import InputError
from vtgfast.video.clock import on_one_clock
from vtgfast.video.containers import asf_duration, is_complete
from vtgfast.video.keyframes import read_keyframe

# Containers that hold their own data. Playlists and scripts, which open other files or URLs, are left out.
_FORMATS = (
    "asf,avi,dv,flv,gif,h264,hevc,ivf,m4v,matroska,mov,mpeg,mpegts,mpegvideo,mxf,nut,ogg,rm,yuv4mpegpipe"
)
_INDEXED = ("mov", "matroska")
_EXACT_DURATION = (*_INDEXED, "flv", "mxf")
_JUMPING_CLOCK = ("mpegts", "mpeg")
_EXACT_KEYFRAMES = (*_INDEXED, "mpegts", "flv")

_CLOCK_JUMP = 10.0  # seconds
_LONGEST_STILL = 24 * 3600.0  # a longer gap between frames is a damaged timestamp
_SLACK = 1.0  # seconds by which the ends of an ordinary file's streams and header may differ
_PROBED_FRAMES = 300
_PENDING_BYTES = 32 << 20
_REORDERED_FRAMES = 16
_TICK = 1e-3  # Matroska rounds times to this


class BrokenVideo(InputError):
    def __init__(self, path: str, reason: str) -> None:
        super().__init__(f"{path}: {reason}")
        self.reason = reason


def frame_count(duration: float, fps: float) -> int:
    return max(1, math.ceil((duration - _TICK) * fps))


@contextlib.contextmanager
def open_video(path: str) -> Iterator["VideoFile"]:
    """FFmpeg's errors inside the block become `BrokenVideo`."""
    with _open_container(path) as container:
        try:
            yield VideoFile(path, container)
        except av.FFmpegError as error:
            raise BrokenVideo(path, f"cannot be decoded ({error.strerror})") from None


class VideoFile:
    """An open video, to be read through once."""

    def __init__(self, path: str, container: Any) -> None:
        self.path, self._container = path, container
        self._format = container.format.name.partition(",")[0]
        self.stream = _film(path, container)
        if self.stream.codec_context is None:
            raise BrokenVideo(path, "FFmpeg has no decoder for its video")
        self.stream.thread_type = "AUTO"
        sound = container.streams.best("audio")
        self.audio = sound if sound is not None and sound.codec_context is not None else None
        self.origin = (container.start_time or 0) / av.time_base
        bare = container.format.flags & av.format.Flags.no_timestamps.value  # only the codec knows its rate
        self.rate = (self.stream.codec_context.framerate if bare else self.stream.guessed_rate) or 25
        self.pixel_aspect = float(self.stream.sample_aspect_ratio or 1)
        self.end = 0.0  # of the last frame so far
        self.warnings: list[str] = []  # of what `sample` has passed over
        self._damaged_packets = 0
        self._decoded_packets = 0
        self._reached = 0.0  # by any stream, on the file's own clock
        self._sound: tuple[float, float] | None = None  # where it starts, and has got to

    def estimate_duration(self) -> float:
        """From the header if it tells, or else by reading through the file."""
        if self._container.duration and self._format not in _JUMPING_CLOCK:
            included = self.origin if self._format == "matroska" else 0  # it counts from its clock's 0
            return max(self._container.duration / av.time_base - included, 0)
        count, last = 0, 0.0
        for count, packet in enumerate(self._packets(self.stream), 1):
            last = max(last, count / self.rate if packet.pts is None else self._seconds(packet))
        return self._with_sound(float(last + 1 / self.rate)) if count else 0.0

    def sample(self, fps: float, first: int = 0) -> Iterator[tuple[av.VideoFrame, int]]:
        """The frames on screen at (i + 0.5) / fps from i = `first` on, each with how many i it serves.

        Afterwards `end` is the video's duration.
        """
        done, shown = first, None
        for time, frame in self._frames(lambda: (done + 0.5) / fps):  # noqa: B023 (follows `done`)
            if (passed := math.ceil((time - _TICK) * fps - 0.5)) > done:
                yield shown or frame, passed - done
                done = passed
            shown = frame
        if shown is None or self.end < _TICK:
            raise BrokenVideo(self.path, "no frame of it can be decoded")
        self._require_whole()
        self.end = self._with_sound(self.end)
        if (total := frame_count(self.end, fps)) > done:
            yield shown, total - done

    def between(self, start: float, end: float) -> Iterator[tuple[float, av.VideoFrame]]:
        """The frames on screen from `start` to `end`, with their times. The first one's is `start`."""
        opening, begun = None, False
        for time, frame in self._frames_from(start):
            if time <= start + _TICK:
                opening = frame
                continue
            if not begun:
                begun = True
                yield start, opening or frame
            if time >= end - _TICK:
                return
            yield time, frame
        if not begun:
            if opening is None:
                raise BrokenVideo(self.path, f"no frame at {start:g} s can be decoded")
            yield start, opening

    def sound_between(self, start: float, end: float) -> Iterator[tuple[float, av.AudioFrame]]:
        """Audio frames that cover `start` to `end`, and a little before."""
        if start > 3:
            self._seek(start - 2)
        time = 0.0
        for packet in self._packets(self.audio):
            if packet.pts is not None and self._seconds(packet) < start - 1:
                continue
            for frame in self._decode(self.audio, packet):
                if frame.pts is not None:
                    time = float(frame.pts * packet.time_base) - self.origin
                if time >= end:
                    return
                yield time, frame
                time += frame.samples / frame.sample_rate

    def _frames_from(self, start: float) -> Iterator[tuple[float, av.VideoFrame]]:
        """From a frame that can be trusted and is no later than `start`, or else from the file's first."""
        lead, refreshed = 1.0, set()
        while start > 2 and self._seek(start - lead) and lead < start:
            frames = self._frames(lambda: start)
            time, first = next(frames, (math.inf, None))
            # It is corrupt if the seek has passed a change of size.
            if first is not None and time <= start + _TICK and not first.is_corrupt:
                refreshed.add(time)
                # One sweep of intra refresh may leave smears, which a second clears.
                if first.key_frame or len(refreshed) > 1:
                    return itertools.chain([(time, first)], frames)
            lead *= 4
        return self._frames(lambda: start)

    def _seek(self, time: float) -> bool:
        """To a keyframe before `time`, if the file has an index."""
        if self._format in _INDEXED:
            with contextlib.suppress(av.FFmpegError):
                ticks = int((self.origin + max(time, 0)) / self.stream.time_base)
                self._container.seek(ticks, stream=self.stream)
                return True
        return False

    def _seconds(self, packet: Any) -> float:
        base = packet.time_base
        return packet.pts * base.numerator / base.denominator - self.origin

    def _packets(self, stream: Any) -> Iterator[Any]:
        """One stream's packets. The others' only tell how far the file goes."""
        packets, heard = _demux(self._container), self.audio.index if self.audio else None
        if self._format in _JUMPING_CLOCK:
            played = (packet for packet in packets if packet.stream_index in (self.stream.index, heard))
            packets = on_one_clock(played, self.stream.index, float(1 / self.rate))
        for packet in packets:
            if packet.pts is not None:
                ticks, base = packet.pts + (packet.duration or 0), packet.time_base
                end = ticks * base.numerator / base.denominator
                self._reached = max(self._reached, end)
                if packet.stream_index == heard and not packet.is_discard:
                    self._sound = self._sound[0] if self._sound else end - self.origin, end - self.origin
            if packet.stream_index == stream.index:
                if self._format == "avi":  # it has no display times, and FFmpeg's guesses run late
                    packet.pts = packet.dts
                yield packet

    def _needed_frames(self, wanted: Callable[[], float]) -> Iterator[av.VideoFrame]:
        """Packets wait until one is past `wanted()`. If a fresh start comes first, they are never decoded."""
        decoder = self.stream.codec_context
        codec, extradata = decoder.name, decoder.extradata
        pending: list[Any] = []
        pending_bytes, pending_parameters = 0, False
        for packet in self._packets(self.stream):
            exact = self._format in _EXACT_KEYFRAMES and packet.pts is not None
            early = exact and self._seconds(packet) <= wanted()
            if early and packet.is_keyframe:
                keyframe = read_keyframe(packet, codec, extradata)
                fresh = keyframe.complete and (keyframe.has_parameters or not pending_parameters)
                if fresh and pending and not packet.is_discard:
                    pending, pending_bytes = [], 0
                    decoder.flush_buffers()
                pending_parameters |= keyframe.has_parameters
            pending.append(packet)
            pending_bytes += packet.size + 1024  # with the objects around the data
            if not early or pending_bytes > _PENDING_BYTES:
                for waiting in pending:
                    yield from self._decode(self.stream, waiting)
                pending, pending_bytes, pending_parameters = [], 0, False
        for waiting in (*pending, None):
            yield from self._decode(self.stream, waiting)

    def _decode(self, stream: Any, packet: Any) -> list[Any]:
        self._decoded_packets += 1
        try:
            return list(stream.codec_context.decode(packet))
        except av.FFmpegError:
            self._damaged_packets += self.end > 0  # a recording may well begin between keyframes
            return []

    def _frames(self, wanted: Callable[[], float]) -> Iterator[tuple[float, av.VideoFrame]]:
        frames, base, usual = self._needed_frames(wanted), float(self.stream.time_base), float(1 / self.rate)
        # MP4 gives durations in the order of decoding, so a pause's may land on a later frame.
        track_end = math.inf
        if self._format == "mov" and self.stream.duration:
            track_end = ((self.stream.start_time or 0) + self.stream.duration) * base - self.origin
        for frame in _with_sorted_times(frames) if self._format == "avi" else frames:
            time = self.end if frame.pts is None else frame.pts * base - self.origin
            if self._is_stray(time, max(self.end, wanted())):
                raise BrokenVideo(self.path, f"its timestamps jump from {self.end:.0f} s to {time:.0f} s")
            stated = 0 if frame.pts is None else (frame.duration or 0) * base
            self.end = max(self.end, time + min(stated or usual, max(track_end - time, usual)))
            yield time, frame

    def _is_stray(self, time: float, before: float) -> bool:
        return time - before > (_CLOCK_JUMP if time > (self._promised or math.inf) else _LONGEST_STILL)

    def _with_sound(self, end: float) -> float:
        """The last picture holds while the sound goes on. Sound that begins far later is on another clock."""
        first, last = self._sound or (0, 0)
        holds = first < end + _CLOCK_JUMP and last > end + _SLACK
        return last if holds and not self._is_stray(last - _SLACK, end) else end

    @functools.cached_property
    def _promised(self) -> float:
        """The duration in the header; 0 where it gives none, or only a guess."""
        if self._format in _EXACT_DURATION:
            return (self._container.duration or 0) / av.time_base
        if self._format == "avi":
            return max(float(track.frames * track.time_base) for track in (self.stream, self.audio) if track)
        return asf_duration(self.path) if self._format == "asf" else 0

    def _require_whole(self) -> None:
        promised = self._promised
        if max(self._reached, self.end) < promised - max(_SLACK, 0.01 * promised, 2 / self.rate):
            reached = f"{self._with_sound(self.end):.1f} s"
            if not is_complete(self.path, self._format):
                raise BrokenVideo(self.path, f"it is cut short, at {reached} of {promised:.1f} s")
            self.warnings.append(f"it ends at {reached}, though its header says {promised:.1f} s")
        if self._damaged_packets > max(2, 0.01 * self._decoded_packets):
            raise BrokenVideo(self.path, f"{self._damaged_packets:,} of its frames cannot be decoded")
        if self._damaged_packets:
            self.warnings.append(f"passed over {self._damaged_packets:,} damaged frames")


def _open_container(path: str) -> Any:
    if not os.path.isfile(path):
        raise BrokenVideo(path, "not a regular file" if os.path.exists(path) else "no such file")
    limits = {"protocol_whitelist": "file", "format_whitelist": _FORMATS}
    try:
        return av.open(f"file:{path}", container_options=limits, metadata_errors="replace")
    except av.FFmpegError as error:
        reason = (
            "permission denied" if isinstance(error, PermissionError) else "not a video, or a damaged one"
        )
        raise BrokenVideo(path, reason if os.path.getsize(path) else "the file is empty") from None


def _film(path: str, container: Any) -> Any:
    """The track that FFmpeg prefers, unless it holds only a cover or thumbnails."""
    tracks = [s for s in container.streams.video if not s.disposition & av.stream.Disposition.attached_pic]
    if not tracks:
        raise BrokenVideo(path, "it has no video stream")
    if len(tracks) > 1:  # few headers count their frames
        times: dict[int, list[float]] = {track.index: [] for track in tracks}
        with _open_container(path) as again:
            packets = (p for p in _demux(again) if p.stream_index in times and p.pts is not None)
            for packet in itertools.islice(packets, _PROBED_FRAMES):
                times[packet.stream_index].append(float(packet.pts * packet.time_base))
        spans = {index: max(seen) - min(seen) if seen else 0 for index, seen in times.items()}
        tracks = [track for track in tracks if 10 * spans[track.index] >= max(spans.values())]
    best = container.streams.best("video")
    return best if best in tracks else tracks[0]


def _demux(container: Any) -> Iterator[Any]:
    # After the last packet, PyAV trips over any stream that began midway, as one may in a broadcast.
    with contextlib.suppress(IndexError):
        yield from (packet for packet in container.demux() if packet.size)


def _with_sorted_times(frames: Iterator[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    """AVI stamps frames in the order of decoding, which B-frames make differ from the order of display."""
    waiting: collections.deque[av.VideoFrame] = collections.deque()
    times: list[int] = []

    def release(keep: int) -> Iterator[av.VideoFrame]:
        while len(waiting) > keep:
            frame = waiting.popleft()
            if frame.pts is not None:
                frame.pts = heapq.heappop(times)
            yield frame

    for frame in frames:
        waiting.append(frame)
        if frame.pts is not None:
            heapq.heappush(times, frame.pts)
        yield from release(_REORDERED_FRAMES)
    yield from release(0)
