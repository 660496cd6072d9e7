"""Scoring a file of predictions."""

from collections.abc import Sequence

from vtgfast.data.errors import InputError
from vtgfast.data.files import PathLike, Paths
from vtgfast.data.matching import match
from vtgfast.data.predictions import Prediction, read_predictions
from vtgfast.data.queries import Query, read_queries
from vtgfast.metrics.protocols import find_protocol


def evaluate(
    predictions: PathLike,
    truth: PathLike | None = None,
    *,
    protocol: str = "standard",
    durations: Paths = None,
    ranks: Sequence[int] = (),
    thresholds: Sequence[float] = (),
) -> dict[str, float | str]:
    """The `protocol`, the number of `queries` scored, and each score in percent.

    Without `truth`, the labels must be inside the predictions. `ranks` and `thresholds` replace those of a
    protocol of recall.
    """
    rules = find_protocol(protocol, ranks, thresholds)
    predicted, queries = read_matched(predictions, truth, protocol, durations)
    return {"protocol": protocol, "queries": len(queries), **rules.score(predicted, queries)}


def read_matched(
    predictions: PathLike, truth: PathLike | None = None, protocol: str = "standard", durations: Paths = None
) -> tuple[list[Prediction], list[Query]]:
    """The predictions and their queries, in step, as the protocol's `score` and `by_query` take them."""
    rules, predicted = find_protocol(protocol), read_predictions(predictions)
    if truth is not None:
        queries = read_queries(truth, ratings=rules.ratings, durations=durations)
        return match(predicted, queries, partial=rules.partial)
    if durations:
        raise InputError("--durations completes --truth, which is missing")
    queries = []
    for index, row in enumerate(predicted):
        if row.truth is None:
            raise InputError(f"{row.where}: the prediction holds no label; give --truth")
        queries.append(Query(index, row.vid or "", row.text or "", row.duration, (row.truth,), row.where))
    return predicted, queries
