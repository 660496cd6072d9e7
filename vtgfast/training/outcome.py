"""How a run ended."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vtgfast.metrics.baselines import blind_baselines, position_baselines, random_baselines
from vtgfast.metrics.protocols import PROTOCOLS
from vtgfast.runs.recipe import Recipe
from vtgfast.runs.tensor_files import FORMAT
from vtgfast.training.checkpoint import Epoch, best_epoch
from vtgfast.training.datasets import Splits
from vtgfast.utils.records import write_records


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How a run ended. Scores are on the validation set, in percent, by metric.

    Attributes:
        run: The run folder.
        synthetic: Whether the data was.
        protocol: The protocol of the scores.
        metric: The score that chose the best epoch.
        best_epoch: Counted from 1; None for a run over several domains.
        best, last: The scores of the best and the last epoch, or their means over the domains.
        baselines: The scores of each guess that never sees the video.
        history: The lines of metrics.jsonl.
        domains: Each domain's own outcome.
    """

    run: str
    synthetic: bool
    protocol: str
    metric: str
    best_epoch: int | None
    best: dict[str, float]
    last: dict[str, float]
    baselines: dict[str, dict[str, float]]
    history: list[Epoch]
    domains: dict[str, "Outcome"] = dataclasses.field(default_factory=dict)


def final_outcome(
    folder: Path, recipe: Recipe, data: Splits, synthetic: bool, history: list[Epoch]
) -> Outcome:
    """The best and the last epoch's scores, beside those of guesses that never see the video."""
    best = best_epoch(history, recipe.metric)
    if PROTOCOLS[recipe.protocol].windows:
        baselines = blind_baselines(data.train, data.val, recipe.protocol)
    else:
        baselines = random_baselines(data.val, len(history))
        baselines |= position_baselines(data.train, data.val, recipe.protocol)
    about = str(folder), synthetic, recipe.protocol, recipe.metric
    return Outcome(*about, best["epoch"], best["val"], history[-1]["val"], baselines, history)


def mean_outcome(folder: Path, domains: Mapping[str, Outcome]) -> Outcome:
    parts = list(domains.values())
    return dataclasses.replace(
        parts[0],
        run=str(folder),
        best_epoch=None,
        best=reduce_scores([part.best for part in parts]),
        last=reduce_scores([part.last for part in parts]),
        baselines={
            name: reduce_scores([part.baselines[name] for part in parts]) for name in parts[0].baselines
        },
        history=[],
        domains=dict(domains),
    )


def write_summary(outcome: Outcome) -> None:
    left_out = ("run", "history")  # the folder may move, and metrics.jsonl has the rest
    summary = dataclasses.asdict(
        outcome, dict_factory=lambda items: {k: v for k, v in items if k not in left_out}
    )
    write_records(Path(outcome.run, "summary.json"), [{"format": FORMAT, **summary}])


def reduce_scores(
    rows: Sequence[Mapping[str, float]], reduce: Callable[[list[float]], Any] = np.mean
) -> dict[str, float]:
    """One figure for each metric that all the rows have."""
    shared = [name for name in rows[0] if all(name in row for row in rows)]
    return {name: round(float(reduce([row[name] for row in rows])), 2) for name in shared}
