"""All that training reads from its run folder and writes to it. Of several ranks, only rank 0 does."""

import contextlib
import dataclasses
import functools
import logging
import shlex
import shutil
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vtgfast._version import __version__
from vtgfast.data.held import HeldSources
from vtgfast.data.labels.queries import write_queries
from vtgfast.data.sources import Sources
from vtgfast.data.text.interface import kind_of
from vtgfast.data.text.tokens import Tokens
from vtgfast.data.text.words import Vocabulary
from vtgfast.ops import backends
from vtgfast.runs.environment import instruction_set
from vtgfast.runs.folder import Run, has_seeds
from vtgfast.runs.inputs import FeatureKind, Inputs, TextKind
from vtgfast.runs.matcher import save_matcher
from vtgfast.runs.recipe import recipe_keys
from vtgfast.runs.tensor_files import on_cpu
from vtgfast.training.checkpoint import Checkpoint, Epoch, best_epoch
from vtgfast.training.datasets import KnownText, Splits, synthetic_sources
from vtgfast.training.fingerprint import difference
from vtgfast.training.initialization import known_text
from vtgfast.training.job import Job, require_same_recipe
from vtgfast.training.outcome import Outcome, write_summary
from vtgfast.training.tensorboard_log import TensorBoardLog
from vtgfast.training.trainer import Trainer
from vtgfast.utils.errors import InputError
from vtgfast.utils.paths import require_writable

log = logging.getLogger(__name__)

SAVE_SECONDS = 10.0  # quicker epochs are saved only if they are the best or the last


