"""Keeping cuDNN's RNNs from TF32 for a while, and leaving no trace in PyTorch's settings."""

import contextlib
from types import SimpleNamespace
from typing import Any

import torch

from vtgfast.ops.overrides import Override

_RNN: Any = torch.backends.cudnn.rnn
_PARENTS: tuple[Any, ...] = torch.backends, torch.backends.cudnn  # widest first


class _RnnPrecision(Override):
    """Changes the setting that RNNs take their precision from, since only that one can be put back.

    A setting with no value of its own reads as its parent. Writing that reading back would stop it following
    the parent, and the RNNs' initial state (TF32, unless a parent is set) has no name to write at all.
    """

    def find_owner(self) -> object:
        if _RNN.fp32_precision != "tf32":
            return SimpleNamespace(fp32_precision=None)  # nothing needs to change
        with contextlib.ExitStack() as undo:
            for parent in _PARENTS:
                # All above it are "ieee" by now, so any other reading is its own value.
                if parent.fp32_precision != "ieee":
                    undo.callback(setattr, parent, "fp32_precision", parent.fp32_precision)
                    parent.fp32_precision = "ieee"
                if _RNN.fp32_precision == "ieee":
                    return parent
        return _RNN


_precision = _RnnPrecision(_RNN, "fp32_precision")


def without_tf32() -> contextlib.AbstractContextManager[None]:
    return _precision("ieee")
