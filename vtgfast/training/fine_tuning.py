"""What a new run takes over from the run that `--init` names."""

import logging
from collections.abc import Mapping

from torch import Tensor

from vtgfast.data.errors import InputError, some
from vtgfast.data.text import kind_of
from vtgfast.models import Model
from vtgfast.training.feature_kind import FeatureKind
from vtgfast.training.preparation import Data, KnownText
from vtgfast.training.run import Run

log = logging.getLogger(__name__)

_BACKBONE = "backbone."
# One recipe has these parts and another lacks them, round the same model.
_OPTIONAL = ("matching.", "discriminator.", "quantizer.")
_KINDS = {"words": "word vectors", "features": "a file of features for each query", "encoder": "an encoder"}


def starting_run(init: str, domain: str) -> Run:
    """`init` itself; or if it has several domains, its run for `domain`."""
    run = Run(init)
    domains = run.manifest().get("domains")
    if domains and domain not in domains:
        raise InputError(
            f"--init {init}: it has a model for each domain; give one, as {run.folder / domains[0]}"
        )
    return Run(run.folder / domain) if domains else run


def known_text(run: Run) -> KnownText:
    text = run.manifest()["text"]
    return KnownText(run.vocabulary() if text["kind"] == "words" else None, text.get("encoder"))


def require_same_inputs(run: Run, data: Data) -> None:
    """New videos may well look different, or come at another rate. Other widths or encoders cannot work."""
    manifest, videos = run.manifest(), data.train.videos
    kind, text = FeatureKind.parse(manifest["features"], run.folder / "run.json"), manifest["text"]
    kind.require_streams(videos.sources)
    given, trained = ([list(one.widths), list(one.grid)] for one in (videos, kind))
    if given[0] != trained[0] or given[1][:1] != trained[1][:1]:
        raise InputError(
            f"--init {run.folder}: it was trained on features of {_shape(*trained)}, not {_shape(*given)}"
        )
    ours = kind_of(data.text_source)
    if (ours == "words") != (text["kind"] == "words") or data.text.width != text["width"]:
        raise InputError(
            f"--init {run.folder}: its text was {_KINDS.get(text['kind'])}, {text['width']} wide, "
            f"and this is {_KINDS[ours]}, {data.text.width} wide; see --text"
        )
    if text.get("encoder") and data.text_source != text["encoder"]:
        log.warning(
            "--init: its encoder was %s; %s must give the same vectors", text["encoder"], data.text_source
        )
    for source, now, then in zip(videos.sources, videos.signatures, run.signatures()[0], strict=False):
        if difference := then.difference(now):
            log.warning("%s: unlike the features that --init was trained on: %s", source.name, difference)


def take_weights(model: Model, run: Run) -> list[str]:
    """Load the run's best weights into `model`, and name the parts that it has none for."""
    ours, theirs = _by_plain_name(model.state_dict()), _by_plain_name(run.load("best")[0])
    misfits = [key for key in ours.keys() ^ theirs.keys() if not key.startswith(_OPTIONAL)]
    misfits += [key for key in ours.keys() & theirs.keys() if ours[key].shape != theirs[key].shape]
    if misfits:
        raise InputError(
            f"--init {run.folder}: its weights do not fit this recipe's model ({some(sorted(misfits), 3)}); "
            "with no RECIPE, its own is used"
        )
    for key in ours.keys() & theirs.keys():
        ours[key].copy_(theirs[key])
    return sorted({key.partition(".")[0] for key in ours.keys() - theirs.keys()})


def _by_plain_name(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The same names whether or not the model is inside a `Shuffling`."""
    return {key.removeprefix(_BACKBONE): value for key, value in weights.items()}


def _shape(widths: list[int], grid: list[int]) -> str:
    return " + ".join(map(str, widths)) + " channels" + (f" in {grid[0]} layers" if grid else "")
