import os
import struct
from fractions import Fraction

import numpy as np
import pytest

from tests.support.videos import av, number_of, numbered, write_video
from vtgfast.video.decoding import BrokenVideo, open_video
from vtgfast.video.frames import FrameConverter

CONTAINERS = {
    "a.mp4": {},
    "open-gop.mp4": {"options": {"x264-params": "open-gop=1:b-adapt=0:bframes=3"}},
    "fragments.mp4": {"muxer": {"movflags": "frag_keyframe+empty_moov+delay_moov"}},
    "hevc.mov": {"codec": "libx265", "pix_fmt": "yuv420p10le", "options": {"x265-params": "log-level=none"}},
    "a.mkv": {},
    "live.webm": {"codec": "libvpx", "muxer": {"live": "1"}},
    "a.ts": {},
    "a.flv": {"options": {"bf": "0"}},
    "mpeg4.avi": {"codec": "mpeg4"},
    "b-frames.avi": {"options": {"x264-params": "b-adapt=0:bframes=3"}},
    "mpeg4-b-frames.avi": {"codec": "mpeg4", "options": {"bf": "2"}},
    "raw.h264": {},
}


def sampled(path, fps, first=0):
    with open_video(str(path)) as video:
        numbers = [number_of(frame) for frame, count in video.sample(fps, first) for _ in range(count)]
    return numbers, video.end


def on_screen(times, fps, count):
    return (np.searchsorted(times, (np.arange(count) + 0.5) / fps + 1e-6, "right") - 1).clip(0).tolist()


@pytest.mark.parametrize("name", CONTAINERS)
def test_each_sample_is_the_frame_on_screen(tmp_path, name):
    path = write_video(tmp_path / name, numbered(83), **CONTAINERS[name])
    for fps, count in ((0.25, 3), (1, 9), (3, 25), (25, 208)):
        numbers, duration = sampled(path, fps)
        assert duration == pytest.approx(8.3, abs=0.01)
        assert numbers == on_screen(np.arange(83) / 10, fps, count)
    assert sampled(path, 1, first=5)[0] == sampled(path, 1)[0][5:]
    with open_video(str(path)) as video:
        assert video.estimate_duration() == pytest.approx(8.3, abs=0.31)
    with open_video(str(path)) as video:
        numbers = [number_of(frame) for _, frame in video.between(5.95, 6.3)]
    assert numbers == [59, 60, 61, 62]


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
@pytest.mark.parametrize("offset", [0, 100])
def test_a_variable_rate_and_a_late_start(tmp_path, suffix, offset):
    gaps = np.random.default_rng(0).choice([0.02, 0.1, 0.9, 3], 60, p=[0.5, 0.3, 0.15, 0.05])
    times = np.r_[0, 0.1, 0.2, 0.2 + gaps.cumsum()]
    path = write_video(tmp_path / f"a{suffix}", numbered(len(times)), times + offset, options={"bf": "0"})
    for fps in (0.5, 2):
        numbers, duration = sampled(path, fps)
        assert duration == pytest.approx(times[-1] + 0.1, abs=0.11)
        assert numbers == on_screen(times, fps, len(numbers))
    with open_video(str(path)) as video:
        assert video.estimate_duration() == pytest.approx(duration, abs=0.2)


def test_time_starts_with_the_sound_if_that_comes_first(tmp_path):
    path = write_video(tmp_path / "a.mp4", numbered(30), 2 + np.arange(30) / 10, sound=(0, 9, 0))
    assert sampled(path, 1) == ([0, 0, 5, 15, 25], pytest.approx(5))


def test_recordings_joined_byte_by_byte(tmp_path):
    first, second = (write_video(tmp_path / f"{i}.ts", numbered(60)[i : i + 30]) for i in (0, 30))
    (tmp_path / "joined.ts").write_bytes(first.read_bytes() + second.read_bytes())
    assert sampled(tmp_path / "joined.ts", 1) == ([5, 15, 25, 35, 45, 55], pytest.approx(6))


