"""The grounding models, and what the training loop asks of one."""

from vtgfast.data.batch import Batch
from vtgfast.models.backbone import Backbone, Encoding
from vtgfast.models.families import FAMILIES
from vtgfast.models.highlight import HighlightModel, HighlightOptions
from vtgfast.models.interface import Model, ModelOptions, Moments
from vtgfast.models.mq import MQModel, MQOptions
from vtgfast.models.shuffling import ShuffleOptions, Shuffling
from vtgfast.models.span import SpanModel, SpanOptions

__all__ = [
    "FAMILIES",
    "Backbone",
    "Batch",
    "Encoding",
    "HighlightModel",
    "HighlightOptions",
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
