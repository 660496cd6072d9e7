"""A whole training run: epochs, validation and checkpoints."""

import dataclasses
import hashlib
import logging
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm import trange

from vtgfast.data.errors import InputError, some
from vtgfast.data.files import PathLike, write_records
from vtgfast.data.queries import write_queries
from vtgfast.data.sources import Sources
from vtgfast.data.synthetic import write_synthetic
from vtgfast.metrics.recall import score_windows
from vtgfast.ops import backends
from vtgfast.ops.ranges import named
from vtgfast.training import devices, schema
from vtgfast.training.baselines import blind_baselines
from vtgfast.training.inference import infer
from vtgfast.training.preparation import Data, build_trainer, given_sources, load_data, seed_epoch
from vtgfast.training.recipe import Recipe, load_recipe
from vtgfast.training.run import FORMAT, Run
from vtgfast.training.trainer import Trainer

log = logging.getLogger(__name__)

Epoch = dict[str, Any]  # a line of metrics.jsonl


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How a run ended. Scores are on the validation set, in percent."""

    run: str
    synthetic: bool
    protocol: str
    metric: str
    best_epoch: int
    best: dict[str, float]
    last: dict[str, float]
    baselines: dict[str, dict[str, float]]
    history: list[Epoch]


def train(
    recipe: PathLike | Recipe | None = None,
    *,
    train: PathLike | None = None,
    val: PathLike | None = None,
    features: PathLike | Sequence[PathLike] = (),
    fps: float | None = None,
    text: PathLike | None = None,
    out: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    resume: bool = False,
    device: str | torch.device | None = None,
) -> Outcome:
    """Train a model into the new run folder `out`, or with `resume`, carry on the run that is there.

    With no data, a synthetic set stands in. The recipe defaults to "span", or with no data to "demo".
    """
    device, sources = devices.pick_device(device), given_sources(train, val, features, text, fps)
    if resume:
        run, recipe, sources, data = _reopen(out, recipe, settings, sources)
    else:
        run, recipe, sources, data = _start(out, recipe, settings, sources)

    with devices.working_on(device):
        trainer, history = build_trainer(recipe, data, device), []
        if run.has("resume"):
            state, notes = run.load("resume")
            trainer.restore(state)
            history = notes["history"]
        run.describe(recipe, data.vocabulary, _manifest(sources, data, trainer))
        _announce(run, sources, data, trainer)
        for epoch in range(len(history) + 1, recipe.epochs + 1):
            history.append(_run_epoch(epoch, trainer, data))
            _save(run, trainer, history)

    best = _best(history, recipe.metric)
    outcome = Outcome(
        run=str(run.folder),
        synthetic=sources.synthetic,
        protocol=recipe.protocol,
        metric=recipe.metric,
        best_epoch=best["epoch"],
        best=best["val"],
        last=history[-1]["val"],
        baselines=blind_baselines(data.train, data.val, recipe.protocol),
        history=history,
    )
    summary = {key: value for key, value in dataclasses.asdict(outcome).items() if key != "history"}
    write_records(run.folder / "summary.json", [{"format": FORMAT, **summary}])
    return outcome


def _start(
    out: PathLike | None,
    recipe: PathLike | Recipe | None,
    settings: Mapping[str, Any] | None,
    sources: Sources | None,
) -> tuple[Run, Recipe, Sources, Data]:
    recipe = recipe or ("demo" if sources is None else "span")
    resolved = load_recipe(recipe, settings)
    name = resolved.model.family if isinstance(recipe, Recipe) else Path(recipe).stem
    if sources is None:
        run = Run.new(out, name)
        sources = write_synthetic(run.folder.absolute() / "synthetic", resolved.synthetic)
        return run, resolved, sources, load_data(sources, resolved)
    if out is not None:
        Run.require_free(out)
    data = load_data(sources, resolved)  # first, so that bad data leaves no folder behind
    run = Run.new(out, name)
    if sources.val is None:
        write_queries(run.folder / "train.jsonl", data.train.queries)
        write_queries(run.folder / "val.jsonl", data.val.queries)
        log.info("no --val: a tenth of the videos is held out, as %s", run.folder / "val.jsonl")
    return run, resolved, sources, data


def _reopen(
    out: PathLike | None,
    recipe: PathLike | Recipe | None,
    settings: Mapping[str, Any] | None,
    sources: Sources | None,
) -> tuple[Run, Recipe, Sources, Data]:
    if out is None:
        raise InputError("--resume needs --out, the run to carry on")
    run = Run(out)
    manifest, saved = run.manifest(), run.recipe()
    resolved = load_recipe(recipe or saved, settings)
    changed = dict(set(schema.keys(resolved)) - set(schema.keys(saved))).keys() - {"epochs"}
    if changed:
        raise InputError(f"{out}: only epochs may change when a run resumes, not {some(sorted(changed))}")
    try:
        sources = sources or Sources(**manifest["sources"])
    except (KeyError, TypeError):
        raise InputError(f"{out}: run.json does not say where the data is; give it again") from None
    data = load_data(sources, resolved)
    if _fingerprint(data) != manifest.get("fingerprint"):
        raise InputError(f"{out}: the queries, features or word vectors differ from those the run began with")
    return run, resolved, sources, data


def _fingerprint(data: Data) -> str:
    store = data.train.store
    digest = hashlib.sha256(data.vocabulary.vectors.tobytes())
    digest.update(store.read(data.train.queries[0].vid).tobytes())
    for dataset in (data.train, data.val):
        labels = [(query.vid, query.text, query.windows) for query in dataset.queries]
        digest.update(ascii((labels, dataset.lengths.tolist(), float(store.fps), store.widths)).encode())
    return digest.hexdigest()


def _manifest(sources: Sources, data: Data, trainer: Trainer) -> dict[str, Any]:
    return {
        "features": {"widths": data.train.store.widths, "fps": data.train.store.fps},
        "sources": dataclasses.asdict(sources),
        "fingerprint": _fingerprint(data),
        "parameters": sum(weight.numel() for weight in trainer.model.parameters()),
        "device": str(trainer.device),
        "precision": trainer.precision,
        "backends": backends.describe(trainer.device),
    }


def _announce(run: Run, sources: Sources, data: Data, trainer: Trainer) -> None:
    parameters = sum(weight.numel() for weight in trainer.model.parameters())
    kind, chosen = "synthetic " if sources.synthetic else "", backends.describe(trainer.device)
    log.info(f"{run.folder}: {len(data.train):,} {kind}training queries, {len(data.val):,} for validation")
    log.info(f"{parameters:,} parameters in {trainer.precision} on {trainer.device}")
    log.info("back ends: %s", ", ".join(f"{op} {backend}" for op, backend in chosen.items()))


def _run_epoch(epoch: int, trainer: Trainer, data: Data) -> Epoch:
    recipe, device, rate = trainer.recipe, trainer.device, trainer.learning_rate
    title, began = f"epoch {epoch}/{recipe.epochs}", time.perf_counter()
    batches = data.train.training_batches(recipe.batch_size, seed_epoch(recipe.seed, epoch), device)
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
        predictions = infer(trainer.result, data.val, recipe, device)
    truth = [query.windows for query in data.val.queries]
    scores = score_windows([prediction.windows for prediction in predictions], truth, recipe.protocol)
    loss = sum(losses.values())
    shown = "  ".join(f"{m} {scores[m]:.2f}" for m in dict.fromkeys(("R1@0.5", recipe.metric)) if m in scores)
    log.info("%s  loss %.4f  %s  %.1f s", title, loss, shown, seconds)
    return {
        "epoch": epoch,
        "loss": loss,
        "losses": losses,
        "learning_rate": rate,
        "loss_scale": trainer.scaler.get_scale(),
        "seconds": round(seconds, 3),
        "val": scores,
    }


def _best(history: list[Epoch], metric: str) -> Epoch:
    return max(history, key=lambda epoch: epoch["val"][metric])


def _save(run: Run, trainer: Trainer, history: list[Epoch]) -> None:
    weights, notes = trainer.result.state_dict(), {"epoch": len(history)}
    run.save("last", weights, notes)
    if _best(history, trainer.recipe.metric) is history[-1]:
        run.save("best", weights, notes)
    write_records(run.folder / "metrics.jsonl", history)
    # Last, so that a run stopped among these writes repeats the epoch and all of them.
    run.save("resume", trainer.state(), {"history": history})
