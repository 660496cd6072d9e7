"""Two guesses that never see the video. A model that does not beat them has learnt only where moments sit.

Both choose, from a grid of windows relative to the duration, the one most likely to reach an IoU of 0.5.
Both learn from the training labels alone.
"""

import zlib
from collections import Counter

import numpy as np
import torch

from vtgfast.data.dataset import Dataset
from vtgfast.data.words import tokenize
from vtgfast.metrics.recall import PROTOCOLS, score_windows

GRID = np.stack(np.triu_indices(33, 1), 1) / 32
MAX_WORDS = 1000
PENALTIES = (3.0, 10.0, 30.0, 100.0, 300.0)
FOLDS = 5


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
    truth, results = [query.windows for query in val.queries], {}
    for name, choice in choices.items():
        windows = GRID[choice.numpy()] * val.durations[:, None]
        scores = score_windows(windows[:, None].tolist(), truth, protocol)
        results[name] = {metric: value for metric, value in scores.items() if not metric.startswith("R5")}
    return results


def _gains(dataset: Dataset) -> torch.Tensor:
    """[queries, grid]: 1 for a hit, with a little of the IoU to break ties."""
    gains = np.empty((len(dataset), len(GRID)), dtype=np.float32)
    for row, query, duration in zip(gains, dataset.queries, dataset.durations, strict=True):
        iou = PROTOCOLS["standard"].iou(GRID[:, None], np.sort(query.windows) / duration).max(1)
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
