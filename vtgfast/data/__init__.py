"""Annotation readers, feature stores, text and batching."""

from vtgfast.data.checking import check
from vtgfast.data.conversion import convert
from vtgfast.data.labels.predictions import Prediction, read_predictions, write_predictions
from vtgfast.data.labels.queries import read_queries, write_queries
from vtgfast.data.labels.query import Query
from vtgfast.data.labels.ratings import Ratings
from vtgfast.utils.errors import InputError

__all__ = [
    "InputError",
    "Prediction",
    "Query",
    "Ratings",
    "check",
    "convert",
    "read_predictions",
    "read_queries",
    "write_predictions",
    "write_queries",
]
