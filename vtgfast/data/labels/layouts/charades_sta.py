"""Charades-STA: a line of text for each query, `VIDEO START END##SENTENCE`."""

import re
from collections.abc import Iterator

from vtgfast.data.labels.layouts.label_file import LabelFile
from vtgfast.data.labels.query import Query, read_name, read_sentence
from vtgfast.data.labels.times import Cell, read_times
from vtgfast.utils.errors import InputError
from vtgfast.utils.phrases import brief

_FIRST_LINES = 20
_ENDS_IN_TIMES = re.compile(r"\s[-+.]?\d[\d.,:e+-]*\s+[-+.]?\d[\d.,:e+-]*\s*$")


def fits(source: LabelFile) -> bool:
    heads = (line.partition("##") for line in source.text.lstrip().split("\n", _FIRST_LINES)[:_FIRST_LINES])
    return any(mark and _ENDS_IN_TIMES.search(head[-100:]) for head, mark, _ in heads)


def read(source: LabelFile) -> Iterator[Query]:
    rows, cells = [], []
    for where, line in source.lines():
        head, mark, sentence = line.partition("##")
        if not mark or len(parts := head.rsplit(None, 2)) != 3:
            raise InputError(f"{where}: expected VIDEO START END##SENTENCE, not {brief(line)}")
        rows.append((read_name(parts[0], "the video", where), read_sentence(sentence, where), where))
        cells += [Cell(parts[1], "the start", where), Cell(parts[2], "the end", where)]
    times = read_times(cells) if source.labelled else []
    for index, (vid, sentence, where) in enumerate(rows):
        windows = ((times[2 * index], times[2 * index + 1]),) if times else ()
        yield Query(source.make_id(index), vid, sentence, None, windows, where)
