"""Choosing tiles by timing them on the user's card.

The first call of a pass tunes all of its kernels, for that call's widths, dtypes and optional arguments.
The trials run on stand-ins of the op's example lengths, never on the caller's tensors. So they can spoil no
sum, a tiny first call chooses as a large one would, and a new length has nothing to tune.
"""

import itertools
import math
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources, PTXASError

from . import tile_cache
from .launch import INTERPRETED, Launch, recorded
from .tiles import Tiles, candidates, table

_MARGIN = 1.03  # how much faster than the best so far a tile must be, so that noise does not choose
_REPEATS = 10
_HEAD_START = 10_000_000  # GPU cycles

_lock = threading.RLock()  # trials in two threads would time each other

Lengths = Mapping[str, int]


class Tuner:
    """An op's `forward` and `backward`, from functions that take the tiles as their first argument."""

    def __init__(
        self,
        allocate: Callable[..., tuple[list[Tensor], list[Tensor]]],
        forward: Callable[..., None],
        backward: Callable[..., list[Tensor | None]],
        axes: Sequence[str],
        examples: Sequence[Lengths],
    ) -> None:
        """`axes` names each input's leading axes that are lengths, as in "BT"; `examples` sizes them."""
        self._allocate, self._forward, self._backward = allocate, forward, backward
        self._axes, self._examples = axes, examples
        self._chosen: dict[Any, Tiles] = {}

    def forward(self, inputs: Any, outputs: list[Tensor], saved: list[Tensor], *options: Any) -> None:
        self._forward(self._tiles(inputs, None, options), inputs, outputs, saved, *options)

    def backward(
        self, inputs: Any, saved: list[Tensor], grads: Any, needs: list[bool], *options: Any
    ) -> list[Tensor | None]:
        return self._backward(self._tiles(inputs, needs, options), inputs, saved, grads, needs, *options)

    def _tiles(self, inputs: Any, needs: list[bool] | None, options: tuple[Any, ...]) -> Tiles:
        """For the backward pass that has these `needs`, or with None for the forward pass."""
        first = inputs[0]
        if os.environ.get("VTGFAST_TUNE") == "0" or not _can_time(first):
            return table(first)
        # Floats, such as a temperature, may change at every step and compile nothing.
        variant = (
            tuple(x if x is None else (x.dtype, x.shape[len(axes) :]) for x, axes in self._with_axes(inputs)),
            needs and tuple(needs),
            repr([option for option in options if not isinstance(option, float)]),
        )
        if tiles := self._chosen.get((first.device, variant)):
            return tiles

        key = f"{self._forward.__module__} {_card(first.device)} {variant}"
        if _capturing():
            return tile_cache.load(key, candidates(first)) or table(first)
        with _lock:
            tiles = self._chosen.get((first.device, variant)) or tile_cache.load(key, candidates(first))
            if tiles is None:
                try:
                    tiles = self._tune(inputs, needs, options)
                    tile_cache.store(key, tiles)
                except torch.cuda.OutOfMemoryError:  # the stand-ins do not fit, but the call itself may
                    tiles = table(first)
            self._chosen[first.device, variant] = tiles
        return tiles

    def _tune(self, inputs: Any, needs: list[bool] | None, options: tuple[Any, ...]) -> Tiles:
        best = table(inputs[0]) if needs is None else self._tiles(inputs, None, options)
        choices = candidates(inputs[0])
        examples = [
            [_stand_in(x, [lengths[axis] for axis in axes]) for x, axes in self._with_axes(inputs)]
            for lengths in self._examples
        ]

        def rehearse(tiles: Tiles, example: Any) -> tuple[list[Launch], list[Launch]]:
            """The launches before this pass, and its own. None has started."""
            outputs, saved = self._allocate(example, True, *options)
            with recorded() as forward:
                self._forward(tiles, example, outputs, saved, *options)
            if needs is None:
                return [], forward
            grads = [torch.zeros_like(y) if y.is_floating_point() else None for y in outputs]
            with recorded() as backward:
                self._backward(tiles, example, saved, grads, needs, *options)
            return forward, backward

        def cost(name: str, tiles: Tiles) -> float:
            """The geometric mean over the examples that launch it, so that the longest does not decide."""
            times = []
            for example in examples:
                before, own = rehearse(tiles, example)
                if places := [i for i, launch in enumerate(own) if launch.kernel.name == name]:
                    try:
                        # Kernels skip work by what earlier ones wrote, so those run first.
                        for launch in before + own[: places[-1] + 1]:
                            launch.start()
                    except (OutOfResources, PTXASError):
                        return math.inf
                    times.append(_time([own[i] for i in places]))
            return math.prod(times) ** (1 / len(times))

        # In the order of their launches, so that the kernels before each have tiles that fit.
        names = [launch.kernel.name for example in examples for launch in rehearse(best, example)[1]]
        for name in dict.fromkeys(name for name in names if name in choices):
            least = math.inf
            for tile in choices[name]:
                trial = {**best, name: tile}
                if (found := cost(name, trial)) * _MARGIN < least:
                    best, least = trial, found
        return best

    def _with_axes(self, inputs: Any) -> Any:
        return itertools.zip_longest(inputs, self._axes, fillvalue="")


def _stand_in(x: Tensor | None, lengths: list[int]) -> Tensor | None:
    """Zeros for features. Masks, lengths and bits say that everything is real and kept."""
    if x is None:
        return None
    value = 0 if x.is_floating_point() else 1 if x.dtype == torch.bool else torch.iinfo(x.dtype).max
    return x.new_full((*lengths, *x.shape[len(lengths) :]), value)


def _can_time(x: Tensor) -> bool:
    return x.is_cuda and not INTERPRETED


def _capturing() -> bool:
    return torch.cuda.is_current_stream_capturing()


def _card(device: torch.device) -> str:
    properties = torch.cuda.get_device_properties(device)
    return f"{properties.name} x{properties.multi_processor_count}"


def _time(launches: list[Launch]) -> float:
    """The least of several times, in ms, since other work on the card can only add."""
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_REPEATS)]
    # Python takes longer to launch a kernel than many take to run, so the queue fills behind a wait.
    torch.cuda._sleep(_HEAD_START)
    for start, end in pairs:
        start.record()
        for launch in launches:
            launch.start()
        end.record()
    pairs[-1][1].synchronize()
    return min(start.elapsed_time(end) for start, end in pairs)
