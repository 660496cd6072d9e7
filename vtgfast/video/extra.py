"""The packages of the `video` extra. Whatever imports one of them at the top is itself imported late."""

import importlib.util

from vtgfast.utils.errors import InputError

_PACKAGES = ("av", "PIL", "transformers")


def require_extra() -> None:
    if missing := [name for name in _PACKAGES if importlib.util.find_spec(name) is None]:
        raise InputError(
            f"videos need the video extra (missing: {', '.join(missing)}); "
            'in a clone of vtgfast, run: pip install ".[video]"'
        )
