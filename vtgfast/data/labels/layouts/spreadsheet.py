"""The table that a person makes: video, start, end and query, a row for each window."""

import dataclasses
import itertools
import logging
import math
import re
import statistics
from collections.abc import Iterator, Sequence

from vtgfast.data.labels.durations import VIDEO_HEADINGS, read_duration
from vtgfast.data.labels.layouts.label_file import LabelFile
from vtgfast.data.labels.naming import one_spelling
from vtgfast.data.labels.query import Query, Window, read_name, read_sentence, wording
from vtgfast.data.labels.tables import Header, Row, find_header, read_rows, text_cell
from vtgfast.data.labels.times import Cell, read_times
from vtgfast.utils.errors import InputError
from vtgfast.utils.phrases import some

log = logging.getLogger(__name__)

_COLUMNS = {
    "video": VIDEO_HEADINGS,
    "start": ("starttime", "timestart", "startsec", "startseconds", "begin", "begintime", "from"),
    "end": ("endtime", "timeend", "endsec", "endseconds", "stop", "stoptime", "to"),
    "query": ("sentence", "text", "description", "caption", "querytext"),
    "qid": ("queryid",),
    "video_duration": ("videolength",),
    "duration": (),
    "domain": (),
}
_TIME_HEADING = re.compile(
    r"time|start|begin|onset|offset|(?<![a-z])(end|stop|in|out|t[012]|tc)(?![a-z])", re.I
)
_TIME_CELL = r"\W?\d+:\d\d|[\d.,]+ ?(s|sec)$|[\d.]+ ?[-\u2013] ?[\d.]+$|[\[(]+[\d.]+, *\d"
_DATE = re.compile(r"\d+([-/.])\d+\1\d")
_PICTURE_HEADING = re.compile(r"height|width|fps|rate", re.I)
_LOWEST_FRAME_RATE = 9.5
_NUMBER = re.compile(r"\d+(?:[.,]\d+)?")
# Data frames write whole numbers with a point. Three zeros after it may be a thousand.
_WHOLE_NUMBER = re.compile(r"(0|-?[1-9][0-9]{0,17})(?:[.,](?!000$)0+)?")


def fits(source: LabelFile) -> bool:
    return find_header(source.text, source.path, _COLUMNS) is not None


def read(source: LabelFile) -> Iterator[Query]:
    """Rows of one query come with one id."""
    header = find_header(source.text, source.path, _COLUMNS)
    assert header is not None
    timed = header.columns.keys() & {"start", "end"}
    needed = ("video", "query", "start", "end") if timed and source.labelled else ("video", "query")
    if missing := [name for name in needed if name not in header.columns]:
        raise InputError(
            f"{source.path}, line {header.line}: no column named {' or '.join(missing)}; "
            f"the header has {some(map(repr, header.cells), 8)}"
        )
    if source.labelled and not timed and (unread := _like_times(source, header)):
        raise InputError(
            f"{source.path}, line {header.line}: no column named start or end, but "
            f"{some(map(repr, unread), 8)} may hold times; head the times start and end, or remove them"
        )
    header, rows = _without_units(header, read_rows(source.text, source.path, header))
    spellings = one_spelling(read_name(text_cell(row, "video"), "the video", row.where) for row in rows)
    rows = [row._replace(cells=row.cells | {"video": spellings[row.cells["video"]]}) for row in rows]
    names = [(row.cells["video"], text_cell(row, "query")) for row in rows]
    times = _times(rows, header, source.labelled)
    durations = _durations(rows, times, source)
    positions: dict[tuple[str, str], int] = {}
    for row, (vid, text), found in zip(rows, names, times, strict=True):
        text = read_sentence(text, row.where)
        position = positions.setdefault((vid, wording(text)), len(positions))
        qid = _given_id(row) if row.cells.get("qid") else source.make_id(position)
        windows = _windows(row, found) if source.labelled else ()
        yield Query(qid, vid, text, durations.get(vid), windows, row.where, row.cells.get("domain") or None)


