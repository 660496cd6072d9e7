"""One epoch: its steps, then validation."""

import itertools
import logging
import time
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from vtgfast.data.dataset import Dataset, Example
from vtgfast.data.errors import InputError, some
from vtgfast.metrics.protocols import PROTOCOLS
from vtgfast.ops.ranges import named
from vtgfast.training.checkpoint import Epoch
from vtgfast.training.inference import Decoded, decode_crops, join_crops
from vtgfast.training.preparation import Data
from vtgfast.training.recipe import Recipe
from vtgfast.training.steps import epoch_steps
from vtgfast.training.trainer import Trainer

log = logging.getLogger(__name__)

CHECK_STEPS = {"cpu": 1, "cuda": 100}  # between looks at the losses, each of which empties a GPU's queue
_MOST_IDS = 512

Losses = dict[str, np.ndarray]  # by name, a value for each step


def run_epoch(epoch: int, trainer: Trainer, data: Data) -> tuple[Epoch, Losses]:
    recipe, rate, began = trainer.recipe, trainer.learning_rate, time.perf_counter()
    by_step = _train(epoch, trainer, data.train)
    seconds = time.perf_counter() - began
    statistics = _statistics(trainer)
    with named("validate"):
        scores = validate(trainer, data.val)

    losses = {name: float(values.mean()) for name, values in by_step.items()}
    loss = sum(losses.values())
    shown = "  ".join(f"{m} {scores[m]:.2f}" for m in dict.fromkeys(("R1@0.5", recipe.metric)) if m in scores)
    shown += "".join(f"  {name.replace('_', ' ')} {value:g}" for name, value in statistics.items())
    log.info("epoch %d/%d  loss %.4f  %s  %.1f s", epoch, recipe.epochs, loss, shown, seconds)
    record = {
        "epoch": epoch,
        "loss": loss,
        "losses": losses,
        "learning_rate": rate,
        "loss_scale": trainer.scaler.get_scale(),
        "seconds": round(seconds, 3),
        **statistics,
        "val": scores,
    }
    return record, by_step


def validate(trainer: Trainer, dataset: Dataset) -> dict[str, float]:
    """The ranks share out the batches that one process would make, so the scores are that process's."""
    team, recipe = trainer.team, trainer.recipe
    part = slice(team.rank, None, team.size)
    parts = team.gather(decode_crops(trainer.result, dataset, recipe, trainer.device, part=part))
    return team.lead(lambda: _score(itertools.chain(*parts), dataset, recipe))


def _score(decoded: Iterable[Decoded], dataset: Dataset, recipe: Recipe) -> dict[str, float]:
    predictions = [answer.prediction for answer in join_crops(decoded, dataset, recipe)]
    scores = PROTOCOLS[recipe.protocol].score(predictions, dataset.queries)
    if recipe.metric not in scores:
        raise InputError(
            f"the validation set gives no {recipe.metric}; set metric to one of {some(scores, 14)}"
        )
    return scores


def _train(epoch: int, trainer: Trainer, dataset: Dataset) -> Losses:
    recipe, team, total = trainer.recipe, trainer.team, trainer.steps_per_epoch
    steps = epoch_steps(recipe, dataset, epoch, trainer.device, team)
    interval = CHECK_STEPS[trainer.device.type]
    rows: list[np.ndarray] = []
    unchecked: list[tuple[list[Example], Tensor]] = []
    title = f"epoch {epoch}/{recipe.epochs}"
    with tqdm(steps, title, total, leave=False, disable=None if team.leads else True) as progress:
        for number, step in enumerate(progress, 1):
            losses = trainer.step(step.batches, step.shares)
            unchecked.append((step.examples, torch.stack(list(losses.values()))))
            if len(unchecked) < interval and number < total:
                continue
            own = torch.stack([values for _, values in unchecked]).cpu().double().numpy()
            for (examples, _), row in zip(unchecked, np.sum(team.gather(own), 0), strict=True):
                if not np.isfinite(row).all():
                    names = [name for name, value in zip(losses, row, strict=True) if not np.isfinite(value)]
                    what = f"the loss ({some(names)}) is not finite in epoch {epoch}, step {len(rows) + 1}"
                    raise team.common(_diverged(what, examples, dataset))
                rows.append(row)
            unchecked.clear()
    # No later loss shows what the last gradient did, and such weights must not be saved.
    if not torch.stack([weight.isfinite().all() for weight in trainer.model.parameters()]).all():
        what = f"the gradient is not finite in epoch {epoch}, step {total}"
        raise team.common(_diverged(what, step.examples, dataset))
    return dict(zip(losses, np.transpose(rows), strict=True))


def _diverged(what: str, examples: Sequence[Example], dataset: Dataset) -> InputError:
    ids = [dataset.queries[index].qid for index in sorted(example.crop.query for example in examples)]
    return InputError(
        f"{what}, on the queries {some(ids, _MOST_IDS)}. Nothing of this epoch is saved. Check their "
        "features, or try a lower learning_rate, features.normalize=l2 or precision=fp32"
    )


def _statistics(trainer: Trainer) -> dict[str, float]:
    for tally in trainer.model.tallies():
        tally.copy_(torch.stack(trainer.team.gather(tally.cpu())).sum(0))
    return trainer.model.statistics()
