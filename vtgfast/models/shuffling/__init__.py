"""Training with shuffled videos (arXiv 2207.14698), round any `Backbone`."""

from vtgfast.models.shuffling.model import Shuffling
from vtgfast.models.shuffling.options import ShuffleOptions

__all__ = ["ShuffleOptions", "Shuffling"]
