"""All that is wrong with a data set's features and words, where loading them stops at the first fault."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence

from tqdm import tqdm

from vtgfast.data.features.arrays import Features, Source
from vtgfast.data.features.rates import Timing, stated_rate
from vtgfast.data.features.streams import Streams
from vtgfast.data.features.videos import open_features, stored_duration
from vtgfast.data.labels.query import Query, first_of_each_video
from vtgfast.data.text.glove import read_glove
from vtgfast.data.text.interface import kind_of
from vtgfast.data.text.tokens import TokenFiles
from vtgfast.data.text.words import words_of
from vtgfast.utils.errors import FeatureError
from vtgfast.utils.paths import PathLike

TITLES = {
    "missing_features": "videos with no features",
    "ambiguous_videos": "videos whose name is ambiguous",
    "empty_features": "videos with empty features",
    "non_finite_features": "videos whose features hold NaN or infinity",
    "unreadable_features": "videos whose features cannot be read",
    "mismatched_features": "videos whose features have another shape, or streams of other lengths",
    "wrong_rate": "videos whose frames do not fit their duration",
    "text_missing_features": "queries with no features",
    "text_ambiguous_features": "queries that share their features with another sentence",
    "text_empty_features": "queries with empty features",
    "text_non_finite_features": "queries whose features hold NaN or infinity",
    "text_unreadable_features": "queries whose features cannot be read",
    "text_mismatched_features": "queries whose features have another shape",
    "words_without_vector": "words without a vector",
    "queries_without_words": "queries none of whose words has a vector",
}

_Finding = tuple[str, str]  # a kind, and a message


@dataclasses.dataclass(frozen=True)
class Survey:
    faults: dict[str, list[str]]  # for each kind of `TITLES` that was found, a message for each case
    durations: dict[str, float]  # of the videos, by their features, where that can be told
    fps: float | None


def survey(
    queries: Sequence[Query],
    features: Features | Sequence[Features] = (),
    text: PathLike | None = None,
    fps: float | None = None,
) -> Survey:
    """Read everything that training would. Only a wrong argument, or a broken GloVe file, is an error."""
    sources = open_features(features, layered=True)
    fps = stated_rate(fps, sources)
    lengths: dict[str, int] = {}
    found = list(_survey_videos(queries, sources, lengths)) if sources else []
    if timing := Timing(queries, lengths):
        fps = fps or timing.inferred_rate()
        found += [("wrong_rate", f"{misfit}, at {fps:.4g} a second") for misfit in timing.misfits(fps)]
    if text is not None and (kind := kind_of(os.fspath(text))) != "encoder":
        found += (_survey_words if kind == "words" else _survey_tokens)(queries, text)
    faults = defaultdict(list)
    for fault, message in found:
        faults[fault].append(message)
    durations = {vid: stored_duration(sources, vid) or n / fps for vid, n in lengths.items()} if fps else {}
    return Survey({fault: faults[fault] for fault in TITLES if fault in faults}, durations, fps)


def _survey_videos(
    queries: Sequence[Query], sources: list[Source], lengths: dict[str, int]
) -> Iterator[_Finding]:
    """The faults of each video's features. Its number of frames goes into `lengths`."""
    streams = Streams(sources, None)
    for query in tqdm(first_of_each_video(queries), "checking features", leave=False, disable=None, delay=1):
        try:
            with streams.open(query.vid) as video:
                lengths[query.vid] = video.length
                for _ in video.checked_chunks():
                    pass
        except FeatureError as error:
            kind = "ambiguous_videos" if error.fault == "ambiguous" else f"{error.fault}_features"
            yield kind, f"{query.where}: {error}"


def _survey_tokens(queries: Sequence[Query], source: PathLike) -> Iterator[_Finding]:
    files = TokenFiles(source, 0)
    for query in tqdm(queries, "checking text features", leave=False, disable=None, delay=1):
        try:
            files.read(query)
        except FeatureError as error:
            yield f"text_{error.fault}_features", f"{query.where}: {error}"


def _survey_words(queries: Sequence[Query], glove: PathLike) -> Iterator[_Finding]:
    sentences = [words_of(query) for query in queries]
    known = read_glove(glove, {word for words in sentences for word in words})[0].keys()
    places = defaultdict(list)
    for query, words in zip(queries, sentences, strict=True):
        if known.isdisjoint(words):
            yield "queries_without_words", f"{query.where}: {query.text!r}"
        for word in dict.fromkeys(words):
            if word not in known:
                places[word].append(query.where)
    for word, where in sorted(places.items(), key=lambda item: -len(item[1])):
        more = f" and {len(where) - 1:,} more" if len(where) > 1 else ""
        yield "words_without_vector", f"{word!r} in {where[0]}{more}"
