"""A swapped part keeps its object, attributes and parameters, and gets a subclass with another `forward`."""

import copyreg
import functools
import inspect
import itertools
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from vtgfast.nn.patching.rule import PatchRule

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
# One class for all parts of a kind, or a compiler would compile each of them anew. A class holds its rule.
_classes: weakref.WeakValueDictionary[tuple[type, int, int], type] = weakref.WeakValueDictionary()


def swap(module: torch.nn.Module, rule: PatchRule, arity: int | None) -> None:
    """From now on, `rule` takes the calls of `module` that have up to `arity` arguments.

    That holds while it has the kinds of layers that it was tried with. With None, it needed no trial.
    """
    module.__class__ = _patched_class(type(module), rule, arity or 1)
    vars(module)["_vtgfast_tried"] = arity and _kinds_of_layers(module)


def is_swapped(module: torch.nn.Module) -> bool:
    return hasattr(type(module), "_vtgfast_rule")


def original_class(module: torch.nn.Module) -> Any:
    return type(module).__base__ if is_swapped(module) else type(module)


def new_part(original: type, rule: PatchRule, arity: int) -> Any:
    """An empty swapped part. Pickled models name this function and the rules' classes, so none may move."""
    return object.__new__(_patched_class(original, rule, arity))


def _patched_class(original: Any, rule: PatchRule, arity: int) -> Any:
    if known := _classes.get((original, id(rule), arity)):
        return known
    names = _positional_names(original.forward)[1 : arity + 1]

    @functools.wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        named = [kwargs[name] for name in names[len(args) : len(args) + len(kwargs)] if name in kwargs]
        understood = len(named) == len(kwargs) and 0 < len(args) + len(named) <= arity
        if tried := getattr(self, "_vtgfast_tried", None):
            understood = understood and tried == _kinds_of_layers(self)
        # What is exported or traced has to run without this package.
        if understood and not (
            torch.compiler.is_exporting() or torch.jit.is_tracing() or rule.objection(self)
        ):
            result = rule.forward(self, *args, *named)
            if result is not NotImplemented:
                return result
        return original.forward(self, *args, **kwargs)

    def reduce(self: Any, protocol: int) -> Any:
        make, arguments, *state = original.__reduce_ex__(self, max(protocol, 2))
        if make is vars(copyreg)["__newobj__"]:
            make, arguments = new_part, (original, rule, arity)
        return make, arguments, *state

    def unswapped(self: Any) -> Any:
        part = object.__new__(original)
        vars(part).update(vars(self))
        return part

    members = {"forward": forward, "__reduce_ex__": reduce, "__prepare_scriptable__": unswapped}
    members |= {"_vtgfast_rule": rule, "__module__": original.__module__}  # by which torch.fx knows a leaf
    made = types.new_class(original.__name__, (original,), exec_body=lambda body: body.update(members))
    _classes[original, id(rule), arity] = made
    return made


def _kinds_of_layers(module: torch.nn.Module) -> str:
    return " ".join([type(layer).__name__ for layer in module.modules()])


def _positional_names(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in itertools.takewhile(lambda p: p.kind in _POSITIONAL, parameters)]
