"""The compiled module, where the install has one."""

import functools
import importlib
from types import ModuleType


@functools.cache
def _load() -> ModuleType | str:
    try:
        return importlib.import_module("vtgfast._C")
    except ImportError as error:
        return f"vtgfast's compiled module did not load ({error}); reinstall it with a C++ compiler present"


def why_missing() -> str | None:
    loaded = _load()
    return loaded if isinstance(loaded, str) else None


def module() -> ModuleType:
    loaded = _load()
    if isinstance(loaded, str):
        raise RuntimeError(loaded)
    return loaded
