"""A new model's first weights: seeded and calibrated, or taken over from the run that `--init` names."""

import logging
from collections.abc import Mapping

import torch
from torch import Tensor

from vtgfast.data.dataset import Dataset
from vtgfast.data.text.interface import kind_of
from vtgfast.models import Model
from vtgfast.runs.folder import Run
from vtgfast.runs.recipe import Recipe
from vtgfast.runs.tensor_files import on_cpu
from vtgfast.training.batches import CalibrationBatches, seed_epoch, steps_per_epoch
from vtgfast.training.datasets import KnownText, Splits
from vtgfast.training.trainer import Trainer
from vtgfast.utils.errors import InputError
from vtgfast.utils.phrases import some

log = logging.getLogger(__name__)

_BACKBONE = "backbone."
# One recipe has these parts and another lacks them, round the same model.
_OPTIONAL = ("matching.", "discriminator.", "quantizer.")
_KINDS = {"words": "word vectors", "features": "a file of features for each query", "encoder": "an encoder"}


def build_model(recipe: Recipe, data: Splits, device: torch.device) -> tuple[Model, CalibrationBatches]:
    """The model with seeded random weights, and the batches to calibrate it on."""
    rng, videos = seed_epoch(recipe.seed, 0, device), data.train.videos
    model = recipe.model.build(sum(videos.widths), data.text.width, videos.grid).to(device)
    return model, CalibrationBatches(data.train, recipe.batch_size, rng, device)


@torch.no_grad()
def initialize(
    model: Model, batches: CalibrationBatches, data: Splits, init: Run | None = None
) -> dict[str, Tensor]:
    """Calibrate `model`, or give it the best weights of `init`. Returns its weights, on the CPU."""
    if init is None:
        model.calibrate(batches)
    else:
        _require_same_inputs(init, data)
        if new_parts := _take_weights(model, init):
            log.warning(
                "--init %s has no weights for these, which start afresh: %s", init.folder, some(new_parts)
            )
            model.calibrate(batches)
            _take_weights(model, init)  # its own standardisation stays
    return on_cpu(model.state_dict())


@torch.no_grad()
def recalibrate(trainer: Trainer, dataset: Dataset, epoch: int) -> None:
    """Let the model follow its data before `epoch`, alike on all ranks."""
    recipe, device = trainer.recipe, trainer.device
    batches = CalibrationBatches(dataset, recipe.batch_size, seed_epoch(recipe.seed, epoch, device), device)
    for changed in trainer.model.recalibrate(batches):
        changed.copy_(trainer.ranks.on_main(changed.detach().cpu))


def new_trainer(recipe: Recipe, data: Splits, device: torch.device) -> Trainer:
    """Of a calibrated new model, for one process and with no run folder."""
    model, batches = build_model(recipe, data, device)
    initialize(model, batches, data)
    return Trainer(model, recipe, steps_per_epoch(recipe, data.train), device)


def known_text(run: Run) -> KnownText:
    text = run.inputs.text
    has_words = text.kind == "words" and run.recipe.model.reads_text
    return KnownText(run.vocabulary() if has_words else None, text.encoder)


def _require_same_inputs(run: Run, data: Splits) -> None:
    """New videos may well look different, or come at another rate. Other widths or encoders cannot work."""
    videos, text = data.train.videos, run.inputs.text
    run.inputs.features.require_streams(videos.sources)
    run.inputs.features.require_shape(videos, f"--init {run.folder}")
    ours = kind_of(data.text_source)
    if (ours == "words") != (text.kind == "words") or data.text.width != text.width:
        raise InputError(
            f"--init {run.folder}: its text was {_KINDS.get(text.kind)}, {text.width} wide, "
            f"and this is {_KINDS[ours]}, {data.text.width} wide; see --text"
        )
    if text.encoder and data.text_source != text.encoder:
        log.warning(
            "--init: its encoder was %s; %s must give the same vectors", text.encoder, data.text_source
        )
    for source, now, then in zip(videos.sources, videos.signatures, run.signatures()[0], strict=False):
        if difference := then.difference(now):
            log.warning("%s: unlike the features that --init was trained on: %s", source.name, difference)


def _take_weights(model: Model, run: Run) -> list[str]:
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
