"""Each benchmark's way of scoring, by name."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from vtgfast.data.labels.predictions import Prediction, windows_of
from vtgfast.data.labels.query import Query
from vtgfast.data.labels.ratings import Benchmark
from vtgfast.metrics import highlights, qvhighlights
from vtgfast.metrics.recall import RULES, Rules, percents
from vtgfast.utils.errors import InputError
from vtgfast.utils.phrases import suggest


@dataclasses.dataclass(frozen=True)
class Protocol:
    """`score` and `by_query` take predictions in the order of their queries, which are read with `ratings`.

    `score` is in percent. `by_query` gives each query's fraction, or NaN where a metric leaves it out.
    A `partial` protocol lets queries go unanswered.
    """

    score: Callable[[Sequence[Prediction], Sequence[Query]], dict[str, float]]
    by_query: Callable[[Sequence[Prediction], Sequence[Query]], dict[str, np.ndarray]]
    metrics: Sequence[str]
    ratings: Benchmark | None = None
    windows: bool = True
    partial: bool = False


def _of_recall(rules: Rules) -> Protocol:
    def by_query(predictions: Sequence[Prediction], queries: Sequence[Query]) -> dict[str, np.ndarray]:
        if rules.discounted and (untimed := [query for query in queries if query.duration is None]):
            raise InputError(f"{untimed[0].where}: discounted recall needs the duration; give --durations")
        durations = [query.duration or 0 for query in queries] if rules.discounted else None
        return rules.by_query(windows_of(predictions), [query.windows for query in queries], durations)

    return Protocol(lambda *pair: percents(by_query(*pair)), by_query, rules.metrics, partial=rules.partial)


PROTOCOLS = {
    **{name: _of_recall(rules) for name, rules in RULES.items()},
    "qvhighlights": Protocol(qvhighlights.score, qvhighlights.by_query, qvhighlights.METRICS, "qvhighlights"),
    "tvsum": Protocol(highlights.score, highlights.by_query, ["mAP"], "tvsum", windows=False),
    "youtube": Protocol(highlights.score, highlights.by_query, ["mAP"], "youtube", windows=False),
}


def find_protocol(name: str, ranks: Sequence[int] = (), thresholds: Sequence[float] = ()) -> Protocol:
    if name not in PROTOCOLS:
        raise InputError(f"{name!r} is not a protocol; {suggest(name, PROTOCOLS)}")
    if not len(ranks) and not len(thresholds):
        return PROTOCOLS[name]
    if name not in RULES:
        raise InputError(f"--ranks and --thresholds are for the protocols {', '.join(RULES)}, not {name}")
    return _of_recall(RULES[name].at(ranks, thresholds))
