"""All that training and prediction know about a model. Times are in frames; seconds stay outside."""

import abc
import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from vtgfast.data.batch import Batch


class Moments(NamedTuple):
    """A batch's best windows, best first."""

    windows: Tensor  # [B, k, 2], start and end
    scores: Tensor  # [B, k], from 0 to 1; negative where there is no window, NaN if the model overflowed
    evidence: Tensor  # [B], the log of the weight that this crop's scores get beside the video's other crops


class Model(torch.nn.Module, abc.ABC):
    def calibrate(self, batches: Iterable[Batch]) -> None:
        """Set whatever starts from the training data. Called once, before the first step."""

    @abc.abstractmethod
    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Named float32 scalars, already weighted; training minimises their sum."""

    @abc.abstractmethod
    def decode(self, batch: Batch, count: int, nms_iou: float) -> Moments:
        """Up to `count` windows a query, no two with an IoU of `nms_iou` or more."""


@dataclasses.dataclass(frozen=True)
class ModelOptions(abc.ABC):
    """A recipe's [model] table."""

    family: str

    @abc.abstractmethod
    def build(self, feature_size: int, word_size: int) -> Model: ...
