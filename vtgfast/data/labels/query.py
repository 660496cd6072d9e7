"""What every reader gives, and the fields that they share."""

import dataclasses
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any

from vtgfast.data.labels.ratings import UNTIMED, Ratings
from vtgfast.data.labels.times import seconds
from vtgfast.utils import limits
from vtgfast.utils.errors import InputError
from vtgfast.utils.phrases import brief
from vtgfast.utils.records import field

Window = tuple[float, float]

_CONTROL = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")


@dataclasses.dataclass(frozen=True)
class Query:
    """A sentence about a video, and its true windows in seconds, as the file gives them."""

    qid: int | str
    vid: str
    text: str
    duration: float | None = None
    windows: tuple[Window, ...] = ()
    where: str = dataclasses.field(default="", compare=False)  # file and line, for messages
    domain: str | None = None
    ratings: Ratings | None = None
    # Fields that nothing here uses, which are written out again as they came.
    extra: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not self.where:  # it comes from no file
            object.__setattr__(self, "where", f"query {self.qid}")

    @property
    def has_only_ratings(self) -> bool:
        """Whether it is of a benchmark that rates clips, and has no times."""
        return self.ratings is not None and self.ratings.benchmark in UNTIMED


def first_of_each_video(queries: Iterable[Query]) -> list[Query]:
    firsts: dict[str, Query] = {}
    for query in queries:
        firsts.setdefault(query.vid, query)
    return list(firsts.values())


def read_window(value: Any, where: str) -> Window:
    start, end = pair(value, where)
    return seconds(start, "a window's start", where), seconds(end, "a window's end", where)


def pair(value: Any, where: str) -> list[Any]:
    if not isinstance(value, list) or len(value) != 2:
        raise InputError(f"{where}: a window must be [start, end], as in [[2.5, 9]], not {brief(value)}")
    return value


def read_id(record: dict[str, Any], key: str, where: str) -> int | str:
    value = record.get(key)
    if isinstance(value, float) and value.is_integer():  # as data frames write whole numbers
        return int(value)
    value = field(record, key, (str, int), where)
    return read_name(value, repr(key), where) if isinstance(value, str) else value


def read_name(name: str, what: str, where: str) -> str:
    if not (name := name.strip()):
        raise InputError(f"{where}: {what} is empty")
    if _CONTROL.search(name):
        raise InputError(f"{where}: {what} holds a control character: {brief(name)}")
    return name


def read_sentence(value: Any, where: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{where}: a sentence must be text, not {brief(value)}")
    if len(value) > limits.QUERY_WORDS:
        split_sentence(value, str.split, where)
    return value.strip().replace("\xa0", " ")


def split_sentence(text: str, split: Callable[[str], list[str]], where: str) -> list[str]:
    """Its words, within the limits."""
    if len(text) > limits.QUERY_CHARACTERS or len(words := split(text)) > limits.QUERY_WORDS:
        raise InputError(
            f"{where}: the query is over the limit of {limits.QUERY_WORDS:,} words and "
            f"{limits.QUERY_CHARACTERS:,} characters"
        )
    return words


def wording(text: str) -> str:
    """The same for two typings of one sentence."""
    folded = unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'")
    return " ".join(folded.split()).rstrip(". ")
