import sys

import numpy as np
import pytest

from tests.support.videos import write_video


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
def test_an_hour_takes_the_memory_of_six_minutes(tmp_path, clip):
    from benchmarks.video.long import extract_and_search

    noise = np.random.default_rng(0).integers(0, 255, (20, 128, 128, 3), np.uint8)
    video = write_video(tmp_path / "a.mp4", noise, rate=2)
    short, long = (
        extract_and_search(video, tmp_path, seconds, "--encoder", clip, "--fps", 2, "--layers", 3)
        for seconds in (360, 3600)
    )
    assert (short[0]["frames"], long[0]["frames"]) == (720, 7200)
    # The hour's packets are 70 MB, and its decoded frames 180 MB.
    assert long[1] < short[1] + 20
    assert long[2] < short[2] + 20
