import dataclasses
from typing import Annotated, Literal

from msgspec import Meta

from vtgfast.utils.bounds import NonNegativeFloat


@dataclasses.dataclass(frozen=True)
class ShuffleOptions:
    """A recipe's [model.shuffle] table. The defaults leave the model as it is."""

    move: Literal["insert", "rotate"] = "insert"
    grounding: Annotated[float, Meta(ge=0, le=1)] = 0.0
    gate: Literal["none", "logit", "sigmoid"] = "none"
    intra: NonNegativeFloat = 0.0
    intra_videos: Literal["both", "original"] = "both"
    inter: NonNegativeFloat = 0.0
    order: NonNegativeFloat = 0.0
    discriminator: Literal["pairs", "mlp"] = "pairs"

    @property
    def matches(self) -> bool:
        """Whether anything reads the matching module."""
        return self.gate != "none" or bool(self.intra or self.inter)

    @property
    def reads_original(self) -> bool:
        return self.grounding < 1 or bool(self.intra or self.inter or self.order)

    @property
    def reads_copy(self) -> bool:
        return bool(
            self.grounding or self.inter or self.order or (self.intra and self.intra_videos == "both")
        )

    @property
    def active(self) -> bool:
        return self.matches or self.reads_copy
