"""A run's safetensors files. Each carries notes, the format version, and a checksum of all of it."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from vtgfast.utils.atomic import replacing
from vtgfast.utils.stored import DamagedError, require_version

FORMAT = 1  # of run folders


def on_cpu(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies: cuDNN keeps an LSTM's weights in one buffer, and safetensors refuses shared memory."""
    return {key: value.detach().to("cpu", copy=True).contiguous() for key, value in tensors.items()}


def save_tensors(path: Path, tensors: Mapping[str, Tensor], notes: Mapping[str, Any]) -> None:
    tensors, notes = on_cpu(tensors), json.loads(json.dumps({"format": FORMAT, **notes}))
    # Under one key, since safetensors orders several at random, and equal weights should be equal files.
    metadata = {"vtgfast": json.dumps(notes | {"sha256": _checksum(tensors, notes)})}
    with replacing(path) as partial:
        partial.write_bytes(safetensors.torch.save(tensors, metadata))


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            notes = dict(json.loads((file.metadata() or {}).get("vtgfast", "{}")))
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, ValueError, TypeError) as error:
        raise DamagedError(f"{path}: the file is damaged ({error})") from None
    require_version(path, notes, "format", FORMAT)
    if notes.pop("sha256", None) != _checksum(tensors, notes):
        raise DamagedError(f"{path}: the file is damaged (its checksum does not match)")
    return tensors, notes


def _checksum(tensors: Mapping[str, Tensor], notes: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(notes).encode())
    for key, value in sorted(tensors.items()):
        digest.update(json.dumps([key, str(value.dtype), list(value.shape)]).encode())
        if value.numel():
            digest.update(value.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors whose keys start with `prefix`, without it."""
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
