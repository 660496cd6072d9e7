import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vtgfast.data import InputError, Query
from vtgfast.data.features import cache
from vtgfast.data.features.videos import FeatureOptions, VideoFeatures

FRAMES = np.arange(10, dtype=np.float16).reshape(5, 2)


def store(*sources, fps=1.0, duration=None, vids=("a",), **options):
    queries = [Query(i, vid, "", duration, where=f"q.jsonl, line {i + 1}") for i, vid in enumerate(vids)]
    return VideoFeatures(sources, queries, FeatureOptions(**options), fps)


@pytest.mark.parametrize("room", [0, 1 << 20])
def test_streams_are_normalised_cut_and_joined_in_order(tmp_path, monkeypatch, room):
    monkeypatch.setattr(cache, "CACHE_BYTES", room)
    np.savez(tmp_path / "a.npz", rgb=FRAMES, flow=np.tile([3, 4], (4, 1)))
    joined = store(f"{tmp_path}::flow", f"{tmp_path}::rgb", normalize=("l2", "none")).read("a")
    assert joined.dtype == np.float32
    np.testing.assert_allclose(joined, np.hstack([np.tile([0.6, 0.8], (4, 1)), FRAMES[:4]]), rtol=1e-6)


@pytest.mark.parametrize(
    ("fps", "column"), [(2, [1, 5, 8]), (1, [0, 2, 4, 6, 8]), (0.5, [0, 0, 2, 2, 4, 4, 6, 6, 8, 8])]
)
def test_resampling_averages_or_repeats(tmp_path, fps, column):
    np.save(tmp_path / "a.npy", FRAMES)
    resampled = store(tmp_path, fps=fps, resample=1.0)
    assert resampled.read("a")[:, 0].tolist() == column
    assert (resampled.length("a"), resampled.rate(Query(0, "a", ""))) == (len(column), 1)


def test_fit_duration_spreads_the_frames_over_the_video(tmp_path):
    np.save(tmp_path / "a.npy", FRAMES)
    assert store(tmp_path, fit_duration=True).rate(Query(0, "a", "", 4.0)) == 1.25


@pytest.mark.parametrize(("frames", "duration", "fps"), [(31, 30.2, 1), (75, 150, 0.5), (114, 30.4, 3.75)])
def test_the_rate_is_inferred(tmp_path, frames, duration, fps):
    np.save(tmp_path / "a.npy", np.ones((frames, 1)))
    assert store(tmp_path, fps=None, duration=duration).fps == fps


def test_a_doubtful_rate_is_reported(tmp_path, caplog):
    np.save(tmp_path / "a.npy", FRAMES)
    store(tmp_path, fps=1, duration=5)
    assert not caplog.text
    store(tmp_path, fps=2, duration=5)
    assert "the typical rate is 1" in caplog.text
    with pytest.raises(InputError, match="give --fps"):
        store(tmp_path, fps=None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, r"no features of video 'b'"),
        (b"", r"b\.npz: not a readable"),
        (b"PK\x03\x04 cut short", r"b\.npz: not a readable"),
        ({"x": np.array([{}], dtype=object)}, "pickled"),
        ({"x": np.ones((5, 3))}, r"b\.npz: 3 channels, but video a has 2"),
        ({"x": np.array([[0, 1], [np.nan, 1]])}, r"b\.npz: frame 1 holds NaN"),
        ({"x": np.full((1, 2), 1e300)}, "frame 0 holds NaN or infinity"),
        ({"x": np.ones((0, 2))}, r"\[frames, channels\]"),
        ({"x": np.ones((5, 2, 2))}, r"\[frames, channels\]"),
        ({"x": FRAMES, "y": FRAMES}, r"pick one of its arrays \(x, y\)"),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, content, message):
    np.save(tmp_path / "a.npy", FRAMES)
    if isinstance(content, bytes):
        (tmp_path / "b.npz").write_bytes(content)
    elif content:
        np.savez(tmp_path / "b.npz", **content)
    with pytest.raises(InputError, match=rf"q\.jsonl, line 2: .*{message}"):
        store(tmp_path, vids="ab")


def test_streams_of_other_lengths_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", x=FRAMES, y=FRAMES[:2])
    with pytest.raises(InputError, match="differ in their number of frames"):
        store(f"{tmp_path}::x", f"{tmp_path}::y")


def test_an_id_cannot_leave_the_folder(tmp_path):
    np.save(tmp_path / "a.npy", FRAMES)
    (tmp_path / "inner").mkdir()
    for vid in ("../a", str(tmp_path / "a")):
        with pytest.raises(InputError, match="points outside"):
            store(tmp_path / "inner", vids=[vid])


def test_the_last_layers_are_kept_or_else_the_deepest_class_token(tmp_path):
    tokens = np.arange(96, dtype=np.float16).reshape(4, 3, 2, 4)
    np.save(tmp_path / "a.npy", tokens)
    layered = store(tmp_path, layers=2)
    assert (layered.grid, layered.widths, layered.read("a").dtype) == ((2, 2), [4], np.float16)
    np.testing.assert_array_equal(layered.read("a"), tokens[:, 1:])
    np.testing.assert_array_equal(store(tmp_path).read("a"), tokens[:, 2, 0])
    halved = store(tmp_path, layers=2, resample=0.5).read("a")
    np.testing.assert_array_equal(halved, (tokens[::2, 1:] + tokens[1::2, 1:]) / 2)
    with pytest.raises(InputError, match=r"3 layers, but features\.layers is 4"):
        store(tmp_path, layers=4)
    np.save(tmp_path / "b.npy", tokens[:, 0, 0])
    with pytest.raises(InputError, match="one vector a frame, but video a has 2 layers of 2 tokens"):
        store(tmp_path, vids="ab", layers=2)


@given(
    st.integers(1, 40),
    st.sampled_from([0.3, 0.5, 1.5, 2, 3.75]),
    st.sampled_from(["mean", "pick"]),
    st.data(),
)
def test_a_crop_is_the_same_part_of_the_whole(length, fps, how, data):
    found = store({"a": np.arange(2.0 * length).reshape(-1, 2)}, fps=fps, resample=1.0, resample_by=how)
    start = data.draw(st.integers(0, found.length("a") - 1))
    stop = data.draw(st.integers(start + 1, found.length("a")))
    np.testing.assert_array_equal(found.read("a", start, stop), found.read("a")[start:stop])


def test_streams_that_were_cut_are_counted(caplog):
    caplog.set_level("INFO")
    assert store({"a": FRAMES, "b": FRAMES}, {"a": FRAMES, "b": FRAMES[:3]}, vids="ab").length("b") == 3
    assert "1 of 2 videos' streams differ" in caplog.text
