"""Moment quantization (arXiv 2504.02286): the model of arXiv 2404.00801, with a codebook."""

from vtgfast.models.mq.model import MQModel, MQOptions

__all__ = ["MQModel", "MQOptions"]
