"""What `train` is to do: the arguments, completed from the run that is resumed or fine-tuned."""

import contextlib
import dataclasses
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vtgfast.data.held import HeldSources
from vtgfast.data.sources import Sources
from vtgfast.runs.folder import Run
from vtgfast.runs.recipe import Recipe, load_recipe, recipe_keys
from vtgfast.training.checkpoint import Checkpoint
from vtgfast.training.tensorboard_log import has_tensorboard, require_tensorboard
from vtgfast.utils.errors import InputError
from vtgfast.utils.paths import PathLike, absolute_path
from vtgfast.utils.phrases import some

log = logging.getLogger(__name__)

# Keys that built-in recipes have changed since a release. A job script that names one must still resume.
_RETUNED = dict.fromkeys(("model.codebook.start", "model.codebook.refit"), ("mq", "mq-shuffle"))
# When a run resumes. All but the first change only how a step is run.
_MAY_CHANGE = re.compile(r"(domains\.[^.]+\.)?(epochs|cuda_graphs|compile|resident_share)")


@dataclasses.dataclass(frozen=True)
class Job:
    recipe: Recipe
    sources: Sources | HeldSources | None  # None stands for synthetic data
    out: Path | None
    name: str  # of the folder, if there is no `out`
    init: str | None
    tensorboard: bool
    resumes: bool  # a run is in `out`


def plan_job(
    recipe: PathLike | Recipe | None,
    settings: Mapping[str, Any] | None,
    sources: Sources | HeldSources | None,
    out: PathLike | None,
    *,
    init: PathLike | None,
    tensorboard: bool,
    resume: bool,
    stack: contextlib.ExitStack,
) -> Job:
    """A run that resumes is locked for as long as `stack` is open."""
    run, init = None if out is None else Run(out), None if init is None else absolute_path(init)
    if resume and run is None:
        raise InputError("--resume needs --out, the run to carry on")
    if resume and run is not None and run.exists:
        run.manifest(starting=True)  # not even a lock goes into a newer release's folder
        stack.enter_context(run.locked())
        return _resumed(Run(run.folder), recipe, settings, sources, init, tensorboard)
    if resume and not (recipe or sources or init):
        raise InputError(f"{out}: there is no run to resume; give its recipe or its data, and it begins")

    if init is not None:
        Run(init).manifest()
    recipe = recipe or (Run(init).recipe if init is not None else "demo" if sources is None else "span")
    resolved = load_recipe(recipe, settings)
    if run is not None:
        run.require_free()
    if tensorboard:
        require_tensorboard()
    if resume:
        log.warning("%s: there is no run to resume, so a new one begins", out)
    name = resolved.model.family if isinstance(recipe, Recipe) else Path(recipe).stem
    return Job(resolved, sources, None if run is None else run.folder, name, init, tensorboard, resumes=False)


def _resumed(
    run: Run,
    recipe: PathLike | Recipe | None,
    settings: Mapping[str, Any] | None,
    sources: Sources | HeldSources | None,
    init: str | None,
    tensorboard: bool,
) -> Job:
    manifest = run.manifest(starting=True)
    if "imported" in manifest:
        raise InputError(f"{run.folder}: an imported run has no training to resume; --init fine-tunes it")
    if init is not None and not manifest.get("init"):
        raise InputError(f"{run.folder}: the run began without --init, so it cannot resume with one")
    saved_keys = recipe_keys(run.recipe)
    kept = {key: saved_keys[key] for key in _RETUNED if key in saved_keys and recipe in _RETUNED[key]}
    resolved = load_recipe(recipe or run.recipe, {**kept, **(settings or {})})
    require_same_recipe(run, saved_keys, resolved)
    if sources is None and manifest.get("in_memory"):
        raise InputError(
            f"{run.folder}: its data was given in memory; give it again, from Python or as files"
        )
    if sources is None and (saved := run.sources(manifest)) and not saved.synthetic:
        sources = saved
    if init is None or Checkpoint.exists(run):  # until then, it may be given in a new place
        if init not in (None, manifest.get("init")):
            log.warning(
                "--init is ignored: the run began from %s, and goes on from its own state", manifest["init"]
            )
        init = manifest.get("init")
    if tensorboard:
        require_tensorboard()
    elif manifest.get("tensorboard") and not (tensorboard := has_tensorboard()):
        log.warning("tensorboard is not installed, so the run's logs for it end here")
    return Job(resolved, sources, run.folder, "", init, tensorboard, resumes=True)


def require_same_recipe(run: Run, saved: Mapping[str, Any], recipe: Recipe) -> None:
    """A key that `saved` lacks is newer than the run, and its default changes nothing."""
    given = recipe_keys(recipe)
    changes = [
        f"{key} (from {value!r} to {given.get(key)!r})"
        for key, value in saved.items()
        if given.get(key) != value and not _MAY_CHANGE.fullmatch(key)
    ]
    changes += [key for key in given if key.startswith("domains.") and key not in saved]
    if changes:
        raise InputError(
            f"{run.folder}: only epochs may change when a run resumes, not {some(changes)}; "
            "with no RECIPE it keeps its own, and --init starts a new run from its weights"
        )
