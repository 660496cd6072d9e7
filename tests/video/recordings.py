"""Video files put together from tracks, with their packets interleaved as a recorder leaves them."""

import dataclasses
from fractions import Fraction

import numpy as np

from tests.support.videos import av

INTRA_REFRESH = {"tune": "zerolatency", "x264-params": "intra-refresh=1"}
QUIET_HEVC = {"x265-params": "log-level=none:pools=none"}
_SOUND_CODECS = {".webm": "libopus", ".wmv": "mp2", ".avi": "mp2", ".mpg": "mp2", ".mxf": "pcm_s16le"}


@dataclasses.dataclass
class Track:
    pictures: np.ndarray
    slots: np.ndarray | None = None  # each picture's time, in frames
    rate: int | Fraction = 10
    codec: str = "libx264"
    options: dict[str, str] = dataclasses.field(default_factory=dict)

    def add_to(self, container):
        stream = container.add_stream(self.codec, rate=self.rate, options={"g": "10", **self.options})
        stream.height, stream.width = self.pictures[0].shape[:2]
        stream.pix_fmt = "yuvj420p" if self.codec == "mjpeg" else "yuv420p"
        stream.codec_context.thread_count, tick, packets = 1, 1 / Fraction(self.rate), []
        slots = range(len(self.pictures)) if self.slots is None else self.slots
        for picture, slot in zip(self.pictures, slots, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), "rgb24")
            frame.pts, frame.time_base = int(slot), tick
            packets += stream.encode(frame)
        for packet in (packets := packets + stream.encode()):
            packet.duration = 1
        return packets


def record(path, *tracks, sound=None, muxer=None):
    """`sound` is the start and the end of a silent track, in seconds."""
    with av.open(str(path), "w", options=muxer or {}) as container:
        packets = [packet for track in tracks for packet in track.add_to(container)]
        if sound:
            stream = container.add_stream(_SOUND_CODECS.get(path.suffix, "aac"), rate=48_000, layout="mono")
            first, last = (round(time * 48_000) for time in sound)
            frame = av.AudioFrame.from_ndarray(np.zeros((1, last - first), np.float32), "fltp", "mono")
            frame.sample_rate, frame.pts, frame.time_base = 48_000, first, Fraction(1, 48_000)
            packets += stream.encode(frame) + stream.encode()
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return path


def drifting(count, seed=0):
    """A texture that moves, so that each frame is coded from those before it."""
    texture = np.random.default_rng(seed).integers(0, 255, (8, 40, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    return np.stack([np.roll(texture, (index // 3, 2 * index), (0, 1)) for index in range(count)])


def rewrite(source, path, change=lambda number, packet: None, muxer=None):
    """The same video packets in another file, after `change` has seen each."""
    with av.open(str(source)) as given, av.open(str(path), "w", options=muxer or {}) as container:
        stream = container.add_stream_from_template(given.streams.video[0])
        for number, packet in enumerate(packet for packet in given.demux(video=0) if packet.size):
            packet = change(number, packet) or packet
            packet.stream = stream
            container.mux(packet)
    return path
