"""A data set of which some part is in the caller's memory, and not in files."""

import dataclasses
import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from vtgfast.data.features.arrays import Features, Source
from vtgfast.data.labels.queries import read_queries, write_queries
from vtgfast.data.labels.query import Query
from vtgfast.data.labels.ratings import Benchmark
from vtgfast.utils.errors import InputError
from vtgfast.utils.paths import PathLike


@dataclasses.dataclass(frozen=True)
class HeldQueries:
    """The list that a caller gave as the argument `name`."""

    name: str
    queries: tuple[Query, ...]

    def __str__(self) -> str:
        return self.name


@dataclasses.dataclass(frozen=True)
class HeldSources:
    """Like `Sources`, but no run can record where it is."""

    train: str | HeldQueries
    features: tuple[Features, ...]
    val: str | HeldQueries | None
    text: str | Source | None
    fps: float | None
    durations: tuple[str, ...]
    synthetic: bool = False


def read_labels(
    given: str | HeldQueries, ratings: Benchmark | None, durations: Sequence[PathLike], labelled: bool = True
) -> list[Query]:
    """A list goes through a file, so that it meets the very checks and repairs that a file does."""
    if isinstance(given, str):
        return read_queries(given, labelled=labelled, ratings=ratings, durations=durations)
    if not given.queries:
        raise InputError(f"{given}: the list is empty")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "queries.jsonl")
        write_queries(path, plain_queries(given.queries, given.name))
        try:
            found = read_queries(path, labelled=labelled, ratings=ratings, durations=durations)
        except InputError as error:
            raise InputError(str(error).replace(os.fspath(path), given.name)) from None
    return [dataclasses.replace(query, where=f"{given}, query {query.qid}") for query in found]


def plain_queries(queries: Iterable[Query], name: str) -> list[Query]:
    """With the types that a file gives, in place of NumPy's or PyTorch's."""
    return [_plain(query, f"{name}[{index}]") for index, query in enumerate(queries)]


def _plain(query: Query, where: str) -> Query:
    if not isinstance(query, Query):
        raise InputError(f"{where} must be a Query, not {type(query).__name__}")
    try:
        windows = tuple((float(start), float(end)) for start, end in query.windows)
        duration = None if query.duration is None else float(query.duration)
    except (TypeError, ValueError):
        raise InputError(f"{where}: windows must be (start, end) pairs, and duration a number") from None
    qid = query.qid.item() if hasattr(query.qid, "item") else query.qid
    domain = None if query.domain is None else str(query.domain)
    return dataclasses.replace(
        query, qid=qid, vid=str(query.vid), windows=windows, duration=duration, domain=domain, extra={}
    )
