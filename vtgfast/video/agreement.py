"""Whether stores, a run and the options can be searched together. None of it needs the encoder."""

import itertools
from collections.abc import Sequence

from vtgfast.data.errors import InputError
from vtgfast.data.store import Store
from vtgfast.training.loaded import LoadedRun


def require_alike(stores: Sequence[Store], fps: float | None) -> None:
    for one, other in itertools.pairwise(stores):
        if one.encoding.fingerprint != other.encoding.fingerprint:
            raise InputError(
                f"{one.folder} and {other.folder} are from different encoders, so their scores do not "
                f"compare: {one.encoding.encoder} and {other.encoding.encoder}"
            )
    for store in stores:
        if fps not in (None, store.encoding.fps):
            raise InputError(f"--fps {fps:g}: {store.folder} was made with {store.encoding.fps:g}")


def require_fitting(run: LoadedRun, stores: Sequence[Store]) -> None:
    if not run.protocol.windows:
        raise InputError(f"{run.folder}: the run rates highlights, and gives no moments")
    if len(run.features.widths) != 1:
        raise InputError(f"{run.folder}: the run joins several streams of features, and find has one")
    for store in stores:
        if run.encoding and store.encoding.fingerprint != run.encoding.fingerprint:
            raise InputError(
                f"{store.folder} is from another encoder than the run was trained on: "
                f"{store.encoding.encoder}, not {run.encoding.encoder}"
            )
        if store.encoding.layers < (layers := layers_of(run)):
            raise InputError(
                f"{store.folder} keeps {store.encoding.layers} layers, and the run reads {layers}; "
                f"extract a store with --layers {layers}, or give the videos themselves"
            )


def require_fitting_files(run: LoadedRun, fps: float | None, encoder_is_named: bool) -> None:
    """Before video files are extracted in vain."""
    if run.encoding is None and not encoder_is_named:
        raise InputError(
            f"{run.folder}: the run was not trained on a store; give the model that made its features as "
            "--encoder"
        )
    options = run.recipe.features
    run.features.rate([], fps, any_will_do=options.follows_durations or options.resample > 0)


def layers_of(run: LoadedRun) -> int:
    return next(iter(run.features.grid), 0)
