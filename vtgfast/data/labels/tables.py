"""Tables as spreadsheets save them: any common separator, and the header wherever it is."""

import csv
import dataclasses
import io
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from vtgfast.utils.errors import InputError
from vtgfast.utils.paths import PathLike
from vtgfast.utils.phrases import brief, some

Headings = Mapping[str, Sequence[str]]
"""Each column's accepted headings, in lower case with no spaces. The column's own name comes before them."""

HEADER_WITHIN = 100  # lines
_SEPARATORS = ",;\t|"
_LONGEST_HEADER = 20_000
_UNIT = re.compile(
    r"(.+?)(?:\s*[(\[]\s*(?:in\s+)?(.+?)\s*[)\]]"
    r"|[\s_-]+(?:in[\s_])?(m?s|m?secs?|(?:milli)?seconds?|mins?|minutes?|frames?|(?:[hm]+:)*ss(?:\.\w+)?))[\s:*]*"
)
_CAMEL_UNIT = re.compile(r"(?<=[a-z]{2})(?=(?:Ms|MS|Sec|Milli|Min|Frame)[a-z]*\s*$)")
_DITTO = ('"', "''", "\u201d", "\u3003", '-"-')
_ERROR_CELL = re.compile(r"#(NAME\?|N/A|(REF|VALUE|NUM|NULL|DIV/0)!|#+)|\d[.,]\d+E\+\d+")


class Row(NamedTuple):
    where: str
    cells: dict[str, str]


@dataclasses.dataclass(frozen=True)
class Header:
    """`columns` has the position of each column found, and `units` what its heading adds, as in "end (s)"."""

    line: int
    separator: str
    cells: list[str]
    columns: dict[str, int]
    units: dict[str, str]

    @property
    def decimal_mark(self) -> str:
        """The one that spreadsheets use with this separator."""
        return "," if self.separator == ";" else "."


def find_header(text: str, path: PathLike, names: Headings, least: int = 2) -> Header | None:
    """The early line that has the most of the columns, if it has at least `least`."""
    best: tuple[int, str, list[str], dict[str, list[int]]] | None = None
    for index, line in enumerate(text.split("\n", HEADER_WITHIN)[:HEADER_WITHIN]):
        for separator in _SEPARATORS if len(line) <= _LONGEST_HEADER else ():
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            found = _candidates(cells, names)
            if len(found) > (len(best[3]) if best else least - 1):
                best = index + 1, separator, cells, found
    if best is None:
        return None
    line_number, separator, cells, found = best
    for name, places in found.items():
        if len(places) > 1:
            raise InputError(
                f"{path}, line {line_number}: the columns {some(repr(cells[i]) for i in places)} could each "
                f"be the {name}; name only one of them {name!r}"
            )
    columns = {name: places[0] for name, places in found.items()}
    return Header(
        line_number, separator, cells, columns, {n: _split(cells[i])[1] for n, i in columns.items()}
    )


def _candidates(cells: Sequence[str], names: Headings) -> dict[str, list[int]]:
    headings, found = [_split(cell) for cell in cells], {}
    for name, others in names.items():
        own = name.replace("_", "")
        # Frames are of no use, but a column of them is still found, so that the error can name it.
        # ELAN gives each time in several units. Other such pairs may be one time's minutes and seconds.
        ranks = {
            index: (unit.startswith("frame"), heading != own, unit != "ss.msec", unit != "hh:mm:ss.ms")
            for index, (heading, unit) in enumerate(headings)
            if heading == own or heading in others
        }
        if ranks:
            best = min(ranks.values())
            found[name] = [index for index, rank in ranks.items() if rank == best]
    return found


def _split(cell: str) -> tuple[str, str]:
    """A heading's letters and digits, and its unit."""
    words = _CAMEL_UNIT.sub(" ", unicodedata.normalize("NFKC", cell[:100]))
    heading = " ".join(words.casefold().split())
    unit = ""
    if match := _UNIT.fullmatch(heading):
        heading, unit = match[1], match[2] or match[3]
    return "".join(filter(str.isalnum, heading)), unit


