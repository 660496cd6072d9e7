"""What is wrong with a data set: every fault counted, where training would stop at the first."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from vtgfast.data import survey
from vtgfast.data.labels.naming import Names
from vtgfast.data.labels.queries import Entries, clash, read_entries
from vtgfast.data.labels.query import Query, wording
from vtgfast.utils.errors import InputError
from vtgfast.utils.paths import PathLike, Paths, each_path
from vtgfast.utils.phrases import brief

EXAMPLES = 3

TITLES = {
    "past_the_end": "windows that end after their video",
    "wholly_past_the_end": "windows that also start at or after its end",
    "before_the_start": "windows that start before 0",
    "reversed_windows": "reversed windows",
    "empty_windows": "empty windows",
    "unlabelled_queries": "queries with no label, where others have one",
    "empty_queries": "queries with no text",
    "duplicate_rows": "rows that repeat another's video, sentence and labels",
    "duplicate_ids": "rows with the id of an earlier one",
    "conflicting_ids": "ids that stand for two different queries",
    "conflicting_durations": "videos with two durations",
    "shared_videos": "videos in both files",
}

_Fault = tuple[str, str]  # its kind, and a message


@dataclasses.dataclass(frozen=True)
class Contents:
    """`untimed` counts the videos whose duration is unknown, so that their windows' ends went unchecked."""

    path: str
    layout: str
    queries: int
    videos: int
    windows: int
    untimed: int


@dataclasses.dataclass(frozen=True)
class Finding:
    """All the faults of one `kind` in one file, or between two."""

    kind: str
    title: str
    files: tuple[str, ...]
    count: int
    examples: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Report:
    files: list[Contents]
    findings: list[Finding]


def check(
    labels: Paths,
    *,
    durations: Paths = None,
    features: Paths = None,
    text: PathLike | None = None,
    fps: float | None = None,
) -> Report:
    """Find all that is wrong with a data set.

    Args:
        labels: Annotation files. Each is checked alone, and against the others.
        durations: Tables of the videos' lengths, for labels that give none.
        features: The videos' features, which are read through.
        text: A GloVe file, or the queries' features.
        fps: The features' rate; by default a store's, or inferred from the durations.

    Returns:
        What each file holds, and a count with examples for each kind of fault.
    """
    paths = list(dict.fromkeys(each_path(labels)))
    if not paths:
        raise InputError("give one or more files of labels to check")
    report, rows = Report([], []), {}
    for path in paths:
        entries = read_entries(path, durations=durations)
        rows[path] = entries.rows
        queries = list(_first_of_each_id(entries.rows).values())
        timed = not any(query.has_only_ratings for query in queries)
        found = survey.survey(queries, each_path(features), text, fps if timed else fps or 1.0)
        # Features are whole frames, so they give a video's end only to within one.
        ends = {vid: end + 1 / (found.fps or 1) for vid, end in found.durations.items()}
        faults = [*_window_faults(entries.rows, ends), *_row_faults(entries)]
        faults += [(kind, message) for kind, messages in found.faults.items() for message in messages]
        report.findings.extend(_findings(faults, path))
        untimed = {q.vid for q in queries if q.windows and q.duration is None and q.vid not in ends}
        videos, windows = len({q.vid for q in queries}), sum(len(row.windows) for row in entries.rows)
        report.files.append(Contents(path, entries.layout, len(queries), videos, windows, len(untimed)))
    for first, second in itertools.combinations(paths, 2):
        report.findings.extend(_findings(list(_shared(rows[first], rows[second])), first, second))
    return report


def _first_of_each_id(rows: Sequence[Query]) -> dict[str, Query]:
    firsts: dict[str, Query] = {}
    for row in rows:
        firsts.setdefault(str(row.qid), row)
    return firsts


def _findings(faults: Sequence[_Fault], *files: str) -> list[Finding]:
    titles, messages = TITLES | survey.TITLES, defaultdict(list)
    for kind, message in faults:
        messages[kind].append(message)
    return [
        Finding(kind, title, files, len(messages[kind]), tuple(messages[kind][:EXAMPLES]))
        for kind, title in titles.items()
        if kind in messages
    ]


def _window_faults(rows: Sequence[Query], ends: Mapping[str, float]) -> Iterator[_Fault]:
    for row in rows:
        duration = row.duration or ends.get(row.vid, float("inf"))
        for start, end in row.windows:
            kinds = {
                "past_the_end": max(start, end) > duration,
                "wholly_past_the_end": min(start, end) >= duration and max(start, end) > duration,
                "before_the_start": min(start, end) < 0,
                "reversed_windows": start > end,
                "empty_windows": start == end,
            }
            for kind in itertools.compress(kinds, kinds.values()):
                length = f" in {'' if row.duration else 'at most '}{duration:g} s" if "past" in kind else ""
                yield kind, f"{row.where}: [{start:g}, {end:g}]{length}"


def _row_faults(entries: Entries) -> Iterator[_Fault]:
    by_id: dict[str, Query] = {}
    by_content: dict[object, Query] = {}
    by_video: dict[str, Query] = {}
    disputed: set[str] = set()
    labelled = any(row.windows or row.ratings for row in entries.rows)
    for row in entries.rows:
        if labelled and not row.windows and not row.has_only_ratings:
            yield "unlabelled_queries", row.where
        if not row.text:
            yield "empty_queries", row.where
        if (first := by_content.setdefault((row.vid, row.text, row.windows, row.ratings), row)) is not row:
            yield "duplicate_rows", f"{row.where}: {brief(row.text)}, as in {first.where}"
        if (first := by_id.setdefault(str(row.qid), row)) is not row:
            if entries.layout != "spreadsheet":  # there, a query takes a row for each window
                yield "duplicate_ids", f"{row.where}: qid {row.qid!r}, as in {first.where}"
            if reason := clash(first, row, entries.layout):
                yield "conflicting_ids", f"{row.where}: qid {row.qid!r} is used {reason} ({first.where})"
        if row.duration and row.vid not in disputed:
            first = by_video.setdefault(row.vid, row)
            if first.duration != row.duration:
                disputed.add(row.vid)
                yield (
                    "conflicting_durations",
                    f"{row.where}: {row.duration:g} s, but {first.duration:g} s in {first.where}",
                )


def _shared(first: Sequence[Query], second: Sequence[Query]) -> Iterator[_Fault]:
    names = Names(dict.fromkeys(row.vid for row in first))
    for vid in dict.fromkeys(row.vid for row in second):
        try:
            if (name := names.resolve(vid)) is not None:
                yield "shared_videos", vid if name == vid else f"{name}, also spelled {vid}"
        except InputError as error:
            yield "shared_videos", str(error)
    by_id = _first_of_each_id(first)
    for row in _first_of_each_id(second).values():
        if (other := by_id.get(str(row.qid))) and wording(other.text) != wording(row.text):
            yield "conflicting_ids", f"{row.where}: qid {row.qid!r} is another sentence in {other.where}"
