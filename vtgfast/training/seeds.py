"""One recipe trained with several seeds: a folder with a run for each."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from vtgfast.runs.folder import SEEDS, Run, has_seeds
from vtgfast.runs.recipe import Recipe, load_recipe
from vtgfast.training import loop
from vtgfast.training.outcome import Outcome, reduce_scores
from vtgfast.training.ranks import Ranks
from vtgfast.utils.errors import InputError
from vtgfast.utils.paths import PathLike
from vtgfast.utils.records import read_records, write_records
from vtgfast.utils.stored import parse_record, require_version

FORMAT = 1
_DATA = ("train", "val", "features", "fps", "text", "durations")


@dataclasses.dataclass(frozen=True)
class SeedsOutcome:
    """How the runs ended. Each table has "best", "last" and the blind baselines, with scores by metric.

    Attributes:
        run: The folder that holds the runs.
        mean, deviation: Over the seeds. The deviation is the sample's, and 0 for one seed.
        runs: Each seed's own outcome.
    """

    run: str
    mean: dict[str, dict[str, float]]
    deviation: dict[str, dict[str, float]]
    runs: dict[int, Outcome]


def train_seeds(
    recipe: PathLike | Recipe | None = None,
    *,
    seeds: int | None = None,
    out: PathLike,
    settings: Mapping[str, Any] | None = None,
    resume: bool = False,
    **options: Any,
) -> SeedsOutcome:
    """Train a run for each of several seeds, into `out`/seed-N.

    Args:
        recipe, settings, options: As for `train`. The seeds count up from the recipe's.
        seeds: How many; when resuming, by default as many as before.
        out: A new or empty folder.
        resume: Carry on the runs in `out`, and begin those that are missing.

    Returns:
        The mean and the standard deviation of the validation scores, and each run's outcome.
    """
    ranks = Ranks.from_environment()
    ranks.connect(ranks.pick_device(options.get("device")))
    outcomes: dict[int, Outcome] = {}
    for name in ("train", "val"):  # an iterator would serve one seed alone
        if not isinstance(options.get(name), str | os.PathLike | None):
            options[name] = tuple(options[name])
    planned = ranks.on_main(_plan, Path(out), recipe, settings, seeds, resume, options)
    for seed in planned:
        folder, own = Path(out, f"seed-{seed}"), {**(settings or {}), "seed": seed}
        if outcomes and resume:  # the command need not name again what the first run has recorded
            recipe, recorded = ranks.on_main(_recorded, next(iter(outcomes.values())).run, options)
            options |= recorded
        outcomes[seed] = loop.train(recipe, out=folder, settings=own, resume=resume, **options)
        ranks.on_main(_record, Path(out), planned)  # a command that is refused changes no count
    tables = [{"best": one.best, "last": one.last, **one.baselines} for one in outcomes.values()]
    rows = {name: [table[name] for table in tables] for name in tables[0]}
    spread = functools.partial(np.std, ddof=int(len(tables) > 1))
    mean = {name: reduce_scores(scores) for name, scores in rows.items()}
    deviation = {name: reduce_scores(scores, spread) for name, scores in rows.items()}
    return SeedsOutcome(str(out), mean, deviation, outcomes)


def _plan(
    out: Path,
    recipe: PathLike | Recipe | None,
    settings: Mapping[str, Any] | None,
    count: int | None,
    resume: bool,
    options: Mapping[str, Any],
) -> range:
    path, init = out / SEEDS, options.get("init")
    if resume and has_seeds(out):
        require_version(path, record := read_records(path)[0][1], "format", FORMAT)
        first, before = (parse_record(int, record.get(key), path) for key in ("first", "count"))
        if (settings or {}).get("seed", first) != first:
            raise InputError(f"{out}: its seeds count from {first}, which cannot change")
        if count is not None and count < before:
            raise InputError(f"{out}: it has {before} seeds, and --seeds cannot be fewer")
        return range(first, first + (count or before))
    if Run(out).exists:
        raise InputError(f"{out} is a single run; give --seeds another --out")
    if resume and not (recipe or init or options.get("train")):
        raise InputError(
            f"{out}: there are no runs to resume; give their recipe or their data, and they begin"
        )
    # A start that failed on its data left only the record.
    if not (has_seeds(out) and len(list(out.iterdir())) == 1):
        Run(out).require_free()
    if count is None or count < 1:
        raise InputError(f"--seeds must be 1 or more, not {count}")
    first = load_recipe(recipe or (Run(init).recipe if init else "span"), settings).seed
    _record(out, planned := range(first, first + count))
    return planned


def _record(out: Path, seeds: range) -> None:
    out.mkdir(parents=True, exist_ok=True)
    write_records(out / SEEDS, [{"format": FORMAT, "first": seeds.start, "count": len(seeds)}])


def _recorded(folder: str, options: Mapping[str, Any]) -> tuple[Recipe, dict[str, Any]]:
    """A run's recipe, and those of its arguments that `options` does not give."""
    manifest = (run := Run(folder)).manifest()
    found = {"init": options.get("init") or manifest.get("init")}
    found["tensorboard"] = options.get("tensorboard") or manifest.get("tensorboard", False)
    if options.get("train") is None and (sources := run.sources(manifest)) and not sources.synthetic:
        found |= {name: getattr(sources, name) for name in _DATA}
    return run.recipe, found
