"""The peak memory of training on a synthetic set, and on one with ten times the videos.

python -m benchmarks.streaming
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from vtgfast.data.synthetic import SyntheticOptions, write_synthetic

# The system's own count, in a process of its own. Unlike ru_maxrss, it does not start at the parent's.
_TRAIN = """
import re, sys
from vtgfast.cli import main
assert main(sys.argv[1:]) == 0
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


class Case(NamedTuple):
    videos: int  # in the smaller set
    shape: dict[str, int]
    recipe: str
    settings: str  # a small model, beside which the data's share shows


CASES = {
    "pooled": Case(300, {"feature_size": 1024}, "span", "model.hidden_size=8 model.blocks=1"),
    "layered": Case(
        20,
        {"feature_size": 768, "word_size": 512, "layers": 4, "tokens": 50},
        "mq-charades-sta",
        "batch_size=2 features.layers=2 model.width=16 model.heads=2 model.codebook.codes=8",
    ),
}


def measure(case: Case, times: int) -> tuple[int, int]:
    """The bytes of the features of `times` the case's videos, and the peak bytes of training on them."""
    with tempfile.TemporaryDirectory() as folder:
        data = write_synthetic(Path(folder), SyntheticOptions(times * case.videos, frames=20, **case.shape))
        size = sum(path.stat().st_size for path in Path(folder).rglob("*.npy"))
        files = ["--train", data.train, "--val", data.val, "--features", *data.features, "--text", data.text]
        arguments = ["train", case.recipe, *files, "--device", "cpu", "--out", f"{folder}/run"]
        arguments += [f"--set={setting}" for setting in ["epochs=1", *case.settings.split()]]
        done = subprocess.run([sys.executable, "-c", _TRAIN, *arguments], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return size, 1024 * int(done.stdout.split()[-1])


def main() -> None:
    for name, case in CASES.items():
        found = {times: measure(case, times) for times in (1, 10)}
        for times, (size, peak) in found.items():
            print(f"{name}: {times * case.videos} videos, {size / 1e6:.0f} MB; peak {peak / 1e6:.0f} MB")
        print(f"{name}: growth {found[10][1] / found[1][1] - 1:+.1%}")


if __name__ == "__main__":
    main()