class RunWriter:
    """A new folder is made when it is first needed, so that bad data leaves none behind.

    Whatever must be closed goes on `stack`. With a `parent`, the folder is that of one domain inside its run.
    """

    def __init__(self, job: Job, stack: contextlib.ExitStack, parent: "RunWriter | None" = None) -> None:
        self.job, self._stack, self._parent = job, stack, parent
        self.domains: list[str] = []
        self._saved_at, self._saved_epochs = time.monotonic(), 0
        self._best: dict[str, Tensor] = {}
        self._tensorboard: TensorBoardLog | None = None

    def of_domain(self, job: Job) -> "RunWriter":
        folder = self.run.folder / job.recipe.domain if self.job.resumes else None
        resumes = folder is not None and Run(folder).exists
        if folder is not None and resumes:
            self._stack.enter_context(Run(folder).locked())
        self.domains.append(job.recipe.domain)
        return RunWriter(dataclasses.replace(job, out=folder, resumes=resumes), self._stack, self)

    @functools.cached_property
    def run(self) -> Run:
        job = self.job
        if self._parent is not None:
            run = Run(self._parent.run.folder / job.recipe.domain)
        else:
            run = Run.numbered(job.name) if job.out is None else Run(job.out)
        if not job.resumes:
            self._stack.enter_context(run.created())
            self._describe(
                run, {"domains": self.domains} if self.domains else {"starting": True}, job.sources
            )
        return run

    @functools.cached_property
    def stored_manifest(self) -> dict[str, Any] | None:
        """The manifest of a run that resumes, if it got as far as recording its data."""
        manifest = self.run.manifest(starting=True) if self.job.resumes else None
        return None if manifest is None or manifest.get("starting") else manifest

    def init_run(self) -> Run | None:
        """The run that is fine-tuned, if any."""
        return None if self.job.init is None else Run(self.job.init).of_domain(self.job.recipe.domain)

    def known_text(self) -> KnownText:
        # Once a run has recorded its own text, it needs the one that it began from only to mend that.
        if self.job.init and self.stored_manifest:
            try:
                return known_text(self.run)
            except InputError:
                if not Run(self.job.init).exists:
                    raise InputError(
                        f"{self.run.path('vocabulary')}: it cannot be read, and the run to make it again "
                        f"from is no longer in {self.job.init}"
                    ) from None
        run = self.init_run()
        return KnownText() if run is None else known_text(run)

    def synthetic_sources(self) -> Sources:
        if self.stored_manifest and (sources := self.run.sources(self.stored_manifest)):
            return sources
        folder = self.run.folder / "synthetic"
        shutil.rmtree(folder, ignore_errors=True)  # what a stopped start wrote of it
        return synthetic_sources(folder, self.job.recipe)

    def load_checkpoint(self, fingerprint: dict[str, Any]) -> Checkpoint | None:
        """Where to go on from. Nothing is written before these checks have passed."""
        if not self.stored_manifest:
            return None
        run, recipe = self.run, self.job.recipe
        checkpoint = Checkpoint.load(run)
        if checkpoint is not None:
            require_same_recipe(run, checkpoint.recipe, recipe)  # recipe.toml may have been edited
            if recipe.epochs < (done := len(checkpoint.history)):
                raise InputError(f"{run.folder}: {done} epochs are done, so epochs cannot be {recipe.epochs}")
        if what := difference(fingerprint, self.stored_manifest.get("fingerprint", {})):
            raise InputError(f"{run.folder}: the {what} differ from those the run began with")
        return checkpoint

    def describe_domains(self) -> None:
        self._describe(self.run, {"domains": self.domains}, self.job.sources)

    def begin(
        self,
        sources: Sources | HeldSources,
        data: Splits,
        fingerprint: dict[str, Any],
        trainer: Trainer,
        checkpoint: Checkpoint | None,
    ) -> None:
        """Write all but the weights, or mend what a stop left half done."""
        run = self.run
        with self._explaining():
            if not self.stored_manifest:
                self._record_split(sources, data)
            self._record_statistics(sources, data)
            manifest = _manifest(data, fingerprint, trainer)
            if (
                self.stored_manifest
                and checkpoint is not None
                and len(checkpoint.history) == self.job.recipe.epochs
            ):
                # No epoch is left, so how it was trained still stands.
                manifest = self.stored_manifest | {"text": manifest["text"]}
            self._describe(run, manifest, sources)
            if checkpoint is not None:
                self._best, self._saved_epochs = checkpoint.best, len(checkpoint.history)
                checkpoint.publish(run)
            if self._saved_epochs < self.job.recipe.epochs:
                (run.folder / "summary.json").unlink(missing_ok=True)
                if self.job.tensorboard:
                    self._tensorboard = TensorBoardLog(run.folder / "tensorboard", trainer.steps)
                    self._stack.callback(self._tensorboard.close)
        if checkpoint is not None:
            log.info("%s: resuming after epoch %d", run.folder, len(checkpoint.history))
            _report_changes(checkpoint.setup, _setup(trainer))
        self._saved_at = time.monotonic()

    def after_epoch(self, trainer: Trainer, history: list[Epoch], losses: Mapping[str, np.ndarray]) -> None:
        recipe = self.job.recipe
        is_best = best_epoch(history, recipe.metric) is history[-1]
        if is_best:
            self._best = on_cpu(trainer.result.state_dict())
        with self._explaining():
            if self._tensorboard is not None:
                self._tensorboard.add(history[-1], losses)
            if is_best or len(history) == recipe.epochs or time.monotonic() - self._saved_at > SAVE_SECONDS:
                earlier_best = {} if is_best else self._best
                parts = history, recipe_keys(recipe), _setup(trainer)
                Checkpoint(trainer.state(), earlier_best, *parts).save(self.run)
                self._saved_at, self._saved_epochs = time.monotonic(), len(history)

    def finish(self, outcome: Outcome) -> None:
        write_summary(outcome)
        Checkpoint.drop_previous(self.run)

    def how_to_resume(self) -> str:
        folder = (self._parent or self).run.folder
        folder = folder.parent if has_seeds(folder.parent) else folder
        return f"epochs saved: {self._saved_epochs}; to go on, give --out {shlex.quote(str(folder))} --resume"

    def _describe(self, run: Run, manifest: dict[str, Any], sources: Sources | HeldSources | None) -> None:
        job = self.job
        if isinstance(sources, HeldSources):
            manifest, sources = manifest | {"in_memory": True}, None
        run.describe(job.recipe, manifest | {"init": job.init, "tensorboard": job.tensorboard}, sources)

    def _record_split(self, sources: Sources | HeldSources, data: Splits) -> None:
        run = self.run
        if sources.val is None or isinstance(sources, HeldSources):
            splits = {run.folder / "train.jsonl": data.train, run.folder / "val.jsonl": data.val}
            for path in splits:
                require_writable(path, [one for one in (sources.train, sources.val) if isinstance(one, str)])
            for path, dataset in splits.items():
                write_queries(path, dataset.queries)
        if sources.val is None:
            log.info("no --val: a tenth of the videos is held out, as %s", run.folder / "val.jsonl")

    def _record_statistics(self, sources: Sources | HeldSources, data: Splits) -> None:
        """They follow from the data, so writing them on every start mends any that is damaged or lost."""
        run = self.run
        if isinstance(data.text, Vocabulary):
            run.save_vocabulary(data.text)
        run.save_signatures(data.train.videos.signatures, data.text)
        # No score of the run uses the matcher, so it may learn from the videos that the run itself held out.
        save_matcher(run, data.train, *([data.val] if sources.val is None else []))

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            reason = f"{error.strerror or error}; what was saved is whole, and --resume goes on from it"
            raise OSError(error.errno, reason, error.filename or str(self.run.folder)) from None


def _manifest(data: Splits, fingerprint: dict[str, Any], trainer: Trainer) -> dict[str, Any]:
    kind = kind_of(data.text_source)
    encoder = str(data.text_source) if kind == "encoder" else None
    text = TextKind(kind, data.text.width, encoder, isinstance(data.text, Tokens) and data.text.pooled)
    return {
        **dataclasses.asdict(Inputs(FeatureKind.of(data.train.videos), text)),
        "fingerprint": fingerprint,
        "parameters": trainer.parameter_count,
        "device": str(trainer.device),
        "processes": trainer.ranks.size,
        "precision": trainer.precision,
        "backends": backends.describe(trainer.device),
    }


def _setup(trainer: Trainer) -> dict[str, Any]:
    return {
        "device": trainer.device.type,
        "processes": trainer.ranks.size,
        "threads": torch.get_num_threads(),
        "instruction set": instruction_set(),
        "back ends": " ".join(sorted(set(backends.describe(trainer.device).values()))),
        "torch": str(torch.__version__),
        "vtgfast": __version__,
    }


def _report_changes(then: dict[str, Any], now: dict[str, Any]) -> None:
    if changes := [
        f"{key} {value}, now {now.get(key)}" for key, value in then.items() if now.get(key) != value
    ]:
        log.warning("the weights will not be an unbroken run's, bit for bit; it had %s", "; ".join(changes))
