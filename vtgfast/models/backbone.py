"""A model in two halves, an encoder and its heads, so that shuffling can work between them."""

import abc
import dataclasses
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

from torch import Tensor

from vtgfast.data.batch import Batch
from vtgfast.models.early_match import EarlyMatch
from vtgfast.models.interface import Model, Moments

# Stands for minus infinity, whose gradient through logcumsumexp is NaN.
NEVER = -1e9

E = TypeVar("E", bound="Encoding")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Encoding:
    """What the heads read. Each tensor, alone or in a list, has a row for each video."""

    frames: Tensor  # [B, T, width]
    sentence: Tensor  # [B, width]
    match: Tensor | None  # [B, T]: the early match's logits
    gate: Tensor | None = None  # [B, T]: a factor on all that the heads read of a frame

    def chunk(self: E, count: int) -> list[E]:
        """Equal parts of the batch. They share whatever is no tensor."""

        def split(value: Any) -> Any:
            if isinstance(value, list):
                return [list(part) for part in zip(*map(split, value), strict=True)]
            return value.chunk(count) if isinstance(value, Tensor) else [value] * count

        if count == 1:
            return [self]
        fields = {name: split(value) for name, value in vars(self).items()}
        return [type(self)(**{name: parts[i] for name, parts in fields.items()}) for i in range(count)]


class Backbone(Model, Generic[E]):
    """With a `match_size`, an early match of `input_size` channels stands in for the features."""

    def __init__(
        self, width: int, feature_size: int, word_size: int, match_size: int, dropout: float
    ) -> None:
        super().__init__()
        self.width = width
        self.match = EarlyMatch(feature_size, word_size, match_size, dropout) if match_size else None
        self.input_size = feature_size if self.match is None else self.match.output_size

    @abc.abstractmethod
    def encode(self, batch: Batch) -> E:
        """`batch` may hold several videos for each query, as all the first ones, then all the second."""

    @abc.abstractmethod
    def align(self, batch: Batch) -> Batch:
        """The batch with its labels as this model reads them: each covers the frames that it touches."""

    @abc.abstractmethod
    def ground(self, encoding: E, batch: Batch) -> dict[str, Tensor]:
        """The losses, against labels that `align` gave."""

    @abc.abstractmethod
    def locate(self, encoding: E, batch: Batch, count: int, nms_iou: float) -> Moments:
        """Up to `count` windows a query, from its encoding, after suppression at `nms_iou`."""

    def calibrate(self, batches: Iterable[Batch]) -> None:
        if self.match is not None:
            self.match.calibrate(batches)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        return self.ground(self.encode(batch), self.align(batch))

    def decode(self, batch: Batch, count: int, nms_iou: float) -> Moments:
        return self.locate(self.encode(batch), batch, count, nms_iou)

    def inputs(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """What the encoder reads of the videos, and the early match's logits."""
        batch = batch.gathered()
        return (batch.frames, None) if self.match is None else self.match(batch)


def match_loss(logits: Tensor, labels: Tensor, mask: Tensor) -> Tensor:
    """Pulls the early match's softmax over frames towards `labels`, which are 0 or more. All are [B, T]."""
    pull = -(logits.masked_fill(~mask, NEVER).log_softmax(1) * labels).sum(1) / labels.sum(1).clamp(min=1e-6)
    return pull.mean()
