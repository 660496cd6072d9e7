"""Calls into the compiled kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from vtgfast.ops import native

Launcher = Callable[..., None]


def launcher(like: Tensor) -> Launcher:
    """`launch(name, *arguments)`, which starts a kernel on the current stream of the device of `like`."""
    kernels = native.module().cuda
    # The public `current_stream` builds a Python object, which takes longer than a launch.
    stream = torch._C._cuda_getCurrentRawStream(like.get_device()) if like.is_cuda else 0

    def launch(name: str, *arguments: Any) -> None:
        getattr(kernels, name)(stream, *[to_dlpack(x) if isinstance(x, Tensor) else x for x in arguments])

    return launch