def read_rows(text: str, path: PathLike, header: Header) -> list[Row]:
    """The found columns of each row under the header. Empty rows and repeats of the header are left out."""
    body = "".join(text.split("\n", header.line)[header.line :])
    try:
        lines = list(_lines(body, path, header, csv.QUOTE_MINIMAL))
    except InputError:
        if header.separator != "\t":
            raise
        # Most programs that write TSV never quote, so a quotation mark is part of the text.
        lines = list(_lines(body, path, header, csv.QUOTE_NONE))
    rows, headings = [], [cell.strip().casefold() for cell in header.cells]
    for where, cells in lines:
        if not any(cells) or [cell.casefold() for cell in cells] == headings:
            continue
        if cells[0].startswith("# ") and not any(cells[1:]):
            continue
        if any(cells[len(headings) :]):
            raise InputError(
                f"{where}: {len(cells)} cells, but the header has {len(headings)}; "
                f"a cell that holds {header.separator!r} needs double quotes"
            )
        row = {name: cells[index] if index < len(cells) else "" for name, index in header.columns.items()}
        if any(row.values()):
            rows.append(Row(where, row))
    return rows


def _lines(body: str, path: PathLike, header: Header, quoting: int) -> Iterator[tuple[str, list[str]]]:
    separator = re.escape(header.separator)
    # The strict reader refuses spaces after a closing quote, which change nothing.
    body = re.sub(rf'(?<=[^"{separator}\s]") +(?={separator}|$)', "", body, flags=re.MULTILINE)
    lines = body.split("\n")
    reader = csv.reader(
        io.StringIO(body),
        delimiter=header.separator,
        quoting=quoting,  # type: ignore[arg-type]
        skipinitialspace=True,
        strict=True,
    )
    while True:
        first = reader.line_num
        where = f"{path}, line {header.line + first + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise InputError(
                f"{where}: a cell's quotes do not pair up, or it is too long ({error}); write a \" in a "
                'quoted cell as ""'
            ) from None
        if _has_stray_quotes(cells, lines[first : reader.line_num], header):
            raise InputError(f"{where}: a quote is not closed, so one cell takes in the cells after it")
        yield where, [cell.strip() for cell in cells]


def _has_stray_quotes(cells: Sequence[str], lines: Sequence[str], header: Header) -> bool:
    """Whether `lines`, which quotes made into one row of `cells`, are whole rows without them."""
    if not any(header.separator in cell for cell in cells):
        return False
    first, *later = (line.split(header.separator) for line in lines)
    if not later:
        return header.separator == "\t" and len(cells) < len(first) == len(header.cells)
    columns = header.columns
    times = [columns[name] for name in ("start", "end") if name in columns]
    times = times or [columns[name] for name in ("duration",) if name in columns]
    if not times and header.separator != "\t":  # nothing tells a row from a cell's next line
        return False
    last = max(columns.get("video", 0), columns.get("query", 0), *times)
    return len(first) > last and any(
        len(row) > last and not any(re.match(r"\s*[^\W\d]", row[index]) for index in times) for row in later
    )


def text_cell(row: Row, name: str) -> str:
    """A cell that must be filled, with what its author typed."""
    if not (cell := row.cells[name]):
        raise InputError(
            f"{row.where}: the {name} is empty; fill it in on every row, and remove notes and totals"
        )
    if cell in _DITTO:
        raise InputError(f"{row.where}: the {name} is a ditto mark; write it out on every row")
    if _ERROR_CELL.fullmatch(cell):
        raise InputError(
            f"{row.where}: the {name} is {brief(cell)}: a spreadsheet took it for a formula or a number; "
            "format the column as text, and type it again"
        )
    return cell
