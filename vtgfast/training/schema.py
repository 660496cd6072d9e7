"""Checks TOML tables against dataclasses.

Numbers are 0 or more, unless a field's metadata gives another `min`; it may also give `max`, `above` and
`below`.
"""

import dataclasses
import math
import types
import typing
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from vtgfast.data.errors import InputError, brief

_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def keys(options: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every dotted key of a dataclass instance, with its value."""
    for field in dataclasses.fields(options):
        value = getattr(options, field.name)
        if dataclasses.is_dataclass(value):
            yield from keys(value, f"{prefix}{field.name}.")
        elif isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, value


def flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def assign(options: Any, path: list[str], value: Any, where: str) -> Any:
    """A copy of `options` with the field at `path` checked and set."""
    name, *rest = path
    if rest:
        return dataclasses.replace(options, **{name: assign(getattr(options, name), rest, value, where)})
    kind = typing.get_type_hints(type(options))[name]
    checked = _convert(value, kind)
    if checked is None:
        raise InputError(f"{where} must be {_describe(kind)}, not {brief(value)}")
    if kind in (int, float):
        limits = next(field.metadata for field in dataclasses.fields(options) if field.name == name)
        if "above" in limits and checked <= limits["above"]:
            raise InputError(f"{where} must be above {limits['above']}, not {value}")
        if checked < limits.get("min", 0):
            raise InputError(f"{where} must be at least {limits.get('min', 0)}, not {value}")
        if checked > limits.get("max", math.inf):
            raise InputError(f"{where} must be at most {limits['max']}, not {value}")
        if checked >= limits.get("below", 2**63):
            raise InputError(f"{where} must be below {limits.get('below', 2**63)}, not {value}")
    return dataclasses.replace(options, **{name: checked})


def _convert(value: Any, kind: Any) -> Any:
    """`value` as a `kind`, or None if it is not one."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        return value if value in arguments else None
    if origin in (typing.Union, types.UnionType):
        return next((found for one in arguments if (found := _convert(value, one)) is not None), None)
    if origin is tuple:
        items = (
            [_convert(item, arguments[0]) for item in value] if isinstance(value, list | tuple) else [None]
        )
        return None if None in items else tuple(items)
    if isinstance(value, bool) != (kind is bool):
        return None
    if kind is float:
        return float(value) if isinstance(value, int | float) and abs(value) < math.inf else None
    return value if isinstance(value, kind) else None


def _describe(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        return f"one of {', '.join(arguments)}"
    if origin is tuple:
        return f"a list with each {_describe(arguments[0])}"
    return ", or ".join(map(_describe, arguments)) if origin else _NAMES[kind]
