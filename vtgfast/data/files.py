"""Text and JSON files, however they were saved; and writes that leave no half file."""

import codecs
import contextlib
import io
import json
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vtgfast.data.errors import InputError, brief

PathLike = str | os.PathLike[str]

# Latin text in Windows-1252 is next to never valid UTF-8, so each stray byte can be read as the former.
_WINDOWS_1252 = "vtgfast.windows-1252"
_SPACE = re.compile(r"[\s\ufeff]*")


def _as_windows_1252(error: Any) -> tuple[str, int]:
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error(_WINDOWS_1252, _as_windows_1252)


def read_lines(path: PathLike) -> Iterator[str]:
    """The lines of a file in UTF-8, UTF-16 or Windows-1252, with any line ending."""
    try:
        with open(path, "rb") as raw:
            yield from io.TextIOWrapper(raw, _encoding(raw.peek(2)[:2]), _WINDOWS_1252)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" in head:
        return "utf-16-be" if head[0] == 0 else "utf-16-le"
    return "utf-8-sig"


def read_records(path: PathLike) -> list[tuple[str, dict[str, Any]]]:
    """Each JSON object in a file, after its place for messages: one object, one a line, or a list."""
    text = "".join(read_lines(path))
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    records: list[tuple[str, Any]] = []
    line, counted, end = 1, 0, 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        where = f"{path}, line {line}"
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            place = f"line {error.lineno}, column {error.colno}"
            raise InputError(f"{where}: not valid JSON ({_cause(error)}: {place})") from None
        except RecursionError:
            raise InputError(f"{where}: the JSON is nested too deeply") from None
        except ValueError as error:
            raise InputError(f"{where}: {error}") from None
        if isinstance(value, list):
            records += [(f"{where}, item {index}", item) for index, item in enumerate(value, 1)]
        else:
            records.append((where, value))
    for where, record in records:
        if not isinstance(record, dict):
            raise InputError(f"{where}: expected a JSON object, not {brief(record)}")
    if not records:
        raise InputError(f"{path}: the file is empty")
    return records


def _cause(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip()[-1:], error.doc[error.pos : error.pos + 3]
    if before == "," and after.startswith(("}", "]")):
        return "it allows no comma after the last item"
    if after.startswith(("//", "/*", "#")):
        return "it allows no comments"
    return "remove the code fence" if after == "```" else error.msg


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if record.setdefault(key, value) is not value and record[key] != value:
            raise ValueError(f"the key {key!r} appears twice, with different values")
    return record


def field(record: Any, key: str, kind: type | tuple[type, ...], where: str) -> Any:
    """A required field of a JSON object."""
    if not isinstance(record, dict):
        raise InputError(f"{where}: expected a JSON object, not {brief(record)}")
    value = record.get(key)
    if value is None:
        raise InputError(f"{where}: {key!r} is missing; the fields are {brief(list(record))}")
    if not isinstance(value, kind) or isinstance(value, bool):
        names = {str: "text", int: "a whole number", list: "a list", dict: "an object"}
        wanted = " or ".join(names[one] for one in (kind if isinstance(kind, tuple) else (kind,)))
        raise InputError(f"{where}: {key!r} must be {wanted}, not {brief(value)}")
    return value


def number(value: Any, what: str, where: str) -> float:
    """A finite number, which may be in quotes."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and math.isfinite(result := float(value)):
            return result
    raise InputError(f"{where}: {what} must be a finite number, not {brief(value)}")


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` once it is whole."""
    path = Path(path)
    if path.exists() and not path.is_file():  # a pipe or /dev/stdout must not be replaced
        yield path
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_records(path: PathLike, records: list[dict[str, Any]]) -> None:
    with replacing(path) as partial:
        partial.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