def test_a_low_rate_leaves_most_frames_undecoded(tmp_path):
    with open_video(str(write_video(tmp_path / "a.mp4", numbered(600)))) as video:
        assert [number_of(frame) for frame, _ in video.sample(0.05)] == [100, 300, 500]
        assert video._decoded_packets < 100


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_phones_video_comes_out_upright(tmp_path, turns, mirror):
    upright = np.zeros((64, 32, 3), np.uint8)
    upright[:16, :16] = 255
    stored = np.rot90(upright[:, ::-1] if mirror else upright, -turns)
    path = write_video(tmp_path / "a.mp4", [stored] * 2, rotation=90 * turns, mirror=mirror)
    with open_video(str(path)) as video:
        converter, (frame, _) = FrameConverter(video.pixel_aspect), next(video.sample(1))
        assert converter.shape(frame) == (64, 32)
        assert np.abs(converter.to_rgb(frame, 64, 32).astype(int) - upright).mean() < 3


def test_wide_pixels(tmp_path):
    with open_video(str(write_video(tmp_path / "a.mp4", numbered(2), pixel_aspect=Fraction(2)))) as video:
        assert FrameConverter(video.pixel_aspect).shape(next(video.sample(1))[0]) == (32, 192)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_a_truncated_download_is_broken(tmp_path, name):
    noise = np.random.default_rng(0).integers(0, 255, (60, 32, 32, 3), np.uint8)
    path = write_video(tmp_path / name, noise, muxer={"movflags": "faststart"} if name == "a.mp4" else {})
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(BrokenVideo, match=r"cut short, at \d\.\d s of 6\.0 s"):
        sampled(path, 1)


def test_a_video_with_its_middle_overwritten_is_broken(tmp_path):
    path = write_video(
        tmp_path / "a.mp4", np.random.default_rng(0).integers(0, 255, (60, 32, 32, 3), np.uint8)
    )
    content = bytearray(path.read_bytes())
    third = len(content) // 3
    content[third : 2 * third] = bytes(third)
    path.write_bytes(content)
    with pytest.raises(BrokenVideo, match="cannot be decoded"):
        sampled(path, 1)


def test_sound_alone_is_no_video(tmp_path):
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("aac", rate=8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        container.mux(stream.encode(frame) + stream.encode())
    with pytest.raises(BrokenVideo, match="no video stream"):
        sampled(tmp_path / "a.mp4", 1)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.mp4", "ffconcat version 1.0\nfile a.ts\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\na.ts\n#EXT-X-ENDLIST\n"),
    ],
)
def test_a_playlist_opens_no_other_file(tmp_path, name, text):
    write_video(tmp_path / "a.ts", numbered(20))
    (tmp_path / name).write_text(text)
    with av.open(str(tmp_path / name)) as unguarded:
        assert next(unguarded.decode(video=0))
    with pytest.raises(BrokenVideo, match="not a video"):
        sampled(tmp_path / name, 1)


@pytest.mark.parametrize("name", ["concat:a.mp4", "12:30 100%d #1?.mp4", "-é 猫.mp4"])
def test_a_name_is_only_a_name(tmp_path, monkeypatch, name):
    write_video(tmp_path / "plain.mp4", numbered(10)).rename(tmp_path / name)
    monkeypatch.chdir(tmp_path)
    assert sampled(name, 1)[0] == [5]


def test_a_stream_that_begins_midway_is_passed_over(tmp_path):
    path = write_video(tmp_path / "a.ts", numbered(900))
    late = write_video(tmp_path / "b.ts", numbered(10), muxer={"mpegts_start_pid": "900"})
    content = path.read_bytes()
    middle = len(content) // 376 * 188
    path.write_bytes(content[:middle] + late.read_bytes() + content[middle:])
    assert sampled(path, 0.1)[0] == list(range(50, 900, 100))


def test_a_timestamp_far_past_the_stated_end_is_damage(tmp_path):
    path = write_video(
        tmp_path / "a.mkv", numbered(21), np.r_[np.arange(20) / 10, 4999.9], options={"bf": "0"}
    )
    assert sampled(path, 0.001)[0] == [19] * 5
    path.write_bytes(path.read_bytes().replace(struct.pack(">d", 5e6), struct.pack(">d", 2100)))
    with pytest.raises(BrokenVideo, match="timestamps jump from 2 s to 5000 s"):
        sampled(path, 1)