def _like_times(source: LabelFile, header: Header) -> list[str]:
    """The unread columns with a time's heading, with clock times, or in pairs whose numbers rise."""
    others = {str(index): index for index in range(len(header.cells)) if index not in header.columns.values()}
    rows = read_rows(source.text, source.path, dataclasses.replace(header, columns=others)) if others else []
    columns = {
        index: ["" if _DATE.match(row.cells[name]) else row.cells[name] for row in rows]
        for name, index in others.items()
        if not _PICTURE_HEADING.search(header.cells[index])
    }
    found = set()
    for index, cells in columns.items():
        timelike = r".*\d" if _TIME_HEADING.search(header.cells[index]) else _TIME_CELL
        if 2 * sum(bool(re.match(timelike, cell)) for cell in cells) > sum(map(bool, cells)):
            found.add(index)
    for one, other in itertools.pairwise(columns):
        spans = [
            [float(cell.replace(",", ".")) for cell in pair]
            for pair in zip(columns[one], columns[other], strict=True)
            if all(map(_NUMBER.fullmatch, pair))
        ]
        if 2 * sum(start < end for start, end in spans) > len(rows):
            found |= {one, other}
    return [header.cells[index] for index in sorted(found)]


def _without_units(header: Header, rows: list[Row]) -> tuple[Header, list[Row]]:
    """A first row that holds only words such as "ms" belongs to the header."""
    first = rows[0].cells if rows else {}
    if not first or first["video"] or first["query"] or any(map(str.isdigit, "".join(first.values()))):
        return header, rows
    units = {name: cell.lower().strip("()[]- ") or header.units[name] for name, cell in first.items()}
    return dataclasses.replace(header, units=units), rows[1:]


def _given_id(row: Row) -> int | str:
    qid = read_name(text_cell(row, "qid"), "the qid", row.where)
    return int(whole[1]) if (whole := _WHOLE_NUMBER.fullmatch(qid)) else qid


def _times(rows: Sequence[Row], header: Header, labelled: bool) -> list[dict[str, float]]:
    """Each row's filled cells of time, in seconds."""
    names = ["video_duration" if "video_duration" in header.columns else "duration"]
    if labelled or "duration" in header.columns:
        names += ["start", "end"]
    places = [(index, name) for index, row in enumerate(rows) for name in names if row.cells.get(name)]
    cells = [
        Cell(rows[i].cells[name], f"the {name.replace('_', ' ')}", rows[i].where, header.units[name])
        for i, name in places
    ]
    times: list[dict[str, float]] = [{} for _ in rows]
    for (index, name), value in zip(places, read_times(cells, header.decimal_mark), strict=True):
        times[index][name] = value
    return times


def _windows(row: Row, times: dict[str, float]) -> tuple[Window, ...]:
    if ("start" in times) != ("end" in times):
        raise InputError(f"{row.where}: the {'end' if 'start' in times else 'start'} is empty")
    return ((times["start"], times["end"]),) if "start" in times else ()


def _durations(rows: Sequence[Row], times: Sequence[dict[str, float]], source: LabelFile) -> dict[str, float]:
    """Each video's. A column named just "duration" may be the moment's instead."""
    if _are_moments_lengths([found for found in times if found.keys() >= {"start", "duration"}]):
        log.info("%s: the column 'duration' is taken to be the moment's, not the video's", source.path)
        return {}
    durations: dict[str, float] = {}
    for row, found in zip(rows, times, strict=True):
        duration = read_duration(found.get("video_duration", found.get("duration")), row.where)
        if duration and (earlier := durations.setdefault(row.cells["video"], duration)) != duration:
            raise InputError(
                f"{row.where}: the video lasts {duration:g} s, but {earlier:g} s in a row above; "
                "rename the column if it is not the video's duration"
            )
    return durations


def _are_moments_lengths(times: Sequence[dict[str, float]]) -> bool:
    """Whether the durations stand in place of the ends, or on most rows are end minus start in some unit."""
    pairs = [(found["end"] - found["start"], found["duration"]) for found in times if "end" in found]
    if not pairs:
        return bool(times)
    # Frames come at any rate. Under three different lengths would fit one by chance.
    if len(ratios := {length: length / span for span, length in pairs if span > 0}) >= 3:
        rate = statistics.median(ratios.values())
        if rate >= _LOWEST_FRAME_RATE and all(
            math.isclose(span * rate, length, rel_tol=0.01, abs_tol=1) for span, length in pairs
        ):
            return True
    fits = (
        sum(math.isclose(span * scale, length, rel_tol=0.03, abs_tol=min(1, scale)) for span, length in pairs)
        for scale in (1, 1000, 1 / 60)
    )
    return 2 * max(fits) > len(pairs)
