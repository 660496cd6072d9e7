"""TensorBoard logs of a run. Every curve is by step."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from vtgfast.training.checkpoint import Epoch
from vtgfast.utils.errors import InputError


def has_tensorboard() -> bool:
    return importlib.util.find_spec("tensorboard") is not None


def require_tensorboard() -> None:
    if not has_tensorboard():
        raise InputError("--tensorboard needs vtgfast's tensorboard extra: pip install tensorboard")


class TensorBoardLog:
    def __init__(self, folder: Path, steps_done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # What a stopped run logged after its last save is hidden, since those steps come again.
        self._writer = SummaryWriter(str(folder), purge_step=steps_done + 1)
        self._step = steps_done

    def add(self, epoch: Epoch, losses: Mapping[str, np.ndarray]) -> None:
        for values in zip(*losses.values(), strict=True):
            self._step += 1
            self._writer.add_scalar("train/loss", sum(values), self._step)
            for name, value in zip(losses, values, strict=True):
                self._writer.add_scalar(f"losses/{name}", value, self._step)
        for name, value in epoch.items():
            if not isinstance(value, dict):
                self._writer.add_scalar(f"epoch/{name}", value, self._step)
        for name, value in epoch["val"].items():
            self._writer.add_scalar(f"val/{name}", value, self._step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
