"""Which queries each step of an epoch trains on, and which of them are this rank's."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from vtgfast.data.batch import Batch
from vtgfast.data.dataset import Dataset, Example
from vtgfast.training.recipe import Recipe
from vtgfast.training.team import ALONE, Team


class Step(NamedTuple):
    examples: list[Example]  # of all ranks
    batches: Iterator[Batch]  # this rank's, each loaded when it is asked for
    shares: list[float]  # each batch's share of the examples


def steps_per_epoch(recipe: Recipe, dataset: Dataset) -> int:
    return recipe.passes * math.ceil(len(dataset) / (recipe.batch_size * recipe.accumulate))


def seed_epoch(seed: int, epoch: int, rank: int = 0) -> np.random.Generator:
    """Seed PyTorch for this rank, and give the data's generator, which is alike on all.

    Each epoch starts afresh, so resuming needs no generator's state.
    """
    rng = np.random.default_rng([seed, epoch])
    torch.manual_seed(int(rng.integers(2**63)) + rank)
    return rng


def epoch_steps(
    recipe: Recipe, dataset: Dataset, epoch: int, device: torch.device, team: Team = ALONE
) -> Iterator[Step]:
    """The same steps for any number of ranks. No query is dropped or counted twice to even them out."""
    rng = seed_epoch(recipe.seed, epoch, team.rank)
    for _ in range(recipe.passes):
        for examples in dataset.draw_pass(
            recipe.batch_size * recipe.accumulate, rng, sort=recipe.sort_batches
        ):
            # Dealt out like cards, so that each rank gets long videos and short ones.
            count = min(len(examples), team.size * math.ceil(len(examples) / recipe.batch_size))
            hands = [examples[first::count] for first in range(team.rank, count, team.size)]
            shares = [len(hand) / len(examples) for hand in hands]
            if not hands:  # the others still wait for this rank's gradient
                hands, shares = [examples[:1]], [0.0]
            yield Step(examples, (dataset.training_batch(hand, device) for hand in hands), shares)
