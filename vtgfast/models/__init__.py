"""The grounding models, and what the training loop asks of one."""

from vtgfast.data.batch import Batch
from vtgfast.models.backbone import Backbone, Encoding
from vtgfast.models.interface import Model, ModelOptions, Moments
from vtgfast.models.mq import MQModel, MQOptions
from vtgfast.models.shuffling import ShuffleOptions, Shuffling
from vtgfast.models.span import SpanModel, SpanOptions

# A recipe's `model.family` picks the dataclass that checks the rest of its [model] table.
FAMILIES: dict[str, type[ModelOptions]] = {"span": SpanOptions, "mq": MQOptions}

__all__ = [
    "FAMILIES",
    "Backbone",
    "Batch",
    "Encoding",
    "MQModel",
    "MQOptions",
    "Model",
    "ModelOptions",
    "Moments",
    "ShuffleOptions",
    "Shuffling",
    "SpanModel",
    "SpanOptions",
]
