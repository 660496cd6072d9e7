"""What `train` is to do: the arguments, completed from the run that is resumed or fine-tuned."""

import contextlib
import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vtgfast.data.errors import InputError, some
from vtgfast.data.files import PathLike
from vtgfast.data.sources import Sources
from vtgfast.training.board import has_tensorboard
from vtgfast.training.checkpoint import Checkpoint, recipe_keys
from vtgfast.training.preparation import absolute_path
from vtgfast.training.recipe import Recipe, load_recipe
from vtgfast.training.run import Run

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Job:
    recipe: Recipe
    sources: Sources | None  # None stands for synthetic data
    out: Path | None
    name: str  # of the folder, if there is no `out`
    init: str | None
    tensorboard: bool
    resumes: bool  # a run is in `out`


def plan(
    recipe: PathLike | Recipe | None,
    settings: Mapping[str, Any] | None,
    sources: Sources | None,
    out: PathLike | None,
    *,
    init: PathLike | None,
    tensorboard: bool,
    resume: bool,
    held: contextlib.ExitStack,
) -> Job:
    """A run that resumes is locked for as long as `held` is open."""
    run, init = None if out is None else Run(out), None if init is None else absolute_path(init)
    if resume and run is None:
        raise InputError("--resume needs --out, the run to carry on")
    if resume and run is not None and run.exists:
        run.manifest(starting=True)  # not even a lock goes into a newer release's folder
        held.enter_context(run.locked())
        return _resumed(Run(run.folder), recipe, settings, sources, init, tensorboard)
    if resume and not (recipe or sources or init):
        raise InputError(f"{out}: there is no run to resume; give its recipe or its data, and it begins")

    if init is not None:
        Run(init).manifest()
    recipe = recipe or (Run(init).recipe if init is not None else "demo" if sources is None else "span")
    resolved = load_recipe(recipe, settings)
    if run is not None:
        run.require_free()
    if resume:
        log.warning("%s: there is no run to resume, so a new one begins", out)
    name = resolved.model.family if isinstance(recipe, Recipe) else Path(recipe).stem
    return Job(resolved, sources, None if run is None else run.folder, name, init, tensorboard, resumes=False)


def _resumed(
    run: Run,
    recipe: PathLike | Recipe | None,
    settings: Mapping[str, Any] | None,
    sources: Sources | None,
    init: str | None,
    tensorboard: bool,
) -> Job:
    manifest = run.manifest(starting=True)
    if "imported" in manifest:
        raise InputError(f"{run.folder}: an imported run has no training to resume; --init fine-tunes it")
    if init is not None and not manifest.get("init"):
        raise InputError(f"{run.folder}: the run began without --init, so it cannot resume with one")
    resolved = load_recipe(recipe or run.recipe, settings)
    require_same_recipe(run, recipe_keys(run.recipe), resolved)
    if sources is None and (saved := run.sources(manifest)) and not saved.synthetic:
        sources = saved
    if init is None or Checkpoint.exists(run):  # until then, it may be given in a new place
        if init not in (None, manifest.get("init")):
            log.warning(
                "--init is ignored: the run began from %s, and goes on from its own state", manifest["init"]
            )
        init = manifest.get("init")
    if manifest.get("tensorboard") and not tensorboard and not (tensorboard := has_tensorboard()):
        log.warning("tensorboard is not installed, so the run's logs for it end here")
    return Job(resolved, sources, run.folder, "", init, tensorboard, resumes=True)


def require_same_recipe(run: Run, saved: Mapping[str, Any], recipe: Recipe) -> None:
    """A key that `saved` lacks is newer than the run, and its default changes nothing."""
    given = recipe_keys(recipe)
    changes = [
        f"{key} (from {value!r} to {given.get(key)!r})"
        for key, value in saved.items()
        if given.get(key) != value and key.rpartition(".")[2] != "epochs"
    ]
    changes += [key for key in given if key.startswith("domains.") and key not in saved]
    if changes:
        raise InputError(
            f"{run.folder}: only epochs may change when a run resumes, not {some(changes)}; "
            "--init starts a new run from its weights"
        )
