"""A run's state after an epoch.

One file holds all of it, so one rename saves it. The weights and the log that users read are copies, written
afterwards and again on resuming. So no stop, wherever it falls, leaves the parts at odds for good.
"""

import dataclasses
from typing import Any

from torch import Tensor

from vtgfast.runs.folder import Run
from vtgfast.runs.tensor_files import under
from vtgfast.training.trainer import result_weights
from vtgfast.utils.errors import InputError
from vtgfast.utils.records import write_records
from vtgfast.utils.stored import DamagedError

Epoch = dict[str, Any]  # a line of metrics.jsonl

_LATEST, _PREVIOUS = "resume", "resume.previous"


def best_epoch(history: list[Epoch], metric: str) -> Epoch:
    return max(history, key=lambda epoch: epoch["val"][metric])


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    state: dict[str, Tensor]  # the trainer's
    earlier_best: dict[str, Tensor]  # the best epoch's weights, unless that is the last one
    history: list[Epoch]
    recipe: dict[str, Any]
    setup: dict[str, Any]  # all else that the weights' last bits depend on

    @property
    def best(self) -> dict[str, Tensor]:
        return self.earlier_best or result_weights(self.state)

    @staticmethod
    def exists(run: Run) -> bool:
        return run.has(_LATEST) or run.has(_PREVIOUS)

    @classmethod
    def load(cls, run: Run) -> "Checkpoint | None":
        """None if the run has saved no epoch."""
        names = [name for name in (_LATEST, _PREVIOUS) if run.has(name)]
        restart = f"--init {run.folder} starts a new run from its best weights"
        if not names and (run.has("best") or run.has("last")):
            raise InputError(f"{run.path(_LATEST)}: no such file, so the run cannot resume; {restart}")
        if not names:
            return None
        try:
            tensors, notes = run.load(names[0])
        except DamagedError as error:
            advice = "delete it, and --resume goes on from the save before" if names[1:] else restart
            raise DamagedError(f"{error}; {advice}") from None
        parts = (notes[key] for key in ("history", "recipe", "setup"))
        return cls(under("state.", tensors), under("best.", tensors), *parts)

    def save(self, run: Run) -> None:
        tensors = {f"state.{key}": value for key, value in self.state.items()}
        tensors |= {f"best.{key}": value for key, value in self.earlier_best.items()}
        if run.has(_LATEST):
            run.path(_LATEST).replace(run.path(_PREVIOUS))
        run.save(_LATEST, tensors, {"history": self.history, "recipe": self.recipe, "setup": self.setup})
        self.publish(run)

    def publish(self, run: Run) -> None:
        run.save("best", self.best, {"epoch": best_epoch(self.history, self.recipe["metric"])["epoch"]})
        run.save("last", result_weights(self.state), {"epoch": len(self.history)})
        write_records(run.folder / "metrics.jsonl", self.history)

    @staticmethod
    def drop_previous(run: Run) -> None:
        if run.has(_LATEST):
            run.path(_PREVIOUS).unlink(missing_ok=True)
