"""Times as people type them: 83.5, 83,5, 1:23.5, 00:01:23 or 1m 23s."""

import logging
import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from vtgfast.utils import limits
from vtgfast.utils.errors import InputError
from vtgfast.utils.phrases import brief
from vtgfast.utils.records import number

log = logging.getLogger(__name__)

_UNITS = {
    **dict.fromkeys(("", "s", "ss", "ss.msec", "sec", "secs", "second", "seconds"), Decimal(1)),
    **dict.fromkeys(("ms", "msec", "msecs", "millisecond", "milliseconds"), Decimal("0.001")),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), Decimal(60)),
    **dict.fromkeys(("h", "hr", "hour", "hours"), Decimal(3600)),
}
_CLOCK_UNIT = re.compile(r"(h+:)?m+(in)?:s+(ec)?([.,]\w+)?")
_CLOCK = re.compile(r"(?:(\d+):(?=[0-5]?\d:))?(\d+):([0-5]?\d(?:[.,]\d+)?)")
_PLAIN = re.compile(r"([+-]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[+-]?\d{1,3})?) ?([a-z]*)")
_SPELLED = re.compile(r"(?:(\d+) ?h ?)?(?:(\d+) ?m(?:in)? ?)?(?:(\d+(?:[.,]\d+)?) ?s(?:ec)?)?")
_GROUPED = re.compile(r"[1-9]\d{0,2}([,. '\u2019])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_THOUSANDS_OR_DECIMAL = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_LONGEST = 40


class Cell(NamedTuple):
    text: str
    what: str
    where: str
    unit: str = ""  # from the column's heading


def seconds(value: object, what: str, where: str) -> float:
    """A number of seconds, within the limit."""
    if abs(result := number(value, what, where)) > limits.SECONDS:
        raise InputError(f"{where}: {what} is {result:g} s, over the limit of {limits.SECONDS:,} s")
    return result


def read_times(cells: Sequence[Cell], usual_mark: str = ".") -> list[float]:
    """Each cell in seconds. They are read together, since only the others can tell what "1,250" means."""
    texts = [
        unicodedata.normalize("NFKC", cell.text[: _LONGEST + 1]).lower().replace("\u2212", "-")
        for cell in cells
    ]
    marks = {mark for text in texts if (mark := _sure_mark(text))} or {usual_mark}
    times = [_read(text, cell, marks) for text, cell in zip(texts, cells, strict=True)]
    long_form = [(text, cell) for text, cell in zip(texts, cells, strict=True) if text.count(":") == 2]
    if sum(bool(text.strip("0:")) for text, _ in long_form) > 1 and all(
        t.endswith(":00") for t, _ in long_form
    ):
        log.warning(
            "%s: every h:mm:ss time is a whole minute. A spreadsheet turns a typed 1:23 into 01:23:00, which "
            "is read as 1 h 23 min; if it did, format the columns as text and type the times again",
            long_form[0][1].where,
        )
    if times and 0 < max(times) < 1:
        log.warning(
            "%s: every time is under a second. If a spreadsheet saved them as fractions of a day, multiply "
            "them by 86400; fractions of the video need its duration in the same way",
            cells[0].where,
        )
    return times


def _sure_mark(text: str) -> str | None:
    """The decimal mark in `text`, unless it might group thousands."""
    found = re.findall(r"[.,]", text)
    if not found or _THOUSANDS_OR_DECIMAL.fullmatch(text.rstrip("abcdefghijklmnopqrstuvwxyz ")):
        return None
    return found[-1] if found.count(found[-1]) == 1 else None


def _read(text: str, cell: Cell, marks: set[str]) -> float:
    if cell.unit not in _UNITS and not _CLOCK_UNIT.fullmatch(cell.unit):
        raise InputError(f"{cell.where}: the heading gives {cell.what} in {cell.unit!r}; give it in seconds")
    if len(text) > _LONGEST or (value := _value(text, cell, marks)) is None:
        raise InputError(f"{cell.where}: {cell.what} is {brief(cell.text)}{_cause(text)}")
    return seconds(float(value), cell.what, cell.where)


def _value(text: str, cell: Cell, marks: set[str]) -> Decimal | None:
    """In decimal, so that 1:23.1 is the same float as 83.1."""
    if (grouped := _GROUPED.fullmatch(text)) and not _THOUSANDS_OR_DECIMAL.fullmatch(text):
        text = text.replace(grouped[1], "")
    if (plain := _PLAIN.fullmatch(text)) and plain[2] in _UNITS:
        if (unsure := _THOUSANDS_OR_DECIMAL.fullmatch(plain[1])) and marks != {unsure[1]}:
            whole, decimal = plain[1].replace(unsure[1], ""), plain[1] + "0"
            raise InputError(
                f"{cell.where}: {cell.what} is {cell.text!r}, where {unsure[1]!r} could group thousands or "
                f"be the decimal mark; write {whole} or {decimal}"
            )
        value = Decimal(plain[1].replace(",", "."))
        if not plain[2] and cell.unit not in _UNITS and (value >= 60 or value != int(value)):
            raise InputError(
                f"{cell.where}: {cell.what} is {cell.text!r}, but the heading says {cell.unit}; write it "
                "with a colon, or head the column (s)"
            )
        return value * _UNITS.get(plain[2] or cell.unit, 1)
    if text and (parts := _CLOCK.fullmatch(text) or _SPELLED.fullmatch(text)):
        hours, minutes, rest = (Decimal(part.replace(",", ".")) for part in parts.groups("0"))
        return 3600 * hours + 60 * minutes + rest
    return None


def _cause(text: str) -> str:
    if re.search(r"\d ?[ap]\.?m\b|\d[/-]\d+[/-]\d", text):
        return (
            ", which a spreadsheet made a date or a time of day; format the column as text, and type it again"
        )
    if re.fullmatch(r"\d+:\d+:\d+[:;]\d+", text):
        return ", a timecode that counts frames; write the fraction of a second, as in 00:01:23.5"
    return ", not a time such as 83.5, 1:23.5 or 00:01:23"
