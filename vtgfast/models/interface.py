"""All that training and prediction know about a model. Times are in frames; seconds stay outside."""

import abc
import dataclasses
from collections.abc import Iterable
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from vtgfast.data.batch import Batch


class Moments(NamedTuple):
    """A batch's best windows, best first."""

    windows: Tensor  # [B, k, 2], start and end
    scores: Tensor  # [B, k], from 0 to 1; negative where there is no window, NaN if the model overflowed
    evidence: Tensor  # [B], the log of the weight that this crop's scores get beside the video's other crops
    saliency: Tensor | None = None  # [B, T], if the model rates frames
    inside: Tensor | None = None  # [B, T], from a span model: the probability that the moment holds the frame


class Model(torch.nn.Module, abc.ABC):
    def calibrate(self, batches: Iterable[Batch]) -> None:
        """Set whatever starts from the training data. Called once, before the first step.

        `batches` may be gone through more than once.
        """

    def recalibrate(self, batches: Iterable[Batch]) -> list[Tensor]:
        """Set, in place, whatever follows the data as the model learns. Called before each later epoch.

        Gives the tensors that it changed, for which all ranks then take the first rank's values.
        """
        return []

    def tallies(self) -> list[Tensor]:
        """The counts behind `statistics`, which are first summed in place over all ranks."""
        return []

    def statistics(self) -> dict[str, float]:
        """Whatever else is worth logging about the steps since the last call."""
        return {}

    @abc.abstractmethod
    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Named float32 scalars, already weighted; training minimises their sum."""

    @abc.abstractmethod
    def decode(self, batch: Batch, count: int, nms_iou: float) -> Moments:
        """Up to `count` windows a query, after suppression at `nms_iou`."""


@dataclasses.dataclass(frozen=True)
class ModelOptions(abc.ABC):
    """A recipe's [model] table."""

    reads_text: ClassVar[bool] = True
    family: str

    @abc.abstractmethod
    def build(self, feature_size: int, word_size: int, grid: tuple[int, ...] = ()) -> Model:
        """`grid` is a frame's (layers, tokens), or empty if a frame is one vector."""

    def conflict(self, windows: bool, layers: bool) -> str | None:
        """Why these options cannot serve a protocol that scores `windows` or not, on features in `layers`."""
        if not windows:
            return f"the protocol scores saliency, which the {self.family} model does not give"
        return f"the {self.family} model reads one vector a frame; set features.layers=0" if layers else None
