"""Running out of memory, as one message that says what to lower."""

import argparse
import contextlib
import re
from collections.abc import Iterator

import torch

from vtgfast.utils.errors import InputError

# Only PyTorch's own allocator on a GPU has a class for it.
_ON_GPU = re.compile(r"CUDA.*out of memory|CU(BLAS|DNN|SOLVER)_STATUS_\w*ALLOC\w*_FAILED")
_ON_CPU = re.compile(r"DefaultCPUAllocator|bad[_ ]alloc|Cannot allocate memory")

_TRAINING = (
    "lower batch_size (a higher accumulate makes up for it) or features.max_frames with --set; if the model "
    "itself is too large, lower model.hidden_size, or for an mq recipe model.width"
)
_PREDICTING = "lower batch_size or features.max_frames in the run's recipe.toml"
_ENCODING = "give a smaller --encoder, or lower --fps"


@contextlib.contextmanager
def explaining_memory(arguments: argparse.Namespace) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, OSError) as error:
        on_gpu = isinstance(error, torch.OutOfMemoryError) or bool(_ON_GPU.search(str(error)))
        if not (on_gpu or isinstance(error, MemoryError) or _ON_CPU.search(str(error))):
            raise
        place = "GPU" if on_gpu else "CPU"
        raise InputError(f"out of memory on the {place}; {_advice(arguments, on_gpu)}") from None


def _advice(arguments: argparse.Namespace, on_gpu: bool) -> str:
    command, has_run = arguments.command, getattr(arguments, "run", None)
    if command in ("train", "profile"):
        return _TRAINING + "; resident_share=0 keeps the data off the GPU" * on_gpu
    if has_run or command in ("extract", "find", "predict"):
        return (_PREDICTING if has_run else _ENCODING) + ", or give --device cpu" * on_gpu
    return "give it fewer or smaller files"
