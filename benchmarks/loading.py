"""How busy the loader keeps a model that only sleeps for three plain copies of its batch.

The features are synthetic, of `mq-qvhighlights`' shape, in float16, and in the system's file cache.
"""

import argparse
import dataclasses
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from vtgfast.data.batch import Batch
from vtgfast.data.features import cache
from vtgfast.data.loader import Loader
from vtgfast.models.interface import Model, Moments
from vtgfast.runs.recipe import Recipe, load_recipe
from vtgfast.training.batches import steps_per_epoch
from vtgfast.training.datasets import CPU, load_data, synthetic_sources
from vtgfast.training.loop import train_steps
from vtgfast.training.trainer import Trainer

COPIES = 3
ROUNDS = 3


class Sleeper(Model):
    def __init__(self, seconds_a_byte: float) -> None:
        super().__init__()
        self.weight, self.seconds_a_byte = torch.nn.Parameter(torch.ones(())), seconds_a_byte
        self.slept, self.bytes = 0.0, 0

    def losses(self, batch: Batch) -> dict[str, torch.Tensor]:
        seconds = COPIES * batch.frames.nbytes * self.seconds_a_byte
        time.sleep(seconds)
        self.slept, self.bytes = self.slept + seconds, self.bytes + batch.frames.nbytes
        return {"weight": self.weight.square()}

    def decode(self, batch: Batch, count: int, nms_iou: float) -> Moments:
        raise NotImplementedError("it is never validated")


def copy_rate(size: int) -> float:
    """Bytes a second of one thread's copy between two buffers that are in memory."""
    source, target, times = np.ones(size, np.uint8), np.ones(size, np.uint8), []
    for _ in range(5):
        began = time.perf_counter()
        np.copyto(target, source)
        times.append(time.perf_counter() - began)
    return size / statistics.median(times)


def epoch(recipe: Recipe, loader: Loader, seconds_a_byte: float) -> tuple[float, float]:
    """The share of the epoch for which the model was busy, and the bytes a second that it got."""
    model = Sleeper(seconds_a_byte)
    trainer = Trainer(model, recipe, steps_per_epoch(recipe, loader.dataset), CPU)
    began = time.perf_counter()
    train_steps(1, trainer, loader)
    seconds = time.perf_counter() - began
    return model.slept / seconds, model.bytes / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=32, help="in an epoch")
    steps = parser.parse_args().steps
    recipe = load_recipe("mq-qvhighlights", {"synthetic.videos": 80, "passes": steps // 2})
    print("| Read from | Busy | GB/s with no model | GB/s of a plain copy |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        sources = synthetic_sources(Path(folder), recipe)
        for path in Path(sources.features[0]).glob("*.npy"):
            np.savez(Path(folder, path.stem), np.load(path))
        ways = {
            "the temporary file": (sources, cache.CACHE_BYTES),
            ".npy files": (sources, 0),
            ".npz files": (dataclasses.replace(sources, features=(folder,)), 0),
        }
        for name, (where, room) in ways.items():
            with mock.patch.object(cache, "CACHE_BYTES", room):
                loader = Loader(load_data(where, recipe).train, CPU)
            rows = []
            for _ in range(ROUNDS):
                rate = copy_rate(
                    recipe.batch_size * recipe.synthetic.frames * loader.dataset.videos.frame_bytes
                )
                rows.append((epoch(recipe, loader, 1 / rate)[0], epoch(recipe, loader, 0)[1], rate))
            busy, loaded, copied = np.median(rows, 0)
            print(f"| {name} | {busy:.0%} | {loaded / 1e9:.1f} | {copied / 1e9:.1f} |", flush=True)


if __name__ == "__main__":
    main()
