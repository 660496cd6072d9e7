"""A whole training run: epochs, validation and checkpoints."""

import dataclasses
import hashlib
import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm import trange

from vtgfast.data.errors import InputError, some
from vtgfast.data.files import PathLike, write_records
from vtgfast.data.queries import write_queries
from vtgfast.data.sources import Sources
from vtgfast.data.text import kind_of
from vtgfast.data.words import Vocabulary
from vtgfast.metrics.protocols import PROTOCOLS
from vtgfast.ops import backends
from vtgfast.ops.ranges import named
from vtgfast.training import devices, schema
from vtgfast.training.baselines import blind_baselines, random_baselines
from vtgfast.training.domains import domains_to_train, mean_scores
from vtgfast.training.feature_kind import FeatureKind
from vtgfast.training.inference import answer
from vtgfast.training.matcher import save_matcher
from vtgfast.training.preparation import (
    Data,
    build_trainer,
    epoch_batches,
    given_sources,
    load_data,
    seed_epoch,
    synthetic_sources,
)
from vtgfast.training.recipe import Recipe, load_recipe
from vtgfast.training.run import FORMAT, Run
from vtgfast.training.trainer import Trainer

log = logging.getLogger(__name__)

Epoch = dict[str, Any]  # a line of metrics.jsonl
SAVE_SECONDS = 10.0  # quicker epochs are saved only if they are the best or the last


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
    device: str | torch.device | None = None,
) -> Outcome:
    """Train a model into the new run folder `out`, or with `resume`, carry on the run that is there.

    With no data, a synthetic set stands in. The recipe defaults to "span", or with no data to "demo".
    """
    device, sources = devices.pick_device(device), given_sources(train, val, features, text, fps, durations)
    if resume:
        resolved, sources = _reopen(out, recipe, settings, sources)
        name = ""
    else:
        recipe = recipe or ("demo" if sources is None else "span")
        resolved = load_recipe(recipe, settings)
        name = resolved.model.family if isinstance(recipe, Recipe) else Path(recipe).stem
        if out is not None:
            Run.require_free(out)
    fit = _fit_domains if resolved.domains else _fit
    return fit(resolved, sources, _Place(out, name, resume), device)


@dataclasses.dataclass(frozen=True)
class _Place:
    """Where a run goes. Its folder is made late, so that bad data leaves none behind."""

    out: PathLike | None
    name: str
    resume: bool

    def open(self) -> Run:
        return Run(self.out) if self.resume and self.out is not None else Run.new(self.out, self.name)


def _fit(recipe: Recipe, sources: Sources | None, place: _Place, device: torch.device) -> Outcome:
    if sources is None:
        run = place.open()
        sources = synthetic_sources(run.folder.absolute() / "synthetic", recipe)
        data = load_data(sources, recipe, device)
    else:
        data = load_data(sources, recipe, device)
        run = place.open()
    if place.resume and _fingerprint(data) != run.manifest().get("fingerprint"):
        raise InputError(
            f"{run.folder}: the queries, features or word vectors differ from those the run began with"
        )
    if sources.val is None and not place.resume:
        write_queries(run.folder / "train.jsonl", data.train.queries)
        write_queries(run.folder / "val.jsonl", data.val.queries)
        log.info("no --val: a tenth of the videos is held out, as %s", run.folder / "val.jsonl")

    with devices.working_on(device):
        trainer, history = build_trainer(recipe, data, device), []
        if run.has("resume"):
            state, notes = run.load("resume")
            trainer.restore(state)
            history = notes["history"]
        manifest = _manifest(sources, data, trainer)
        run.save_signatures(data.train.store.signatures, data.text)
        # No score of the run uses the matcher, so it may learn from the videos that the run itself held out.
        save_matcher(run, data.train, *([data.val] if sources.val is None else []))
        run.describe(recipe, data.text, manifest)
        _announce(run, sources, data, manifest)
        saved = time.monotonic()
        for epoch in range(len(history) + 1, recipe.epochs + 1):
            history.append(_run_epoch(epoch, trainer, data))
            is_best = _best(history, recipe.metric) is history[-1]
            if is_best or epoch == recipe.epochs or time.monotonic() - saved > SAVE_SECONDS:
                _save(run, trainer, history, is_best)
                saved = time.monotonic()

    best = _best(history, recipe.metric)
    if PROTOCOLS[recipe.protocol].windows:
        baselines = blind_baselines(data.train, data.val, recipe.protocol)
    else:
        baselines = random_baselines(data.val, len(history))
    about = str(run.folder), sources.synthetic, recipe.protocol, recipe.metric
    return _summarize(
        run, Outcome(*about, best["epoch"], best["val"], history[-1]["val"], baselines, history)
    )


