"""Memory depends on neither the number of videos nor their length."""

import sys
import tracemalloc

import numpy as np
import pytest
import torch

from benchmarks.streaming import CASES, measure
from tests.support.batches import inference_batches
from vtgfast.data import Query
from vtgfast.data.dataset import Dataset
from vtgfast.data.features import cache, streams
from vtgfast.data.features.videos import FeatureOptions, VideoFeatures
from vtgfast.data.text.tokens import read_tokens
from vtgfast.data.text.words import TextOptions


def peak_of_a_pass(folder, videos, frames):
    """Of what Python and NumPy allocate, which leaves out the constant cost of PyTorch."""
    queries = [Query(i, f"v{i}", "", None, ((1.0, 2.0),)) for i in range(videos)]
    for query in queries:
        np.savez(folder / query.vid, np.ones((frames, 2, 8, 256), np.float16))
        np.save(folder / str(query.qid), np.ones((16, 2, 512), np.float32))
    tracemalloc.start()
    try:
        store = VideoFeatures([folder], queries, FeatureOptions(layers=2, max_frames=32), 1.0)
        data = Dataset(queries, store, read_tokens(folder, queries, 2), TextOptions())
        assert sum(len(crops) for crops, _ in inference_batches(data, 2, torch.device("cpu"))) >= videos
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("room", [0, 1 << 30])
def test_ten_times_the_videos_or_frames_take_little_more(tmp_path, monkeypatch, room):
    monkeypatch.setattr(cache, "CACHE_BYTES", room)
    monkeypatch.setattr(streams, "CHUNK_VALUES", 32 * 2 * 8 * 256)
    small = peak_of_a_pass(tmp_path, 4, 64)
    assert peak_of_a_pass(tmp_path, 40, 64) < 1.2 * small
    assert peak_of_a_pass(tmp_path, 4, 640) < 1.2 * small


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", CASES)
def test_training_on_ten_times_the_videos_takes_under_a_fifth_more(name):
    (_, small), (size, large) = (measure(CASES[name], times) for times in (1, 10))
    assert size > small / 3  # so holding the features would show
    assert large < 1.2 * small
