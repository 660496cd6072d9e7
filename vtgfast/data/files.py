"""Text and JSON files, however they were saved; and writes that leave no half file."""

import codecs
import contextlib
import io
import json
import math
import os
import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from vtgfast.data import limits
from vtgfast.data.errors import InputError, brief

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike] | None
Record = tuple[str, dict[str, Any]]  # a JSON object, after its place for messages
PARTIAL_FILES = ".*.partial"  # what `replacing` leaves behind if its process is killed

# Latin text in Windows-1252 is next to never valid UTF-8, so each stray byte can be read as the former.
_WINDOWS_1252 = "vtgfast.windows-1252"
_SPACE = re.compile(r"[\s\ufeff]*")
_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"')
_BRACKETS_ALONE = bytes.maketrans(b"{}", b"[]"), bytes(set(range(256)) - set(b"[]{}"))
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive; save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "a workbook; save it as CSV",
    b"\x1f\x8b": "compressed; unpack it",
    b"{\\rtf": "rich text; save it as plain text",
}


def _as_windows_1252(error: Any) -> tuple[str, int]:
    stray = error.object[error.start : error.start + 4]
    # No Latin word has four such letters in a row; Cyrillic and East Asian ones do.
    if error.encoding != "utf-8" or (len(stray) == 4 and min(stray) >= 0x80 and len(set(stray)) > 2):
        raise error
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error(_WINDOWS_1252, _as_windows_1252)


def each_path(paths: PathLike | Iterable[PathLike] | None) -> list[str]:
    return [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths or ())]


def read_lines(path: PathLike) -> Iterator[str]:
    """The lines of a file in UTF-8, UTF-16 or Windows-1252, with any line ending."""
    try:
        with open(path, "rb") as raw:
            head = raw.peek(8)
            for magic, what in _NOT_TEXT.items():
                if head.startswith(magic):
                    raise InputError(f"{path}: the file is {what}")
            with io.TextIOWrapper(raw, _encoding(head[:4]), _WINDOWS_1252) as file:
                for count, line in enumerate(iter(lambda: file.readline(limits.LINE_CHARACTERS + 1), ""), 1):
                    if len(line) > limits.LINE_CHARACTERS:
                        raise InputError(
                            f"{path}, line {count}: over the limit of {limits.LINE_CHARACTERS:,} characters"
                        )
                    yield line
    except UnicodeError:
        raise InputError(
            f"{path}: not whole text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8"
        ) from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" in head[:2]:
        return "utf-16-be" if head[0] == 0 else "utf-16-le"
    return "utf-8-sig"


def read_text(path: PathLike) -> str:
    """A whole file that is not blank, with "\\n" between its lines."""
    whole, too_large = io.StringIO(), f"{path}: over the limit of {limits.FILE_BYTES:,} bytes"
    if os.path.isfile(path) and os.path.getsize(path) > limits.FILE_BYTES:
        raise InputError(too_large)
    for line in read_lines(path):
        whole.write(line)
        if whole.tell() > limits.FILE_BYTES:  # a pipe has no size to ask for
            raise InputError(too_large)
    text = whole.getvalue().replace("\n\ufeff", "\n")  # files that were joined keep their marks
    if _SPACE.fullmatch(text):
        raise InputError(f"{path}: the file is empty")
    if (nul := text.find("\0")) >= 0:
        line_number = text.count("\n", 0, nul) + 1
        raise InputError(f"{path}, line {line_number}: a NUL character; the file is damaged, or is not text")
    return text


def read_records(path: PathLike) -> list[Record]:
    return parse_records(read_text(path), path)


def parse_records(text: str, path: PathLike) -> list[Record]:
    """Each JSON object in a file's text: one object, one a line, or a list."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    records: list[tuple[str, Any]] = []
    line, counted, end = 1, 0, 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        where = f"{path}, line {line}"
        try:
            value, end = decoder.raw_decode(text, start)
            too_deep = _too_deep(text[start:end])
        except json.JSONDecodeError as error:
            place = f"line {error.lineno}, column {error.colno}"
            raise InputError(f"{where}: not valid JSON ({_cause(error)}: {place})") from None
        except RecursionError:
            too_deep = True
        except ValueError as error:
            raise InputError(f"{where}: {error}") from None
        if too_deep:
            raise InputError(f"{where}: the JSON is nested too deeply; the limit is {limits.NESTING} levels")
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


def _too_deep(valid_json: str) -> bool:
    if valid_json.count("[") + valid_json.count("{") <= limits.NESTING:
        return False
    brackets = _STRING.sub("", valid_json).encode().translate(*_BRACKETS_ALONE)
    for _ in range(limits.NESTING):
        brackets = brackets.replace(b"[]", b"")  # the innermost level
    return bool(brackets)


def _cause(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip()[-1:], error.doc[error.pos : error.pos + 3]
    if (before == "," and after.startswith(("}", "]"))) or "trailing comma" in error.msg:
        return "it allows no comma after the last item"
    if after.startswith(("//", "/*", "#")):
        return "it allows no comments"
    if after.startswith(("'", "\u201c", "\u201d", "\u201e")):
        return 'text needs straight double quotes, "'
    if not after.strip():
        return "the file ends too soon"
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
    try:
        if not isinstance(value, bool) and math.isfinite(result := float(value)):
            return result
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"{where}: {what} must be a finite number, not {brief(value)}")


def numbers(values: Sequence[Any], what: str, where: str) -> tuple[float, ...]:
    """`number` of each, with no Python call for each unless one is wrong."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        result = tuple(map(float, values))
        if math.isfinite(sum(result)) and bool not in map(type, values):
            return result
    return tuple(number(value, what, where) for value in values)


def require_writable(out: PathLike, *inputs: Paths) -> None:
    """Before any work: `out` is no folder, and none of the `inputs`, which may end in ::KEY."""
    if os.path.isdir(out):
        raise InputError(f"{out}: --out must be a file, and this is a folder")
    for given in (path for paths in inputs for path in each_path(paths)):
        for path in {given, given.partition("::")[0]}:
            if os.path.isfile(out) and os.path.isfile(path) and os.path.samefile(out, path):
                raise InputError(f"{out}: --out would overwrite a file that is being read")


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` once it is whole and on the disk."""
    path = Path(path)
    if path.exists() and not path.is_file():  # a pipe or /dev/stdout must not be replaced
        yield path
        return
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name[:48]}.{secrets.token_hex(4)}.partial")
    try:
        yield partial
        _flush(partial, os.O_RDWR)
        partial.replace(target)
    except OSError as error:
        if error.errno and str(error.filename or partial) == str(partial):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    sync_folder(target.parent)


def sync_folder(folder: Path) -> None:
    """Put its names on the disk, where the system can."""
    with contextlib.suppress(OSError):
        _flush(folder, os.O_RDONLY)


def _flush(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_records(path: PathLike, records: list[dict[str, Any]]) -> None:
    with replacing(path) as partial:
        partial.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
