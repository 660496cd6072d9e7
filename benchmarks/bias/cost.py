"""Times shuffling beside its baseline, in turns, on synthetic batches: `python -m benchmarks.bias.cost`.

A CPU is timed on one thread by CPU time, so that other work disturbs it little. The exit status is 1 if a
ratio is over its bound.
"""

import argparse
import itertools
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np
import torch

from vtgfast.data.batch import Batch, collate
from vtgfast.runs.inference import WINDOWS
from vtgfast.training import Recipe, load_recipe
from vtgfast.training.trainer import Trainer
from vtgfast.utils import devices

BASELINES = {
    "shuffle-charades-cd": "span-charades-cd",
    "shuffle-activitynet-cd": "span-activitynet-cd",
    "shuffle": "span",
    "mq-shuffle": "mq",
}
STEP_BOUND, INFERENCE_BOUND = 2.1, 1.15
QUERIES_A_ROUND = 8  # one query is too quick to time alone


def synthetic_batch(recipe: Recipe, size: int, device: torch.device) -> Batch:
    """Of the recipe's shape, with lengths spread evenly from the longest down to half."""
    shape, rng = recipe.synthetic, np.random.default_rng(0)
    frames, words = (np.linspace(most, most // 2, size).astype(int) for most in (shape.frames, shape.words))
    videos = [rng.standard_normal((n, shape.feature_size)) for n in frames]
    sentences = [rng.standard_normal((n, shape.word_size)) for n in rng.permutation(words)]
    return collate(videos, sentences, np.sort(rng.random((size, 2))) * frames[:, None], device)


def workloads(name: str, device: torch.device) -> tuple[Callable[[], object], Callable[[], object]]:
    """A whole training step, and inference for single queries."""
    torch.manual_seed(0)
    recipe = load_recipe(name)
    batch, single = (synthetic_batch(recipe, size, device) for size in (recipe.batch_size, 1))
    model = recipe.model.build(recipe.synthetic.feature_size, recipe.synthetic.word_size).to(device)
    with torch.no_grad():
        model.calibrate([batch])
    trainer = Trainer(model, recipe, 100, device)

    @torch.no_grad()
    def infer() -> object:
        trainer.result.eval()
        with devices.autocast(devices.inference_precision(recipe.precision, device), device):
            return [trainer.result.decode(single, WINDOWS, recipe.nms_iou) for _ in range(QUERIES_A_ROUND)]

    return lambda: trainer.step(itertools.repeat(batch)), infer


def seconds(call: Callable[[], object], device: torch.device) -> float:
    clock = time.process_time if device.type == "cpu" else time.perf_counter
    began = clock()
    call()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return clock() - began


def ratio(rounds: list[list[float]]) -> tuple[float, str]:
    """The median of each round's second time over its first; and as text, with their range."""
    ratios = [second / first for first, second in rounds]
    median = statistics.median(ratios)
    return median, f"{median:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", choices=BASELINES, default=list(BASELINES))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    device, over = devices.pick_device(args.device), False
    torch.set_num_threads(1)
    print("| Recipe | Work | Baseline, ms | With shuffling, ms | Ratio (range) |\n|---|---|---|---|---|")
    for name in args.recipes:
        with devices.working_on(device):
            steps, inferences = zip(workloads(BASELINES[name], device), workloads(name, device), strict=True)
            for work, calls, count, bound in (
                ("step", steps, 1, STEP_BOUND),
                ("one query", inferences, QUERIES_A_ROUND, INFERENCE_BOUND),
            ):
                rounds = [[seconds(call, device) for call in calls] for _ in range(1 + args.rounds)][1:]
                baseline, ours = 1e3 * np.median(rounds, 0) / count
                median, text = ratio(rounds)
                over |= median > bound
                note = f", over {bound}" if median > bound else ""
                print(f"| `{name}` | {work} | {baseline:.1f} | {ours:.1f} | {text}{note} |", flush=True)
    return int(over)


if __name__ == "__main__":
    sys.exit(main())
