"""Guesses that never see the video. A model that does not beat them has learnt only where moments sit.

The two for windows choose, from a grid relative to the duration, the one most likely to reach an IoU of 0.5.
Both learn from the training labels alone.
"""

import zlib
from collections import Counter

import numpy as np
import torch

from vtgfast.data.dataset import Dataset
from vtgfast.data.predictions import Prediction
from vtgfast.data.words import tokenize
from vtgfast.metrics.highlights import score_at_random
from vtgfast.metrics.protocols import PROTOCOLS
from vtgfast.metrics.recall import RULES, percent

GRID = np.stack(np.triu_indices(33, 1), 1) / 32
MAX_WORDS = 1000
PENALTIES = (3.0, 10.0, 30.0, 100.0, 300.0)
FOLDS = 5
RANDOM_RUNS = 20


def blind_baselines(train: Dataset, val: Dataset, protocol: str) -> dict[str, dict[str, float]]:
    """Validation scores of the best fixed window, and of a ridge regression on a query's words."""
    gains = _gains(train)
    counts = Counter(word for query in train.queries for word in dict.fromkeys(tokenize(query.text)))
    columns = {word: column for column, (word, _) in enumerate(counts.most_common(MAX_WORDS))}
    bags, prior = _bags(train, columns), gains.mean(0)
    usual = bags.mean(0)
    folds = torch.tensor([zlib.crc32(query.vid.encode(errors="replace")) % FOLDS for query in train.queries])
    weights = _ridge(bags - usual, gains, prior, folds)
    choices = {
        "fixed_window": prior.argmax().expand(len(val)),
        "words_only": (prior + (_bags(val, columns) - usual) @ weights).argmax(1),
    }
    results = {}
    for name, choice in choices.items():
        windows = GRID[choice.numpy()] * val.durations[:, None]
        guesses = [Prediction(None, None, None, ((start, end),)) for start, end in windows.tolist()]
        scores = PROTOCOLS[protocol].score(guesses, val.queries)
        results[name] = {
            metric: value for metric, value in scores.items() if "R1@" in metric or metric == "mIoU"
        }
    return results


def random_baselines(val: Dataset, epochs: int) -> dict[str, dict[str, float]]:
    """The mAP of random saliency, and of the best of one draw an epoch, which is how `best` is chosen."""
    rng = np.random.default_rng(0)
    runs = np.stack([score_at_random(val.queries, epochs, rng) for _ in range(RANDOM_RUNS)])
    return {"random": {"mAP": percent(runs)}, "random_best": {"mAP": percent(runs.max(1))}}


def _gains(dataset: Dataset) -> torch.Tensor:
    """[queries, grid]: 1 for a hit, with a little of the IoU to break ties."""
    gains = np.empty((len(dataset), len(GRID)), dtype=np.float32)
    for row, query, duration in zip(gains, dataset.queries, dataset.durations, strict=True):
        iou = RULES["standard"].iou(GRID[:, None], np.sort(query.windows) / duration).max(1)
        row[:] = (iou >= 0.5) + 0.1 * iou
    return torch.from_numpy(gains)


def _bags(dataset: Dataset, columns: dict[str, int]) -> torch.Tensor:
    bags = np.zeros((len(dataset), len(columns)), dtype=np.float32)
    for row, query in zip(bags, dataset.queries, strict=True):
        row[[columns[word] for word in tokenize(query.text) if word in columns]] = 1
    return torch.from_numpy(bags)


def _ridge(bags: torch.Tensor, gains: torch.Tensor, prior: torch.Tensor, folds: torch.Tensor) -> torch.Tensor:
    """[words, grid], with the penalty that does best in cross-validation by video."""
    gram, moments, identity = bags.T @ bags, bags.T @ (gains - prior), torch.eye(bags.shape[1])
    earned = torch.zeros(len(PENALTIES))
    for fold in range(FOLDS):
        x, y = bags[folds == fold], gains[folds == fold]
        rest_gram, rest_moments = gram - x.T @ x, moments - x.T @ (y - prior)
        for index, penalty in enumerate(PENALTIES):
            guesses = prior + x @ torch.linalg.solve(rest_gram + penalty * identity, rest_moments)
            earned[index] += y.gather(1, guesses.argmax(1, keepdim=True)).sum()
    return torch.linalg.solve(gram + PENALTIES[int(earned.argmax())] * identity, moments)
