"""Scoring a file of predictions."""

from vtgfast.data.errors import InputError
from vtgfast.data.files import PathLike
from vtgfast.data.predictions import match, read_predictions
from vtgfast.data.queries import Window, read_queries
from vtgfast.metrics.recall import find_protocol, score_windows


def evaluate(
    predictions: PathLike, truth: PathLike | None = None, *, protocol: str = "standard"
) -> dict[str, float | str]:
    """The `protocol`, the number of `queries`, and each score in percent.

    Without `truth`, the labels must be inside the predictions.
    """
    find_protocol(protocol)
    predicted = read_predictions(predictions)
    labels: list[tuple[Window, ...]]
    if truth is not None:
        queries = read_queries(truth)
        predicted, labels = match(predicted, queries), [query.windows for query in queries]
    elif unlabelled := [row for row in predicted if row.truth is None]:
        raise InputError(f"{unlabelled[0].where}: the prediction holds no label; give --truth")
    else:
        labels = [(row.truth,) for row in predicted if row.truth is not None]
    scores = score_windows([row.windows for row in predicted], labels, protocol)
    return {"protocol": protocol, "queries": len(labels), **scores}
