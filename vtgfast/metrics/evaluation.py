"""Scoring a file of predictions."""

from collections.abc import Sequence

from vtgfast.data.labels.matching import match
from vtgfast.data.labels.predictions import Prediction, read_predictions
from vtgfast.data.labels.queries import read_queries
from vtgfast.data.labels.query import Query
from vtgfast.metrics.protocols import find_protocol
from vtgfast.utils.errors import InputError
from vtgfast.utils.paths import PathLike, Paths


def evaluate(
    predictions: PathLike,
    truth: PathLike | None = None,
    *,
    protocol: str = "standard",
    durations: Paths = None,
    ranks: Sequence[int] = (),
    thresholds: Sequence[float] = (),
) -> dict[str, float | str]:
    """Score a file of predictions.

    Args:
        predictions: The file.
        truth: Labelled queries; by default the labels inside the predictions.
        protocol: One of `PROTOCOLS`.
        durations: Tables of the videos' lengths, for labels that give none.
        ranks, thresholds: Each n and IoU of R@n, in place of those of a protocol of recall.

    Returns:
        The "protocol", the number of "queries" scored, and each score in percent.
    """
    rules = find_protocol(protocol, ranks, thresholds)
    predicted, queries = read_matched(predictions, truth, protocol, durations)
    return {"protocol": protocol, "queries": len(queries), **rules.score(predicted, queries)}


def read_matched(
    predictions: PathLike, truth: PathLike | None = None, protocol: str = "standard", durations: Paths = None
) -> tuple[list[Prediction], list[Query]]:
    """The predictions and their queries, as two lists in the same order. The arguments are `evaluate`'s."""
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
