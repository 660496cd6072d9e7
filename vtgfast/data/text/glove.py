"""Text files of word vectors."""

import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from vtgfast.utils.errors import InputError
from vtgfast.utils.paths import PathLike
from vtgfast.utils.phrases import brief
from vtgfast.utils.text import read_lines

MAX_WIDTH = 20_000


def fold(text: str) -> str:
    """The one spelling in which words are looked up."""
    return text if text.isascii() else unicodedata.normalize("NFKC", text)


def read_glove(path: PathLike, wanted: Iterable[str]) -> tuple[dict[str, np.ndarray], int]:
    """The vectors that a GloVe text file has for the `wanted` words, and their width."""
    if Path(path).is_dir():
        raise InputError(f"{path}: expected a GloVe text file, not a folder")
    if Path(path).suffix.lower() in (".zip", ".gz", ".bz2", ".bin"):
        raise InputError(f"{path}: expected a GloVe text file; unpack it, or save the vectors as text")
    remaining, found, width = set(wanted), {}, 0
    for number, line in enumerate(read_lines(path), 1):
        parts = line.split(None, 1)
        if not parts or (width and fold(parts[0]) not in remaining):
            continue
        word, values = fold(parts[0]), line.split()[1:]
        if not width and re.fullmatch(r"\s*\d+\s+\d+\s*", line):  # word2vec's header
            continue
        if width and len(values) > width and _vector(values[:1]) is None:  # an entry with a space in it
            continue
        if len(values) > MAX_WIDTH:
            raise InputError(f"{path}, line {number}: {len(values):,} numbers; the limit is {MAX_WIDTH:,}")
        vector = _vector(values)
        if vector is None or not values or len(values) != (width or len(values)):
            expected = f"a word and {width or 'its'} finite numbers, with spaces between"
            raise InputError(f"{path}, line {number}: expected {expected}, not {brief(line.strip())}")
        width = len(values)
        if word in remaining:
            found[word] = vector
            remaining.remove(word)
        if not remaining:
            break
    if not width:
        raise InputError(f"{path}: the file has no word vectors")
    return found, width


def _vector(values: list[str]) -> np.ndarray | None:
    try:
        with np.errstate(over="ignore"):
            vector = np.array(values, dtype=np.float32)
    except ValueError:
        return None
    return vector if np.isfinite(vector).all() else None
