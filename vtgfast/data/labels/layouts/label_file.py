"""A file of labels, opened once for all the readers to look at."""

import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from vtgfast.data.labels.durations import Durations
from vtgfast.data.labels.query import read_name
from vtgfast.data.labels.ratings import Benchmark
from vtgfast.utils.paths import PathLike
from vtgfast.utils.records import Record, field, parse_records
from vtgfast.utils.text import read_text

# A title such as "[draft] labels" is not JSON. Comments and fences are, so that their message is JSON's.
_JSON = re.compile(
    r"""\s*(?:(?://|#|/\*|```).*\n\s*){0,20}(?:\{\s*(?:["'\u201c}/]|\w+\s*:|$)|\[\s*(?:[\[{\]/]|$))"""
)
_SPLIT = re.compile(r"train(ing)?|val(id(ation)?)?|test(ing)?", re.IGNORECASE)


class LabelFile:
    """Windows are read only if `labelled`, and rated clips for `ratings`, which may be "any"."""

    def __init__(
        self, path: PathLike, labelled: bool, ratings: Benchmark | Literal["any"] | None, durations: Durations
    ) -> None:
        self.path, self.labelled, self.ratings, self.durations = path, labelled, ratings, durations
        self._name = _name_of(path)

    @functools.cached_property
    def text(self) -> str:
        return read_text(self.path)

    @functools.cached_property
    def records(self) -> list[Record]:
        """Empty unless the file is JSON."""
        return parse_records(self.text, self.path) if _JSON.match(self.text) else []

    @property
    def document(self) -> dict[str, Any]:
        """Empty unless the file is one JSON object, and not a line of jsonl."""
        alone = len(self.records) == 1 and not {"qid", "vid", "query"} & self.records[0][1].keys()
        return self.records[0][1] if alone else {}

    def has_videos_with(self, key: str) -> bool:
        return any(isinstance(video, dict) and key in video for video in self.document.values())

    def videos(self) -> Iterator[tuple[str, str, dict[str, Any]]]:
        """The place, id and content of each video in JSON by video."""
        for key in self.document:
            vid = read_name(key, "a video's id", str(self.path))
            yield f"{self.path}, video {vid}", vid, field(self.document, key, dict, str(self.path))

    def lines(self) -> Iterator[tuple[str, str]]:
        """The place and text of each line that is not blank."""
        for count, line in enumerate(self.text.split("\n"), 1):
            if line := line.strip():
                yield f"{self.path}, line {count}", line

    def wants(self, benchmark: Benchmark) -> bool:
        return self.labelled and self.ratings in (benchmark, "any")

    def make_id(self, *position: object) -> str:
        """With the file's name in it, so that it names no other split's query, nor that query's features."""
        return "_".join(map(str, (self._name, *position)))


def _name_of(path: PathLike) -> str:
    """Its stem, after its folder's name if only that tells the split, as in test/labels.csv.

    Other folders are left out, so that moving a data set changes no id.
    """
    stem, folder = Path(path).stem.strip(), Path(os.path.abspath(path)).parent.name
    says_split = any(map(_SPLIT.fullmatch, re.split(r"[\W\d_]+", stem)))
    return f"{folder}_{stem}" if _SPLIT.fullmatch(folder) and not says_split else stem
