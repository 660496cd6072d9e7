"""Times inference with and without sharing a video's work: `python -m benchmarks.bias.sharing`.

The batches are synthetic, and a CPU is timed on one thread by CPU time.
"""

import argparse
import dataclasses
import functools

import numpy as np
import torch

from benchmarks.bias.cost import ratio, seconds
from vtgfast.data.batch import Batch, Repeats, collate
from vtgfast.runs.inference import WINDOWS
from vtgfast.training import Recipe, load_recipe
from vtgfast.utils import devices

RECIPES = ["span-charades-sta", "span", "mq", "mq-charades-sta"]


def synthetic_batch(recipe: Recipe, queries: int, device: torch.device) -> Batch:
    """Of the recipe's shape and size, with `queries` for each video."""
    shape, rng = recipe.synthetic, np.random.default_rng(0)
    grid, layers = ((shape.layers, shape.tokens), (shape.layers,)) if shape.layers else ((), ())
    owners = (np.arange(recipe.batch_size) // queries).tolist()
    videos = [rng.standard_normal((shape.frames, *grid, shape.feature_size), np.float32) for _ in set(owners)]
    sentences = [rng.standard_normal((shape.words, *layers, shape.word_size)) for _ in owners]
    batch = collate([videos[owner] for owner in owners], sentences, None, device)
    return dataclasses.replace(batch, repeats=Repeats.among(owners, device))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queries", type=int, default=3, help="for each video (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device")
    args = parser.parse_args()
    if min(args.queries, args.rounds) < 1:
        parser.error("--queries and --rounds must be at least 1")
    device = devices.pick_device(args.device)
    torch.set_num_threads(1)
    print("| Recipe | Shared, ms | Not shared, ms | Speed-up (range) |\n|---|---|---|---|")
    for name in RECIPES:
        recipe = load_recipe(name)
        batch = synthetic_batch(recipe, args.queries, device)
        model = recipe.model.build(batch.frames.shape[-1], batch.words.shape[-1], batch.frames.shape[2:-1])
        model.to(device).eval()
        calls = [
            functools.partial(model.decode, one, WINDOWS, recipe.nms_iou)
            for one in (batch, dataclasses.replace(batch, repeats=Repeats()))
        ]
        with devices.autocast(devices.inference_precision(recipe.precision, device), device):
            rounds = [[seconds(call, device) for call in calls] for _ in range(1 + args.rounds)][1:]
        shared, apart = 1e3 * np.median(rounds, 0)
        print(f"| `{name}` | {shared:.1f} | {apart:.1f} | {ratio(rounds)[1]} |", flush=True)


if __name__ == "__main__":
    main()
