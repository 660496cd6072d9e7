"""One model's training, from its data to its last epoch. Every rank goes through all of it."""

import contextlib
import functools
import logging
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vtgfast.data.errors import InputError, some
from vtgfast.data.sources import Sources
from vtgfast.metrics.protocols import PROTOCOLS
from vtgfast.models import Model
from vtgfast.ops import backends
from vtgfast.training import fine_tuning
from vtgfast.training.baselines import blind_baselines, random_baselines
from vtgfast.training.checkpoint import Checkpoint, Epoch, best_epoch
from vtgfast.training.epoch import run_epoch
from vtgfast.training.fingerprint import difference, fingerprint
from vtgfast.training.keeper import Keeper
from vtgfast.training.outcome import Outcome, write_summary
from vtgfast.training.preparation import KnownText, build_model, calibrate, load_data, synthetic_sources
from vtgfast.training.run import Run
from vtgfast.training.steps import steps_per_epoch
from vtgfast.training.team import Team
from vtgfast.training.tensor_files import on_cpu
from vtgfast.training.trainer import Trainer

log = logging.getLogger(__name__)


class Loop:
    """Making one reads and checks everything; `run` trains.

    `keeper` is called only through `team.lead`, so the other machines need not see the run folder.
    """

    def __init__(self, keeper: Keeper, team: Team, device: torch.device, held: contextlib.ExitStack) -> None:
        self.keeper, self.team, self.device = keeper, team, device
        self.job, self.recipe = keeper.job, keeper.job.recipe
        known = team.lead(self._known_text)
        self.sources = self.job.sources or team.each(lambda: self._synthetic_sources(held))
        self.data = team.each(lambda: load_data(self.sources, self.recipe, device, known))
        self.fingerprint = team.each(lambda: fingerprint(self.data))
        if team.size > 1:
            self._require_same_data()
        self.checkpoint = team.lead(lambda: keeper.checkpoint(self.fingerprint))
        self.model, rng = build_model(self.recipe, self.data, device)
        if self.checkpoint is None:
            self.model.load_state_dict(team.lead(lambda: self._first_weights(self.model, rng)))

    def run(self) -> Outcome:
        team, (trainer, history) = self.team, self._begin()
        try:
            for epoch in range(len(history) + 1, self.recipe.epochs + 1):
                record, losses = run_epoch(epoch, trainer, self.data)
                history.append(record)
                team.lead(functools.partial(self.keeper.after_epoch, trainer, history, losses))
        except KeyboardInterrupt:
            if team.leads:
                log.info("%s", self.keeper.how_to_resume())
            raise
        return team.lead(lambda: self._finish(history))

    def _begin(self) -> tuple[Trainer, list[Epoch]]:
        found, self.checkpoint = self.checkpoint, None  # it is several times the model's size
        steps = steps_per_epoch(self.recipe, self.data.train)
        trainer = Trainer(self.model, self.recipe, steps, self.device, self.team)
        if found is not None:
            trainer.restore(found.state)
        self.team.lead(lambda: self.keeper.begin(self.sources, self.data, self.fingerprint, trainer, found))
        self.team.lead(lambda: self._announce(trainer))
        return trainer, [] if found is None else found.history

    def _known_text(self) -> KnownText:
        if self.job.init is None:
            return KnownText()
        # Once a run has recorded its own text, it no longer needs the one that it began from.
        return fine_tuning.known_text(self.keeper.run if self.keeper.described else self._starting_run())

    def _starting_run(self) -> Run:
        return fine_tuning.starting_run(str(self.job.init), self.recipe.domain)

    def _synthetic_sources(self, held: contextlib.ExitStack) -> Sources:
        if self.team.leads:
            return self.keeper.synthetic_sources()
        return synthetic_sources(Path(held.enter_context(tempfile.TemporaryDirectory())), self.recipe)

    def _require_same_data(self) -> None:
        first, *others = self.team.gather(self.fingerprint)
        for rank, theirs in enumerate(others, 1):
            if what := difference(first, theirs):
                raise self.team.common(InputError(f"rank {rank}: the {what} differ from those of rank 0"))

    def _first_weights(self, model: Model, rng: np.random.Generator) -> dict[str, Tensor]:
        """From one rank, since k-means on two devices would give two codebooks."""
        if self.job.init is None:
            calibrate(model, self.recipe, self.data, rng, self.device)
            return on_cpu(model.state_dict())
        start = self._starting_run()
        fine_tuning.require_same_inputs(start, self.data)
        if new_parts := fine_tuning.take_weights(model, start):
            log.warning(
                "--init %s has no weights for these, which start afresh: %s", start.folder, some(new_parts)
            )
            calibrate(model, self.recipe, self.data, rng, self.device)
            fine_tuning.take_weights(model, start)  # its own standardisation stays
        return on_cpu(model.state_dict())

    def _announce(self, trainer: Trainer) -> None:
        data, kind = self.data, "synthetic " if self.sources.synthetic else ""
        place = f"{self.device}" + (f", in {self.team.size} processes" if self.team.size > 1 else "")
        chosen = backends.describe(self.device)
        sizes = f"{len(data.train):,} {kind}training queries, {len(data.val):,} for validation"
        log.info("%s: %s", self.keeper.run.folder, sizes)
        log.info(f"{trainer.parameter_count:,} parameters in {trainer.precision} on {place}")
        log.info("back ends: %s", ", ".join(f"{op} {backend}" for op, backend in chosen.items()))

    def _finish(self, history: list[Epoch]) -> Outcome:
        recipe, data, run = self.recipe, self.data, self.keeper.run
        best = best_epoch(history, recipe.metric)
        if PROTOCOLS[recipe.protocol].windows:
            baselines = blind_baselines(data.train, data.val, recipe.protocol)
        else:
            baselines = random_baselines(data.val, len(history))
        about = str(run.folder), self.sources.synthetic, recipe.protocol, recipe.metric
        outcome = Outcome(*about, best["epoch"], best["val"], history[-1]["val"], baselines, history)
        write_summary(outcome)
        Checkpoint.drop_previous(run)
        return outcome
