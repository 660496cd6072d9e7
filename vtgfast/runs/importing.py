"""From an R2-Tuning checkpoint (arXiv 2404.00801) to a run folder."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vtgfast.data.features.formats.torch_file import TorchFile
from vtgfast.models.mq import MQOptions
from vtgfast.models.mq.r2_tuning import checkpoint_key
from vtgfast.runs.folder import Run
from vtgfast.runs.inputs import FeatureKind
from vtgfast.runs.recipe import Recipe, load_recipe
from vtgfast.runs.tensor_files import under
from vtgfast.utils.errors import InputError
from vtgfast.utils.paths import PathLike
from vtgfast.utils.phrases import some

TOKENS = 50  # of CLIP ViT-B/32, which the weights do not record
_IGNORED = ("loss.", "clip.")


def import_checkpoint(
    checkpoint: PathLike,
    *,
    recipe: PathLike | Recipe,
    out: PathLike,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Turn an R2-Tuning checkpoint into a run folder, for `predict` or `train(init=...)`.

    Args:
        checkpoint: A .pth file. It gives the widths and the number of layers, and has no codebook.
        recipe: One of the paper's, which gives the task, the rate and the decoding.
        out: The new run folder.
        settings: Recipe keys to change.

    Returns:
        The folder as "run", and the model's "layers" and "parameters".
    """
    resolved = load_recipe(recipe, settings)
    if not isinstance(resolved.model, MQOptions) or resolved.model.match_size:
        raise InputError("--recipe must be one of the paper's, such as mq-qvhighlights")
    run = Run(out)
    run.require_free()
    theirs = _read(checkpoint)
    sizes = [
        _length(theirs, f"adapter.{key}", checkpoint)
        for key in ("scale", "video_map.0.weight", "query_map.0.weight")
    ]
    layers, feature_size, word_size = sizes[0], sizes[1] - 2 * resolved.model.time_features, sizes[2]
    resolved = load_recipe(resolved, {"features.layers": layers, "model.codebook.codes": 0}).without_domains()
    with torch.device("meta"):
        ours = resolved.model.build(feature_size, word_size, (layers, TOKENS)).state_dict()
    if "level_scales" not in ours:
        theirs.pop("coef", None)  # highlight models store it, and never use it

    keys = {name: checkpoint_key(name) for name in ours}
    advice = "is it of the recipe's data set?"
    if missing := sorted(set(keys.values()) - theirs.keys()):
        raise InputError(f"{checkpoint}: it lacks {some(missing)}; {advice}")
    if unknown := sorted(theirs.keys() - set(keys.values())):
        raise InputError(f"{checkpoint}: the recipe's model has no place for {some(unknown)}; {advice}")
    for name, key in keys.items():
        if theirs[key].shape != ours[name].shape:
            raise InputError(
                f"{checkpoint}: {key} has shape {list(theirs[key].shape)}, not {list(ours[name].shape)}"
            )
        if not theirs[key].isfinite().all():
            raise InputError(f"{checkpoint}: {key} holds NaN or infinity")

    weights = {name: theirs[key].float() for name, key in keys.items()}
    manifest = {
        "features": dataclasses.asdict(
            FeatureKind([feature_size], resolved.features.resample or 1.0, [layers, TOKENS], (), ())
        ),
        "text": {"kind": "features", "width": word_size},
        "parameters": sum(weight.numel() for weight in weights.values()),
        "imported": str(checkpoint),
    }
    with run.created():
        for name in ("best", "last"):
            run.save(name, weights, {})
        run.describe(resolved, manifest)
    return {"run": str(run.folder), "layers": layers, "parameters": manifest["parameters"]}


def _read(path: PathLike) -> dict[str, Tensor]:
    """The model's tensors, which may be under "state_dict" and inside DistributedDataParallel."""
    tensors = TorchFile(Path(path)).tensors
    state = under("state_dict/", tensors) or {key: value for key, value in tensors.items() if "/" not in key}
    named = ((key.removeprefix("module."), value) for key, value in state.items())
    return {key: value for key, value in named if not key.startswith(_IGNORED)}


def _length(tensors: Mapping[str, Tensor], key: str, path: PathLike) -> int:
    if (
        key not in tensors
        or tensors[key].dim() != 1
        or len(tensors[key]) < (1 if key.endswith("scale") else 3)
    ):
        raise InputError(f"{path}: not an R2-Tuning checkpoint, as it has no usable {key}")
    return len(tensors[key])
