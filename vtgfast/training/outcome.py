"""How a run ended."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from vtgfast.data.files import write_records
from vtgfast.training.checkpoint import Epoch
from vtgfast.training.tensor_files import FORMAT


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How a run ended. Scores are on the validation set, in percent.

    Over several `domains`, they are the means of the domains' scores, and there is no one best epoch.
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


def mean_outcome(folder: Path, domains: Mapping[str, Outcome]) -> Outcome:
    parts = list(domains.values())
    return dataclasses.replace(
        parts[0],
        run=str(folder),
        best_epoch=None,
        best=_mean([part.best for part in parts]),
        last=_mean([part.last for part in parts]),
        baselines={name: _mean([part.baselines[name] for part in parts]) for name in parts[0].baselines},
        history=[],
        domains=dict(domains),
    )


def write_summary(outcome: Outcome) -> None:
    left_out = ("run", "history")  # the folder may move, and metrics.jsonl has the rest
    summary = dataclasses.asdict(
        outcome, dict_factory=lambda items: {k: v for k, v in items if k not in left_out}
    )
    write_records(Path(outcome.run, "summary.json"), [{"format": FORMAT, **summary}])


def _mean(rows: Sequence[dict[str, float]]) -> dict[str, float]:
    shared = [name for name in rows[0] if all(name in row for row in rows)]
    return {name: round(float(np.mean([row[name] for row in rows])), 2) for name in shared}
