"""The compiled module, where the install has one."""

import functools
import importlib
import warnings
from pathlib import Path
from types import ModuleType

_PACKAGE = Path(__file__).parents[1]


@functools.cache
def _load() -> ModuleType | str:
    try:
        loaded = importlib.import_module("vtgfast._C")
    except ModuleNotFoundError:
        return _why_absent()
    except ImportError as error:
        return f"vtgfast's compiled module did not load ({error}); reinstall vtgfast from source here"
    if note := _build_note():
        warnings.warn(f"when vtgfast was built, {note}", RuntimeWarning, stacklevel=2)
    return loaded


def _build_note() -> str | None:
    """What the build lacked, as setup.py left it."""
    path = _PACKAGE / "build_note.txt"
    return path.read_text(encoding="utf-8").strip() if path.exists() else None


def _why_absent() -> str:
    if note := _build_note():
        return f"when vtgfast was built, {note}; mend that and reinstall it with --no-cache-dir"
    if (_PACKAGE.parent / "csrc").is_dir():
        return (
            f"vtgfast was imported from its source in {_PACKAGE.parent}, which is not built for this Python; "
            "run from another folder, or install it with `pip install --editable .`"
        )
    return "vtgfast has no compiled module for this Python; reinstall it with a C++ compiler present"


def why_missing() -> str | None:
    loaded = _load()
    return loaded if isinstance(loaded, str) else None


def module() -> ModuleType:
    loaded = _load()
    if isinstance(loaded, str):
        raise RuntimeError(loaded)
    return loaded
