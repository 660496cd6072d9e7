import dataclasses
from typing import Any, Literal

from vtgfast.models.interface import Model, ModelOptions
from vtgfast.models.shuffling import ShuffleOptions, Shuffling


def _limited(default: float, **limits: float) -> Any:
    return dataclasses.field(default=default, metadata=limits)


@dataclasses.dataclass(frozen=True)
class CodebookOptions:
    """A recipe's [model.codebook] table. With no codes, there is no codebook."""

    codes: int = 1024
    position: Literal["moment", "clip", "image"] = "moment"
    output: Literal["soft", "hard", "modulated", "softmax"] = "soft"
    temperature: float = _limited(16.0, above=0)
    dynamic: bool = True
    projector: bool = True
    start: Literal["prior", "random"] = "prior"


@dataclasses.dataclass(frozen=True)
class LossOptions:
    """A recipe's [model.loss] table: each loss's weight, then the variants."""

    score: float = _limited(2.0, above=0)
    boundary: float = 0.2
    saliency: float = 0.1
    video: float = 0.1
    layer: float = 0.05
    codebook: float = 1.0
    commitment: float = 0.25
    match: float = 1.0
    focal_alpha: float = _limited(0.9, below=1)
    boundary_form: Literal["distances", "centre_width"] = "distances"
    saliency_across_batch: bool = True
    saliency_ties: bool = True


@dataclasses.dataclass(frozen=True)
class MQOptions(ModelOptions):
    """The defaults are the paper's model for QVHighlights, but for the rounding `unit`."""

    family: str = "mq"
    task: Literal["moments", "highlights"] = "moments"
    width: int = _limited(256, min=2)
    heads: int = _limited(8, min=1)
    levels: int = _limited(4, min=1, below=17)
    dropout: float = _limited(0.5, below=1)
    drop_path: float = _limited(0.1, below=1)
    time_features: bool = True
    rectify: bool = True
    match_size: int = 0
    match_dropout: float = _limited(0.3, below=1)
    candidates: int = _limited(50, min=1, below=1025)
    unit: float = 0.0
    nms: Literal["hard", "linear"] = "hard"
    consensus: float = 0.0
    codebook: CodebookOptions = dataclasses.field(default_factory=CodebookOptions)
    loss: LossOptions = dataclasses.field(default_factory=LossOptions)
    shuffle: ShuffleOptions = dataclasses.field(default_factory=ShuffleOptions)

    def build(self, feature_size: int, word_size: int, grid: tuple[int, ...] = ()) -> Model:
        from vtgfast.models.mq.model import MQModel  # it imports this module

        model = MQModel(feature_size, word_size, self, grid)
        return Shuffling(model, self.shuffle) if self.shuffle.active else model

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
