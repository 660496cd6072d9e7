"""What vtgfast stored, as it is read back: the format's version, and each record's fields."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from vtgfast.utils.errors import InputError
from vtgfast.utils.phrases import brief

T = TypeVar("T")


class DamagedError(InputError):
    """A file is not as it was written."""


def require_version(place: object, record: Mapping[str, Any], key: str, newest: int) -> None:
    """Refuse a `record` whose format version, under `key`, is not from 1 to `newest`."""
    version = record.get(key)
    if type(version) is not int or version < 1:
        raise DamagedError(f"{place}: the file is damaged ({key!r} is {brief(version)})")
    if version > newest:
        raise InputError(
            f"{place}: it has format {version}, but this vtgfast reads format {newest}; upgrade vtgfast"
        )


def parse_record(kind: type[T], record: Any, place: object) -> T:
    """`record` as the dataclass `kind`. Unknown keys are ignored, so a version may gain some."""
    try:
        return msgspec.convert(record, kind)
    except msgspec.ValidationError as error:
        found = re.search(r"`\$\.(\w+)", str(error)) or re.search(r"field `(\w+)", str(error))
        field = f"{found[1]!r} is {brief(record.get(found[1]))}, so " if found else ""
        raise DamagedError(f"{place}: {field}the file is damaged ({error})") from None
