"""Files of `torch.save`, loaded with `weights_only`."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vtgfast.data.features.formats.array_file import DAMAGED, MAX_INFLATION, ArrayFile, Found, require_size
from vtgfast.utils.errors import FeatureError

_MAX_DEPTH = 8  # of dicts in a PyTorch file, which may hold themselves

# Such a file is then refused. Not around each read, since catch_warnings is unsafe in threads.
warnings.filterwarnings("ignore", "Detected pickle protocol")


class TorchFile(ArrayFile):
    kind = "PyTorch"

    def _list(self) -> list[str]:
        self.tensors = dict(_tensors_in(_load(self.path)))
        self._open.callback(self.tensors.clear)
        return list(self.tensors)

    def _get(self, key: str) -> Found:
        tensor = self.tensors[key]
        if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested:
            raise ValueError("its tensor is not a dense one")
        shape, available = tuple(tensor.shape), tensor.untyped_storage().nbytes()
        # An expanded tensor is larger than its storage.
        require_size(shape, tensor.numel() * tensor.element_size(), available * MAX_INFLATION)
        return Found(shape, _dtype_name(tensor.dtype), lambda start, stop: as_numpy(tensor[start:stop]))


def _load(path: Path) -> Any:
    """What a PyTorch file holds, if that is only tensors and plain values."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except DAMAGED as error:
        if found := re.search(r"GLOBAL (\S+)", str(error)):
            raise FeatureError(
                f"{path}: it holds a {found[1]}; only tensors and plain values are loaded"
            ) from None
        if isinstance(error, OSError) and error.filename:
            raise FeatureError(f"{path}: {error.strerror}") from None
        raise FeatureError(f"{path}: not a PyTorch file, or a damaged one") from None


def _tensors_in(whole: Any) -> Iterator[tuple[str, torch.Tensor]]:
    pending, seen = [("", whole, 0)], set()
    for key, content, depth in pending:
        if isinstance(content, torch.Tensor):
            yield key, content
        elif isinstance(content, dict | list | tuple) and depth < _MAX_DEPTH and id(content) not in seen:
            seen.add(id(content))
            items = content.items() if isinstance(content, dict) else enumerate(content)
            pending += [(f"{key}/{name}" if key else str(name), value, depth + 1) for name, value in items]


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A copy, so that the file's mapping can go."""
    exotic = tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float64)
    return tensor.detach().to(torch.float32 if exotic else tensor.dtype, copy=True).numpy()