def _fit_domains(recipe: Recipe, sources: Sources | None, place: _Place, device: torch.device) -> Outcome:
    recipes = {name: load_recipe(recipe, {"domain": name}) for name in domains_to_train(recipe, sources)}
    if sources is not None:
        _check_quietly(recipes.values(), sources, device)
    run = place.open()
    run.describe(recipe, None, {"domains": list(recipes), "sources": sources and dataclasses.asdict(sources)})
    parts = {}
    for name, part in recipes.items():
        folder = run.folder / name
        parts[name] = _fit(part, sources, _Place(folder, name, (folder / "run.json").is_file()), device)
    outcomes = list(parts.values())
    mean = dataclasses.replace(
        outcomes[0],
        run=str(run.folder),
        best_epoch=None,
        best=mean_scores([outcome.best for outcome in outcomes]),
        last=mean_scores([outcome.last for outcome in outcomes]),
        baselines={
            name: mean_scores([o.baselines[name] for o in outcomes]) for name in outcomes[0].baselines
        },
        history=[],
        domains=parts,
    )
    return _summarize(run, mean)


def _check_quietly(recipes: Iterable[Recipe], sources: Sources, device: torch.device) -> None:
    """Find a late domain's bad file before the first one trains. Warnings come when each is loaded again."""
    logger = logging.getLogger("vtgfast")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        for recipe in recipes:
            load_data(sources, recipe, device)
    finally:
        logger.setLevel(level)


def _summarize(run: Run, outcome: Outcome) -> Outcome:
    summary = dataclasses.asdict(
        outcome, dict_factory=lambda items: {k: v for k, v in items if k != "history"}
    )
    write_records(run.folder / "summary.json", [{"format": FORMAT, **summary}])
    return outcome


def _reopen(
    out: PathLike | None,
    recipe: PathLike | Recipe | None,
    settings: Mapping[str, Any] | None,
    sources: Sources | None,
) -> tuple[Recipe, Sources | None]:
    if out is None:
        raise InputError("--resume needs --out, the run to carry on")
    run = Run(out)
    manifest, saved = run.manifest(), run.recipe
    if "imported" in manifest:
        raise InputError(f"{out}: an imported run has no training to resume")
    resolved = load_recipe(recipe or saved, settings)
    changed = dict(set(schema.keys(resolved)) ^ set(schema.keys(saved))).keys() - {"epochs"}
    if changed:
        raise InputError(f"{out}: only epochs may change when a run resumes, not {some(sorted(changed))}")
    return resolved, sources or run.sources(manifest)


def _fingerprint(data: Data) -> str:
    store, digest = data.train.store, hashlib.sha256()
    if isinstance(data.text, Vocabulary):
        digest.update(data.text.vectors.tobytes())
    elif kind_of(data.text_source) == "features":
        digest.update(data.train.sentences[0].tobytes())
    else:  # an encoder's last bits depend on the device
        digest.update(ascii((Path(str(data.text_source)).name, data.text.width)).encode())
    digest.update(store.read(data.train.queries[0].vid, 0, min(data.train.lengths[0], 64)).tobytes())
    for dataset in (data.train, data.val):
        labels = [(query.vid, query.text, query.windows) for query in dataset.queries]
        digest.update(ascii((labels, dataset.lengths.tolist(), float(store.fps), store.widths)).encode())
        digest.update("".join(ascii(q.ratings.fields()) for q in dataset.queries if q.ratings).encode())
    return digest.hexdigest()


