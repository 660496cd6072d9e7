"""The default encoder on the sample videos. The sentences' windows are model-labelled."""

import subprocess
import sys

import pytest
import torch

pytest.importorskip("av", reason="needs the video extra")
hub = pytest.importorskip("huggingface_hub", reason="needs the video extra")

from benchmarks.video.accuracy import RULE, by_rule, figures, iou, published_curves  # noqa: E402
from vtgfast.data.text.pretrained import tokenize  # noqa: E402
from vtgfast.video import extract, find  # noqa: E402
from vtgfast.video.encoders import (  # noqa: E402
    DEFAULT_ENCODER,
    checkpoint,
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


COLD = """
import socket, sys
socket.socket.connect = socket.getaddrinfo = lambda *given, **more: sys.exit("a request was made")
from vtgfast.video import find
print(find("a car drives through a parking lot", sys.argv[1], top=1)[0].peak, "transformers" in sys.modules)
"""


def test_a_cold_search_finds_a_car_with_no_request_and_no_transformers(videos, tmp_path):
    extract(videos / "car-detection.mp4", tmp_path / "s", fps=0.25)
    done = subprocess.run([sys.executable, "-c", COLD, tmp_path / "s"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    peak, imported = done.stdout.split()
    assert any(start <= float(peak) <= end for start, end in CARS)
    assert imported == "False"


def test_windows_on_the_curves_that_were_not_tuned_on(data_dir):
    assert figures(published_curves(data_dir, tuning=False), by_rule(RULE))[0] >= 55


@pytest.mark.full
def test_the_fingerprint_that_stores_hold_has_not_changed(videos):
    """A new transformers that fused or dropped weights would disown every store."""
    assert open_encoder(DEFAULT_ENCODER, torch.device("cpu")).fingerprint == "c96bae37e67890d0a349"


@pytest.mark.full
def test_the_tokenizer_read_directly_is_that_of_transformers(videos):
    texts = ["A man's DOG, running!", "  café\tnaïve 東京 🙂", "<pad> </s> x", "long " * 99]
    ours, theirs = (
        tokenize(model.tokenizer, model.config.text_config, texts, torch.device("cpu"))
        for model in (
            checkpoint.read_directly(DEFAULT_ENCODER),
            checkpoint.read_with_transformers(DEFAULT_ENCODER),
        )
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.full
def test_a_car_is_found_among_the_sample_videos(videos):
    (best,) = find("a car drives through a parking lot", videos, fps=0.5, top=1)
    assert best.video.endswith("car-detection.mp4")
    assert max(iou(window, (best.start, best.end)) for window in CARS) >= 0.4
