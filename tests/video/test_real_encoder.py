"""The default encoder on the sample videos. The sentences' windows are model-labelled."""

import pytest
import torch

pytest.importorskip("av", reason="needs the video extra")
hub = pytest.importorskip("huggingface_hub", reason="needs the video extra")

from benchmarks.video.splice import iou, read_parts, splice  # noqa: E402
from vtgfast.video import Library, find  # noqa: E402
from vtgfast.video.encoders import (  # noqa: E402
    DEFAULT_ENCODER,
    open_encoder,
)

CARS = [(4.4, 8.3), (14.5, 19.0), (25.2, 27.8)]  # when one is in the picture of car-detection.mp4


@pytest.fixture(scope="module")
def videos(data_dir):
    try:
        hub.snapshot_download(DEFAULT_ENCODER, allow_patterns=["*.json", "*.safetensors"])
    except Exception as error:  # the hub's errors and its HTTP client's share no other base
        pytest.skip(f"the hub refused {DEFAULT_ENCODER}: {str(error).strip().splitlines()[:1]}")
    return data_dir / "videos"


def hits(videos, parts, folder):
    windows = splice(videos, parts, folder / "spliced.mp4")
    library = Library(folder / "spliced.mp4")
    return sum(iou(window, library.find(query, top=1)[0]) >= 0.5 for query, window in windows.items())


def test_the_first_five_parts_cut_short(videos, tmp_path):
    parts = [(name, start, min(end, start + 4), query) for name, start, end, query in read_parts()[:5]]
    assert hits(videos, parts, tmp_path) >= 4


@pytest.mark.full
def test_the_fingerprint_that_stores_hold_has_not_changed(videos):
    """A new transformers that fused or dropped weights would disown every store."""
    assert open_encoder(DEFAULT_ENCODER, torch.device("cpu")).fingerprint == "c96bae37e67890d0a349"


@pytest.mark.full
def test_eight_of_ten_parts_are_found(videos, tmp_path):
    assert hits(videos, read_parts(), tmp_path) >= 8


@pytest.mark.full
def test_a_car_is_found_among_the_sample_videos(videos):
    (best,) = find("a car drives through a parking lot", videos, fps=0.5, top=1)
    assert best.video.endswith("car-detection.mp4")
    assert max(iou(window, best) for window in CARS) >= 0.4
