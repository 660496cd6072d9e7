"""Annotation readers, feature stores, text and batching."""

from vtgfast.data.checking import check
from vtgfast.data.conversion import convert
from vtgfast.data.errors import InputError
from vtgfast.data.predictions import Prediction, read_predictions, write_predictions
from vtgfast.data.queries import Query, read_queries, write_queries

__all__ = [
    "InputError",
    "Prediction",
    "Query",
    "check",
    "convert",
    "read_predictions",
    "read_queries",
    "write_predictions",
    "write_queries",
]
