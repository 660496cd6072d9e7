"""Each benchmark's way of scoring, by name."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from vtgfast.data.errors import InputError, suggest
from vtgfast.data.predictions import Prediction, windows_of
from vtgfast.data.queries import Query
from vtgfast.data.ratings import Benchmark
from vtgfast.metrics import highlights, qvhighlights
from vtgfast.metrics.recall import RULES, score_windows


@dataclasses.dataclass(frozen=True)
class Protocol:
    """`score` takes predictions in the order of their queries, which must be read with `ratings`."""

    score: Callable[[Sequence[Prediction], Sequence[Query]], dict[str, float]]
    metrics: Sequence[str]
    ratings: Benchmark | None = None
    windows: bool = True


def _recall(name: str, predictions: Sequence[Prediction], queries: Sequence[Query]) -> dict[str, float]:
    return score_windows(windows_of(predictions), [query.windows for query in queries], name)


PROTOCOLS = {
    **{name: Protocol(functools.partial(_recall, name), rules.metrics) for name, rules in RULES.items()},
    "qvhighlights": Protocol(qvhighlights.score, qvhighlights.METRICS, "qvhighlights"),
    "tvsum": Protocol(highlights.score, ["mAP"], "tvsum", windows=False),
    "youtube": Protocol(highlights.score, ["mAP"], "youtube", windows=False),
}


def find_protocol(name: str) -> Protocol:
    if name not in PROTOCOLS:
        raise InputError(f"{name!r} is not a protocol; {suggest(name, PROTOCOLS)}")
    return PROTOCOLS[name]
