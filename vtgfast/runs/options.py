"""Nested dataclasses of options as dotted keys, and each key's value as TOML has it."""

import contextlib
import dataclasses
import json
import os
import types
import typing
from collections.abc import Container, Iterator, Mapping
from pathlib import PurePath
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import numpy as np

from vtgfast.utils import limits
from vtgfast.utils.bounds import MAX_FLOAT, MAX_INT
from vtgfast.utils.errors import InputError
from vtgfast.utils.phrases import brief

T = TypeVar("T")

_NONE = {"none": True}  # TOML has no null
_TYPE_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    type(None): "{none=true}",
}
_LIMIT_NAMES = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}


def walk(options: Any, prefix: str = "", *, tables: bool = False) -> Iterator[tuple[str, Any, Any]]:
    """The dotted key, value and type of every field of a dataclass instance, and of those inside it.

    With `tables`, also of each nested dataclass that may be set as a whole, as an optional one may.
    """
    hints = typing.get_type_hints(type(options), include_extras=True)
    for field in (field for field in dataclasses.fields(options) if field.init):
        value, kind = getattr(options, field.name), hints[field.name]
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        nested = dataclasses.is_dataclass(value) and (
            dataclasses.is_dataclass(kind) or dataclasses.is_dataclass(default)
        )
        if nested:
            yield from walk(value, f"{prefix}{field.name}.", tables=tables)
        if not nested or (tables and not dataclasses.is_dataclass(kind)):
            yield prefix + field.name, value, kind


def flatten(
    table: Mapping[str, Any], leaves: Container[str] = (), prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """The dotted keys of nested tables, with their values. The value of one of the `leaves` stays whole."""
    if prefix.count(".") > limits.NESTING:
        raise InputError(f"the tables are nested too deeply; the limit is {limits.NESTING} levels")
    for name, value in table.items():
        if isinstance(value, Mapping) and value != _NONE and prefix + name not in leaves:
            yield from flatten(value, leaves, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def nest(values: Mapping[str, Any]) -> dict[str, Any]:
    """Nested tables, from dotted keys."""
    root: dict[str, Any] = {}
    for key, value in values.items():
        table, (*path, name) = root, key.split(".")
        for part in path:
            table = table.setdefault(part, {})
        table[name] = value
    return root


def replace(options: T, values: Mapping[str, Any], prefix: str = "") -> T:
    """A copy of `options` with the `values` of some dotted keys."""
    changes = {}
    for name in (field.name for field in dataclasses.fields(options)):  # type: ignore[arg-type]
        if prefix + name in values:
            changes[name] = values[prefix + name]
        elif any(key.startswith(f"{prefix}{name}.") for key in values):
            changes[name] = replace(getattr(options, name), values, f"{prefix}{name}.")
    return dataclasses.replace(options, **changes)  # type: ignore[type-var]


def require_same_classes(given: Any, defaults: Any, prefix: str = "") -> None:
    """A file records no class, so a nested table of another class than its default's would lose it."""
    for name in (field.name for field in dataclasses.fields(defaults)):
        ours, theirs = getattr(given, name, None), getattr(defaults, name, None)
        if dataclasses.is_dataclass(ours) and dataclasses.is_dataclass(theirs):
            if not isinstance(theirs, type(ours)):
                raise InputError(
                    f"recipe: {prefix}{name} is a {type(ours).__name__}, but a run would read it back as its "
                    f"default's class, {type(theirs).__name__}"
                )
            require_same_classes(
                theirs if type(ours) is not type(theirs) else ours, theirs, f"{prefix}{name}."
            )


def encode(value: Any, where: str) -> Any:
    """`value` in the types that both TOML and JSON have."""
    try:
        plain = _swap(msgspec.to_builtins(value, enc_hook=_to_builtin, str_keys=True), None, _NONE)
        json.dumps(plain, ensure_ascii=False).encode()  # fails on text that is not Unicode
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{where} has a value that a recipe file cannot hold ({error})") from None
    return plain


def decode(value: Any, kind: Any, where: str) -> Any:
    """The `kind` of value that `encode` gave `value` for. Any other is refused."""
    try:
        return _convert(_swap(value, _NONE, None), kind)
    except msgspec.ValidationError as error:
        wanted = "below 2^63" if str(MAX_INT) in str(error) else _describe(kind)
        raise InputError(f"{where} must be {wanted}, not {brief(value)}") from None
    except TypeError as error:
        raise InputError(f"{where} has a type that a recipe cannot hold: {error}") from None


def _convert(value: Any, kind: Any) -> Any:
    """msgspec takes no union of two kinds of list or of text, and no `Literal` of floats."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        for one in arguments[:-1]:
            with contextlib.suppress(msgspec.ValidationError):
                return _convert(value, one)
        return _convert(value, arguments[-1])
    if origin is Literal and any(isinstance(one, float) for one in arguments):
        if value not in arguments:
            raise msgspec.ValidationError
        return value
    if origin is tuple and len(arguments) == 1:  # as people write a tuple of any length
        kind = types.GenericAlias(tuple, (*arguments, ...))
    return msgspec.convert(value, kind, str_keys=True, dec_hook=_to_path)


def _swap(value: Any, old: Any, new: Any) -> Any:
    if value == old:
        return new
    if isinstance(value, dict):
        return {key: _swap(item, old, new) for key, item in value.items()}
    return [_swap(item, old, new) for item in value] if isinstance(value, list | tuple) else value


def _to_builtin(value: Any) -> Any:
    if isinstance(value, str):  # of a subclass
        return str.__str__(value)
    return value.item() if isinstance(value, np.generic) else os.fspath(value)


def _to_path(kind: type, value: Any) -> Any:
    return kind(value) if issubclass(kind, PurePath) else value


def _describe(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        bounds = ((word, getattr(arguments[1], name, None)) for name, word in _LIMIT_NAMES.items())
        said = [f"{word} {bound}" for word, bound in bounds if bound not in (None, MAX_INT, MAX_FLOAT)]
        return f"{_describe(arguments[0])}, {' and '.join(said)}".removesuffix(", ")
    if origin is Literal:
        return f"one of {', '.join(map(str, arguments))}"
    if origin in (typing.Union, types.UnionType):
        return ", or ".join(map(_describe, arguments))
    if origin is list or ... in arguments:
        return f"a list with each {_describe(arguments[0])}"
    if origin is tuple and len(set(arguments)) == 1:
        return f"a list of {len(arguments)}, each {_describe(arguments[0])}"
    return _TYPE_NAMES.get(kind, str(kind))
