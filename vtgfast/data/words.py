"""Sentences as word vectors."""

import dataclasses
import logging
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from vtgfast.data.errors import InputError, brief, some
from vtgfast.data.files import PathLike, read_lines
from vtgfast.data.limits import QUERY_CHARACTERS, QUERY_WORDS
from vtgfast.data.queries import Query

log = logging.getLogger(__name__)

DRAWN_WIDTH = 300
PADDING = "."
MAX_WIDTH = 20_000


@dataclasses.dataclass(frozen=True)
class TextOptions:
    """A recipe's [text] table."""

    max_words: int = dataclasses.field(default=64, metadata={"min": 1})
    unknown: Literal["drop", "draw"] = "drop"
    punctuation: Literal["space", "delete"] = "space"
    pad: bool = False


def tokenize(text: str, punctuation: str = "space") -> list[str]:
    """Lower-case words. Punctuation counts as a space; with "delete" a comma does, and the rest goes."""

    def other(c: str) -> str:
        return "" if punctuation == "delete" and c != "," and not c.isspace() else " "

    kept = (c if unicodedata.category(c)[0] in "LMN" else other(c) for c in _fold(text).lower())
    return "".join(kept).split()


def words_of(query: Query, punctuation: str = "space") -> list[str]:
    if len(query.text) > QUERY_CHARACTERS or len(words := tokenize(query.text, punctuation)) > QUERY_WORDS:
        raise InputError(
            f"{query.where}: a query may have {QUERY_WORDS:,} words and {QUERY_CHARACTERS:,} characters"
        )
    return words


def _fold(text: str) -> str:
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
        if not parts or (width and _fold(parts[0]) not in remaining):
            continue
        word, values = _fold(parts[0]), line.split()[1:]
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


class Vocabulary:
    """Words and their frozen vectors, [words, width]. Unless `from_glove`, all of them are random draws."""

    def __init__(
        self, words: Sequence[str], vectors: np.ndarray, from_glove: bool, options: TextOptions | None = None
    ) -> None:
        self.options = options or TextOptions()
        self.words, self.vectors, self.from_glove = list(words), vectors, from_glove
        self._rows = {word: row for row, word in enumerate(words)}

    @property
    def width(self) -> int:
        return self.vectors.shape[1]

    @classmethod
    def build(
        cls, train: Sequence[Query], val: Sequence[Query], glove: PathLike | None, options: TextOptions
    ) -> "Vocabulary":
        """Every word that has a vector. Only training words can be given a drawn one."""
        trained, padding = _words(train, options), {PADDING} if options.pad else set()
        found: dict[str, np.ndarray] = {}
        width = DRAWN_WIDTH
        if glove is None:
            log.warning("no --text: each word gets a random vector, so words unseen in training mean nothing")
        else:
            found, width = read_glove(glove, trained | _words(val, options) | padding)
            if not trained & found.keys():
                raise InputError(f"{glove}: none of the training queries' words has a vector here")
        if glove is None or options.unknown == "draw":
            found |= {word: _draw(word, width) for word in trained - found.keys()}
        if not found:
            raise InputError(f"{train[0].where}: none of the training queries has a word")
        found |= {word: _draw(word, width) for word in padding - found.keys()}
        words = sorted(found)
        return cls(words, np.stack([found[word] for word in words]), glove is not None, options)

    def extended(self, queries: Sequence[Query], glove: PathLike) -> "Vocabulary":
        """This vocabulary, and the new words of `queries` that `glove` has."""
        if not self.from_glove:
            raise InputError(f"{glove}: the run was trained without --text, so it cannot use these vectors")
        found, width = read_glove(glove, _words(queries, self.options))
        if width != self.width:
            raise InputError(f"{glove}: the vectors are {width} wide, but the run's are {self.width} wide")
        known = [word for word in found if word in self._rows]
        same = sum(np.allclose(found[word], self.vectors[self._rows[word]], atol=1e-3) for word in known)
        if 2 * same < len(known):
            raise InputError(f"{glove}: these are not the word vectors that the run was trained with")
        new = sorted(found.keys() - self._rows.keys())
        return Vocabulary(
            self.words + new, np.vstack([self.vectors, *(found[w] for w in new)]), True, self.options
        )

    def sentences(self, queries: Sequence[Query], max_words: int) -> "_Lookup":
        rows = self.encode(queries, max_words)
        if self.options.pad:
            rows = [
                np.pad(row, (0, max_words - len(row)), constant_values=self._rows[PADDING]) for row in rows
            ]
        return _Lookup(self.vectors, rows)

    def encode(self, queries: Sequence[Query], max_words: int) -> list[np.ndarray]:
        """Each query's rows of `vectors`. What is lost on the way is reported."""
        sentences = [words_of(query, self.options.punctuation) for query in queries]
        rows = [[self._rows[word] for word in words if word in self._rows] for words in sentences]
        dropped = Counter(word for words in sentences for word in words if word not in self._rows)
        if dropped:
            log.warning(
                "words with no vector are dropped: %s", some((w for w, _ in dropped.most_common()), 10)
            )
        if empty := [query for query, row in zip(queries, rows, strict=True) if not row]:
            log.warning("queries with no known word: %d (first: %s)", len(empty), empty[0].where)
        if long := [query for query, row in zip(queries, rows, strict=True) if len(row) > max_words]:
            log.warning("queries cut to %d words: %d (first: %s)", max_words, len(long), long[0].where)
        return [np.array(row[:max_words], dtype=np.int64) for row in rows]


@dataclasses.dataclass(frozen=True)
class _Lookup:
    vectors: np.ndarray
    rows: list[np.ndarray]

    def __getitem__(self, query: int) -> np.ndarray:
        return self.vectors[self.rows[query]]


def _words(queries: Sequence[Query], options: TextOptions) -> set[str]:
    return {word for query in queries for word in words_of(query, options.punctuation)}


def _draw(word: str, width: int) -> np.ndarray:
    return np.random.default_rng(zlib.crc32(word.encode())).uniform(-3, 3, width).astype(np.float32)
