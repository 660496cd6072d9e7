"""Scoring a file of predictions."""

from vtgfast.data.errors import InputError
from vtgfast.data.files import PathLike
from vtgfast.data.predictions import match, read_predictions
from vtgfast.data.queries import Query, read_queries
from vtgfast.metrics.protocols import find_protocol


def evaluate(
    predictions: PathLike, truth: PathLike | None = None, *, protocol: str = "standard"
) -> dict[str, float | str]:
    """The `protocol`, the number of `queries`, and each score in percent.

    Without `truth`, the labels must be inside the predictions.
    """
    rules, predicted = find_protocol(protocol), read_predictions(predictions)
    if truth is not None:
        queries = read_queries(truth, ratings=rules.ratings)
        predicted = match(predicted, queries)
    elif unlabelled := [row for row in predicted if row.truth is None]:
        raise InputError(f"{unlabelled[0].where}: the prediction holds no label; give --truth")
    else:
        queries = [Query("", "", "", None, (row.truth,), row.where) for row in predicted if row.truth]
    return {"protocol": protocol, "queries": len(queries), **rules.score(predicted, queries)}
