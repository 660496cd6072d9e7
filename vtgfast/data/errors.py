"""A user's mistakes, and the words to report them in."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator
from typing import Literal

Fault = Literal["missing", "ambiguous", "empty", "non_finite", "unreadable", "mismatched"]


class InputError(ValueError):
    """A file, recipe or argument is wrong. The message says which, and is all that a command prints."""


class FeatureError(InputError):
    """What is wrong with one video's or query's features."""

    def __init__(self, message: str, fault: Fault = "unreadable") -> None:
        super().__init__(message)
        self.fault = fault


@contextlib.contextmanager
def located(where: object) -> Iterator[None]:
    """Put a place, such as a file and line, before the message of any mistake in the block."""
    try:
        yield
    except FeatureError as error:
        raise FeatureError(f"{where}: {error}", error.fault) from None
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown `name`: the nearest known one, or else all of them."""
    known = list(known)
    nearest = difflib.get_close_matches(name.lower(), known, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(known)}"


def some(items: Iterable[object], limit: int = 5) -> str:
    """The first few items, and how many more there are."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
