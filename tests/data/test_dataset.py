import numpy as np
import pytest
import torch

from tests.support.batches import inference_batches, training_batches
from vtgfast.data import InputError, Query
from vtgfast.data.dataset import Dataset, hold_out, without_lost_windows
from vtgfast.data.features.videos import FeatureOptions, VideoFeatures
from vtgfast.data.text.words import TextOptions, Vocabulary

CPU = torch.device("cpu")


def dataset(folder, rows, fps=1.0, **options):
    """From (length, windows) pairs. A frame holds its query's index and its own."""
    queries = [Query(i, str(i), "word", None, tuple(windows)) for i, (_, windows) in enumerate(rows)]
    for i, (length, _) in enumerate(rows):
        np.save(folder / f"{i}.npy", np.stack([np.full(length, i), np.arange(length)], 1))
    store = VideoFeatures([folder], queries, FeatureOptions(**options), fps)
    return Dataset(queries, store, Vocabulary(["word"], np.ones((1, 3), np.float32), True), TextOptions())


def draws(data, count):
    rng = np.random.default_rng(0)
    return [next(training_batches(data, 1, rng, CPU)) for _ in range(count)]


def test_an_epoch_has_each_query_once_and_pads_little(tmp_path):
    lengths = np.random.default_rng(0).integers(1, 100, 70)
    data = dataset(tmp_path, [(length, [(0, 1)]) for length in lengths])
    batches = list(training_batches(data, 4, np.random.default_rng(0), CPU))
    assert len(batches) == 18
    assert sorted(i for batch in batches for i in batch.frames[:, 0, 0].tolist()) == list(range(70))
    assert lengths.sum() / sum(batch.frame_mask.numel() for batch in batches) > 0.85
    for batch in batches:
        assert torch.equal(batch.frame_mask.sum(1), batch.frame_lengths)
        assert not batch.frames[~batch.frame_mask].any()


def test_each_load_draws_one_window_repaired_and_in_frames(tmp_path, caplog):
    data = dataset(tmp_path, [(20, [(1, 2.25), (6, 4), (9, 15)])], fps=2.0)
    assert {tuple(batch.moments[0].tolist()) for batch in draws(data, 30)} == {(2, 4.5), (8, 12), (18, 20)}
    data.report_labels(training=True)
    assert "1 of 3 training windows are reversed" in caplog.text
    assert "1 of 3 training windows reach outside" in caplog.text


@pytest.mark.parametrize(
    ("window", "starts"), [((20.5, 26.5), range(17, 21)), ((0, 3), [0]), ((45, 50), [40])]
)
def test_a_crop_holds_the_moment(tmp_path, window, starts):
    batches = draws(dataset(tmp_path, [(50, [window])], max_frames=10), 40)
    assert {batch.frames[0, 0, 1].item() for batch in batches} == set(starts)
    for batch in batches:
        assert batch.frames.shape[1] == 10
        assert tuple((batch.moments[0] + batch.frames[0, 0, 1]).tolist()) == window


def test_a_crop_lies_inside_a_longer_moment(tmp_path):
    for batch in draws(dataset(tmp_path, [(50, [(10, 30)])], max_frames=10), 20):
        assert batch.moments.tolist() == [[0, 10]]
        assert 10 <= batch.frames[0, 0, 1] <= 20


@pytest.mark.parametrize("length", [1, 10, 11, 15, 16, 47])
def test_inference_sees_every_stretch_of_half_a_crop_whole(tmp_path, length):
    data = dataset(tmp_path, [(length, [])], max_frames=10)
    seen = [set(row[:, 1].tolist()) for _, batch in inference_batches(data, 3, CPU) for row in batch.frames]
    assert max(map(len, seen)) <= 10
    for start in range(length):
        assert any(set(range(start, min(start + 5, length))) <= crop for crop in seen)


def test_a_recipe_that_cuts_counts_the_lost_labels(tmp_path, caplog):
    data = dataset(tmp_path, [(50, [(1, 2), (8, 12), (20, 30), (30, 40)])], max_frames=10, long_videos="cut")
    data.report_labels(training=True)
    assert "2 of 4 training windows are lost" in caplog.text
    assert "1 of 4 training windows lose their end" in caplog.text
    assert [crops for crops, _ in inference_batches(data, 3, CPU)] == [[(0, 0, 10)]]


def test_a_seeded_share_of_the_videos_is_held_out():
    queries = [Query(i, str(i // 3), "") for i in range(150)]
    train, val = hold_out(queries, 0.1, seed=0)
    assert (len(train), len(val)) == (135, 15)
    assert not {q.vid for q in train} & {q.vid for q in val}
    assert val == hold_out(queries, 0.1, seed=0)[1] != hold_out(queries, 0.1, seed=1)[1]


def test_a_batch_has_every_window_that_its_crop_holds(tmp_path):
    data = dataset(tmp_path, [(50, [(1, 3), (8, 12), (40, 44)])], max_frames=10)
    for batch in draws(data, 20):
        start = batch.frames[0, 0, 1].item()
        held = [w for w in data.queries[0].windows if w[1] > start and w[0] < start + 10]
        assert {*map(tuple, batch.windows[0].tolist())} == {
            (max(a - start, 0), min(b - start, 10)) for a, b in held
        }


def test_windows_wholly_outside_their_video_are_skipped_and_counted(tmp_path, caplog):
    data = dataset(tmp_path, [(10, [(12, 15), (9, 12)]), (10, [(10, 11)]), (10, [(0, 0), (3, 4)])])
    kept = without_lost_windows(data.queries, data.videos)
    assert [query.windows for query in kept] == [((9, 12),), ((0, 0), (3, 4))]
    assert "2 of 5 training windows lie wholly outside their video, and were skipped" in caplog.text
    data.report_labels(training=True)
    assert "1 of 5 training windows are empty" in caplog.text
    with pytest.raises(InputError, match="are the times in seconds"):
        without_lost_windows(data.queries[:2], data.videos)


def test_a_window_is_outside_by_the_duration_and_not_by_a_last_frame(caplog):
    queries = [Query(0, "a", "word", 10.4, ((1, 10.4),)), Query(1, "a", "word", 9.5, ((1, 9.8),), "line 2")]
    store = VideoFeatures([{"a": np.ones((10, 2))}], queries, FeatureOptions(), 1)
    Dataset(queries, store, Vocabulary(["word"], np.ones((1, 3)), True), TextOptions()).report_labels(False)
    assert "1 of 2 validation windows reach outside their video (first: line 2)" in caplog.text
