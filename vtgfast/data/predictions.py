"""Prediction files: Moment-DETR jsonl, and the JSON by video of the shuffling paper's code."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from vtgfast.data.errors import InputError, brief, some
from vtgfast.data.files import PathLike, field, number, read_records, write_records
from vtgfast.data.queries import Query, Window, read_id, read_window
from vtgfast.data.words import tokenize


@dataclasses.dataclass(frozen=True)
class Prediction:
    """A query's windows in seconds, best first, and a saliency for each clip; either may be absent.

    The layout by video has no `qid`, but may hold `truth`.
    """

    qid: int | str | None
    vid: str | None
    text: str | None
    windows: tuple[Window, ...] | None
    scores: tuple[float, ...] | None = None
    truth: Window | None = None
    where: str = dataclasses.field(default="", compare=False)
    saliency: tuple[float, ...] | None = None


def read_predictions(path: PathLike) -> list[Prediction]:
    """The predictions of a file in either layout."""
    records = read_records(path)
    if len(records) == 1 and "results" in records[0][1]:
        predictions = list(_from_videos(path, field(records[0][1], "results", dict, str(path))))
    else:
        predictions = [_from_line(where, record) for where, record in records]
    if not predictions:
        raise InputError(f"{path}: the file has no predictions")
    return predictions


def write_predictions(path: PathLike, predictions: Sequence[Prediction]) -> None:
    """Write Moment-DETR jsonl."""
    records = []
    for p in predictions:
        record: dict[str, Any] = {"qid": p.qid, "query": p.text, "vid": p.vid}
        if p.windows is not None:
            rows: Sequence[Sequence[float]] = p.windows
            if p.scores is not None:
                rows = [(*window, score) for window, score in zip(p.windows, p.scores, strict=True)]
            record["pred_relevant_windows"] = rows
        if p.saliency is not None:
            record["pred_saliency_scores"] = p.saliency
        records.append(record)
    write_records(path, records)


def windows_of(predictions: Sequence[Prediction]) -> list[tuple[Window, ...]]:
    """Each prediction's windows, which it must have."""
    for prediction in predictions:
        if prediction.windows is None:
            raise InputError(f"{prediction.where}: 'pred_relevant_windows' is missing")
    return [prediction.windows or () for prediction in predictions]


def match(predictions: Sequence[Prediction], queries: Sequence[Query]) -> list[Prediction]:
    """Each query's prediction: by id, or where there are none, by video and order."""
    by_id = predictions[0].qid is not None
    found: dict[object, Prediction] = {}
    for key, prediction in zip(_keys(predictions, by_id), predictions, strict=True):
        if (earlier := found.setdefault(key, prediction)) is not prediction:
            raise InputError(f"{prediction.where}: qid {key} is predicted twice ({earlier.where})")
    keys = list(_keys(queries, by_id))
    if missing := [query for key, query in zip(keys, queries, strict=True) if key not in found]:
        count = f"{len(missing):,} of {len(queries):,} queries"
        raise InputError(f"{missing[0].where}: no prediction for {count}: {some(q.qid for q in missing)}")
    matched = [found.pop(key) for key in keys]
    if found:
        first = next(iter(found.values()))
        raise InputError(f"{first.where}: no such query in the truth ({len(found):,} such predictions)")
    for prediction, query in zip(matched, queries, strict=True):
        if not by_id and "".join(tokenize(prediction.text or "")) != "".join(tokenize(query.text)):
            raise InputError(f"{prediction.where}: {prediction.text!r} is {query.text!r} in {query.where}")
        if prediction.vid not in (None, query.vid):
            raise InputError(
                f"{prediction.where}: video {prediction.vid!r} is {query.vid!r} in {query.where}"
            )
    return matched


def _keys(rows: Sequence[Prediction] | Sequence[Query], by_id: bool) -> Iterator[object]:
    counts: dict[str | None, int] = defaultdict(int)
    for row in rows:
        counts[row.vid] += 1
        yield str(row.qid) if by_id else (row.vid, counts[row.vid])


def _from_line(where: str, record: dict[str, Any]) -> Prediction:
    qid, saliency = read_id(record, "qid", where), None
    if record.get("pred_saliency_scores") is not None:
        saliency = tuple(
            number(x, "a saliency", where) for x in field(record, "pred_saliency_scores", list, where)
        )
    timed = saliency is None or record.get("pred_relevant_windows") is not None
    rows = field(record, "pred_relevant_windows", list, where) if timed else []
    for row in rows:
        if not isinstance(row, list) or len(row) not in (2, 3):
            raise InputError(
                f"{where}: a window must be [start, end, score] or [start, end], not {brief(row)}"
            )
    windows = tuple(read_window(row[:2], where) for row in rows) if timed else None
    scored = timed and all(len(row) == 3 for row in rows)
    scores = tuple(number(row[2], "a window's score", where) for row in rows) if scored else None
    vid = None if record.get("vid") is None else str(read_id(record, "vid", where))
    text = record.get("query")
    return Prediction(
        qid, vid, text if isinstance(text, str) else None, windows, scores, None, where, saliency
    )


def _from_videos(path: PathLike, videos: dict[str, Any]) -> Iterator[Prediction]:
    for vid in videos:
        for index, row in enumerate(field(videos, vid, list, str(path)), 1):
            where = f"{path}, video {vid}, item {index}"
            text, window = field(row, "sentence", str, where), field(row, "timestamp", list, where)
            scores = None if row.get("score") is None else (number(row["score"], "the score", where),)
            truth = None if row.get("gt_timestamp") is None else read_window(row["gt_timestamp"], where)
            yield Prediction(None, vid.strip(), text, (read_window(window, where),), scores, truth, where)
