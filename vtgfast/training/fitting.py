"""The function behind `vtgfast train`."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from vtgfast.data.files import PathLike
from vtgfast.training import devices
from vtgfast.training.board import require_tensorboard
from vtgfast.training.domains import domains_to_train
from vtgfast.training.job import plan
from vtgfast.training.keeper import Keeper
from vtgfast.training.loop import Loop
from vtgfast.training.outcome import Outcome, mean_outcome, write_summary
from vtgfast.training.preparation import given_sources
from vtgfast.training.recipe import Recipe, load_recipe
from vtgfast.training.team import Team


def train(
    recipe: PathLike | Recipe | None = None,
    *,
    train: PathLike | None = None,
    val: PathLike | None = None,
    features: PathLike | Sequence[PathLike] = (),
    fps: float | None = None,
    text: PathLike | None = None,
    durations: PathLike | Sequence[PathLike] = (),
    out: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    resume: bool = False,
    init: PathLike | None = None,
    tensorboard: bool = False,
    device: str | torch.device | None = None,
) -> Outcome:
    """Train a model into the new run folder `out`, or with `resume`, carry on the run that is there.

    With no data, a synthetic set stands in. `init` is a run to fine-tune. The recipe defaults to that run's,
    or to "span", or with no data to "demo". Under torchrun, every process calls this and gets the outcome.
    """
    team = Team.of_this_process()
    device, sources = team.pick_device(device), given_sources(train, val, features, text, fps, durations)
    with devices.working_on(device), team.joined(device), contextlib.ExitStack() as held:
        options: dict[str, Any] = {"init": init, "tensorboard": tensorboard, "resume": resume, "held": held}
        job = team.lead(lambda: plan(recipe, settings, sources, out, **options))
        if job.tensorboard:
            team.lead(require_tensorboard)
        # Each machine may keep the data in a place of its own.
        keeper = Keeper(dataclasses.replace(job, sources=sources or job.sources), held)
        if job.recipe.domains:
            return _train_domains(keeper, team, device, held)
        return Loop(keeper, team, device, held).run()


def _train_domains(keeper: Keeper, team: Team, device: torch.device, held: contextlib.ExitStack) -> Outcome:
    job = keeper.job
    names = team.each(lambda: domains_to_train(job.recipe, job.sources))
    jobs = [dataclasses.replace(job, recipe=load_recipe(job.recipe, {"domain": name})) for name in names]
    keepers = team.each(lambda: [keeper.of_domain(one) if team.leads else Keeper(one, held) for one in jobs])
    # All are checked first, so that a late domain's bad file stops the run before the first one trains.
    loops = {name: Loop(one, team, device, held) for name, one in zip(names, keepers, strict=True)}
    team.lead(keeper.describe_domains)
    outcomes = {name: loops.pop(name).run() for name in names}
    outcome = team.lead(lambda: mean_outcome(keeper.run.folder, outcomes))
    team.lead(functools.partial(write_summary, outcome))
    return outcome