def _manifest(sources: Sources, data: Data, trainer: Trainer) -> dict[str, Any]:
    kind = kind_of(data.text_source)
    return {
        "features": dataclasses.asdict(FeatureKind.of(data.train.store)),
        "text": {
            "kind": kind,
            "width": data.text.width,
            "encoder": data.text_source if kind == "encoder" else None,
        },
        "sources": dataclasses.asdict(sources),
        "fingerprint": _fingerprint(data),
        "parameters": sum(weight.numel() for weight in trainer.model.parameters()),
        "device": str(trainer.device),
        "precision": trainer.precision,
        "backends": backends.describe(trainer.device),
    }


def _announce(run: Run, sources: Sources, data: Data, manifest: Mapping[str, Any]) -> None:
    kind = "synthetic " if sources.synthetic else ""
    log.info(f"{run.folder}: {len(data.train):,} {kind}training queries, {len(data.val):,} for validation")
    log.info(f"{manifest['parameters']:,} parameters in {manifest['precision']} on {manifest['device']}")
    log.info("back ends: %s", ", ".join(f"{op} {backend}" for op, backend in manifest["backends"].items()))


def _run_epoch(epoch: int, trainer: Trainer, data: Data) -> Epoch:
    recipe, device, rate = trainer.recipe, trainer.device, trainer.learning_rate
    title, began = f"epoch {epoch}/{recipe.epochs}", time.perf_counter()
    batches = epoch_batches(recipe, data, seed_epoch(recipe.seed, epoch), device)
    progress = trange(trainer.steps_per_epoch, desc=title, leave=False, disable=None)
    steps = [trainer.step(batches) for _ in progress]
    values = torch.stack([torch.stack([step[name] for step in steps]) for name in steps[0]]).cpu()
    seconds = time.perf_counter() - began

    # The scaler skips a step that overflows. Without one, such a step has ruined the weights.
    finite = values.isfinite().all(0)
    if not (finite.any() if trainer.scaler.is_enabled() else finite.all()):
        raise InputError(
            f"the loss is not finite in epoch {epoch}; try a lower learning_rate, features.normalize=l2 "
            "or precision=fp32"
        )
    if not finite.all():
        log.warning("steps skipped because their loss overflowed float16: %d", (~finite).sum())
    losses = dict(zip(steps[0], values[:, finite].double().mean(1).tolist(), strict=True))
    with named("validate"):
        predictions = [a.prediction for a in answer(trainer.result, data.val, recipe, device)]
    scores = PROTOCOLS[recipe.protocol].score(predictions, data.val.queries)
    if recipe.metric not in scores:
        raise InputError(
            f"the validation set gives no {recipe.metric}; set metric to one of {some(scores, 14)}"
        )
    loss, statistics = sum(losses.values()), trainer.model.statistics()
    shown = "  ".join(f"{m} {scores[m]:.2f}" for m in dict.fromkeys(("R1@0.5", recipe.metric)) if m in scores)
    shown += "".join(f"  {name.replace('_', ' ')} {value:g}" for name, value in statistics.items())
    log.info("%s  loss %.4f  %s  %.1f s", title, loss, shown, seconds)
    return {
        "epoch": epoch,
        "loss": loss,
        "losses": losses,
        "learning_rate": rate,
        "loss_scale": trainer.scaler.get_scale(),
        "seconds": round(seconds, 3),
        **statistics,
        "val": scores,
    }


def _best(history: list[Epoch], metric: str) -> Epoch:
    return max(history, key=lambda epoch: epoch["val"][metric])


def _save(run: Run, trainer: Trainer, history: list[Epoch], is_best: bool) -> None:
    weights, notes = trainer.result.state_dict(), {"epoch": len(history)}
    run.save("last", weights, notes)
    if is_best:
        run.save("best", weights, notes)
    write_records(run.folder / "metrics.jsonl", history)
    # Last, so that a run stopped among these writes repeats the epoch and all of them.
    run.save("resume", trainer.state(), {"history": history})
