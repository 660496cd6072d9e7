"""The peak memory of training on a synthetic set, and on one with ten times the videos.

python -m benchmarks.streaming [--videos N]
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from vtgfast.data.synthetic import SyntheticOptions, write_synthetic

SETTINGS = ["epochs=1", "batch_size=2", "features.layers=2", "model.width=16", "model.heads=2"]
# The system's own count, in a process of its own. Unlike ru_maxrss, it does not start at the parent's.
_TRAIN = """
import re, sys
from vtgfast.cli import main
assert main(sys.argv[1:]) == 0
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def measure(videos: int) -> tuple[int, int]:
    """The bytes of layered video and text features, and the peak bytes of a process that trains on them."""
    options = SyntheticOptions(videos, frames=20, feature_size=768, word_size=512, layers=4, tokens=50)
    with tempfile.TemporaryDirectory() as folder:
        data = write_synthetic(Path(folder), options)
        size = sum(path.stat().st_size for path in Path(folder).rglob("*.npy"))
        files = ["--train", data.train, "--val", data.val, "--features", *data.features, "--text", data.text]
        arguments = ["train", "mq-charades-sta", *files, "--device", "cpu", "--out", f"{folder}/run"]
        arguments += [f"--set={setting}" for setting in [*SETTINGS, "model.codebook.codes=8"]]
        done = subprocess.run([sys.executable, "-c", _TRAIN, *arguments], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return size, 1024 * int(done.stdout.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--videos", type=int, default=20, help="in the smaller set; each takes about 5 MB")
    fewer, peaks = parser.parse_args().videos, []
    for videos in (fewer, 10 * fewer):
        size, peak = measure(videos)
        peaks.append(peak)
        print(f"{videos} videos, {size / 1e6:,.0f} MB of features: peak {peak / 1e6:.0f} MB")
    print(f"growth: {peaks[1] / peaks[0] - 1:+.1%}")


if __name__ == "__main__":
    main()
