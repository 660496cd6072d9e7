"""The keys of the moment-quantization model."""

import dataclasses
from typing import Annotated, Literal

from msgspec import Meta

from vtgfast.models.interface import ModelOptions
from vtgfast.models.shuffling import ShuffleOptions
from vtgfast.utils.bounds import BelowOne, Count, NonNegativeFloat, PositiveFloat, PositiveInt, TwoOrMore


@dataclasses.dataclass(frozen=True)
class CodebookOptions:
    """A recipe's [model.codebook] table. With no codes, there is no codebook."""

    codes: Count = 1024
    position: Literal["moment", "clip", "image"] = "moment"
    output: Literal["soft", "hard", "modulated", "softmax"] = "soft"
    temperature: PositiveFloat = 16.0
    dynamic: bool = True
    projector: bool = True
    start: Literal["prior", "features", "random"] = "prior"
    refit: bool = False

    @property
    def can_refit(self) -> bool:
        """A mixture learns by spreading its codes apart, which each refit would undo."""
        return self.dynamic and self.output != "softmax"


@dataclasses.dataclass(frozen=True)
class LossOptions:
    """A recipe's [model.loss] table: each loss's weight, then the variants."""

    score: PositiveFloat = 2.0
    boundary: NonNegativeFloat = 0.2
    saliency: NonNegativeFloat = 0.1
    video: NonNegativeFloat = 0.1
    layer: NonNegativeFloat = 0.05
    codebook: NonNegativeFloat = 1.0
    commitment: NonNegativeFloat = 0.25
    match: NonNegativeFloat = 1.0
    focal_alpha: BelowOne = 0.9
    boundary_form: Literal["distances", "centre_width"] = "distances"
    saliency_across_batch: bool = True
    saliency_ties: bool = True


@dataclasses.dataclass(frozen=True)
class MQConfig(ModelOptions):
    """The fields of `MQOptions`, which the model's parts read."""

    family: str = "mq"
    task: Literal["moments", "highlights"] = "moments"
    width: TwoOrMore = 256
    heads: PositiveInt = 8
    levels: Annotated[int, Meta(ge=1, lt=17)] = 4
    dropout: BelowOne = 0.5
    drop_path: BelowOne = 0.1
    time_features: bool = True
    rectify: bool = True
    match_size: Count = 0
    match_dropout: BelowOne = 0.3
    candidates: Annotated[int, Meta(ge=1, lt=1025)] = 50
    unit: NonNegativeFloat = 0.0
    nms: Literal["hard", "linear"] = "hard"
    consensus: NonNegativeFloat = 0.0
    codebook: CodebookOptions = dataclasses.field(default_factory=CodebookOptions)
    loss: LossOptions = dataclasses.field(default_factory=LossOptions)
    shuffle: ShuffleOptions = dataclasses.field(default_factory=ShuffleOptions)

    def conflict(self, windows: bool, layers: bool) -> str | None:
        if self.width % 2 or self.width % self.heads:
            return f"model.width, {self.width}, must be even and a multiple of model.heads, {self.heads}"
        if windows != (self.task == "moments"):
            return f"the protocol needs model.task={'moments' if windows else 'highlights'}"
        if self.shuffle.active and not windows:
            return "shuffling moves a query's windows, and highlights have none; leave model.shuffle unset"
        if layers and self.match_size:
            return "the early match reads one vector a frame; set model.match_size=0 or features.layers=0"
        return None
