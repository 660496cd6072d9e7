"""A synthetic data set, written as the files that a user would bring.

A video is a row of events, each a verb and a noun. A frame is the sum of a random vector for each, one for
the video, and noise. A query names one event, whose place says nothing about its words.
"""

import dataclasses
from pathlib import Path
from typing import Annotated

import numpy as np
from msgspec import Meta

from vtgfast.data.labels.queries import write_queries
from vtgfast.data.labels.query import Query
from vtgfast.data.labels.ratings import CLIP_SECONDS, Benchmark, Ratings
from vtgfast.data.sources import Sources
from vtgfast.utils.bounds import MAX_INT, Count, NonNegativeFloat, PositiveFloat, PositiveInt, TwoOrMore

VERBS = ("opens", "closes", "holds", "drops", "washes", "throws", "carries", "fixes")
NOUNS = ("door", "book", "cup", "towel", "box", "phone", "shoe", "bag", "lamp", "chair", "plate", "broom")
FILLERS = ("a", "person", "then", "slowly", "the", "someone", "again", "there")
EVENTS = 5
QUERIES_PER_VIDEO = 2


@dataclasses.dataclass(frozen=True)
class SyntheticOptions:
    """A recipe's [synthetic] table: the shape of the data that stands in when none is given."""

    videos: TwoOrMore = 1000
    frames: Annotated[int, Meta(ge=4 * EVENTS, le=MAX_INT)] = 48
    feature_size: PositiveInt = 512
    words: TwoOrMore = 8
    word_size: TwoOrMore = 300
    noise: NonNegativeFloat = 2.0
    scale: NonNegativeFloat = 1.0
    fps: PositiveFloat = 1.0
    layers: Count = 0
    tokens: PositiveInt = 1


def write_synthetic(
    folder: Path, options: SyntheticOptions, ratings: Benchmark | None = None, domain: str | None = None
) -> Sources:
    """Write the set, the same every time, with a fifth of its videos for validation.

    With `ratings`, the clips are rated as in that benchmark: high inside the named event.
    """
    rng = np.random.default_rng(0)
    (folder / "features").mkdir(parents=True, exist_ok=True)
    looks = {word: rng.standard_normal(options.feature_size) for word in VERBS + NOUNS}
    train: list[Query] = []
    val: list[Query] = []
    for video in range(options.videos):
        vid, length = f"synthetic{video}", int(rng.integers(options.frames // 2, options.frames + 1))
        sizes = 2 + rng.multinomial(length - 2 * EVENTS, rng.dirichlet(np.full(EVENTS, 4.0)))
        pairs = rng.choice(len(VERBS) * len(NOUNS), EVENTS, replace=False)
        events = [(VERBS[pair // len(NOUNS)], NOUNS[pair % len(NOUNS)]) for pair in pairs]
        frames = np.repeat([looks[verb] + looks[noun] for verb, noun in events], sizes, axis=0)
        frames += rng.standard_normal(options.feature_size) + options.noise * rng.standard_normal(
            frames.shape
        )
        frames = (frames * options.scale / frames.std()).astype(np.float32)
        np.save(folder / "features" / f"{vid}.npy", _spread(frames, options, options.tokens))
        for event in rng.choice(EVENTS, QUERIES_PER_VIDEO, replace=False):
            fillers = rng.choice(FILLERS, rng.integers((options.words - 2) // 2, options.words - 1)).tolist()
            text = " ".join([*fillers[:2], events[event][0], *fillers[2:], events[event][1]])
            window = float(sizes[:event].sum()) / options.fps, float(sizes[: event + 1].sum()) / options.fps
            rated = ratings and _rate(ratings, window, length, options.fps)
            query = Query(f"{vid}_{event}", vid, text, length / options.fps, (window,), "", domain, rated)
            (train if video % 5 else val).append(query)
    write_queries(folder / "train.jsonl", train)
    write_queries(folder / "val.jsonl", val)
    vectors = {word: rng.normal(0, 0.4, options.word_size).round(4) for word in VERBS + NOUNS + FILLERS}
    text_path = folder / ("text" if options.layers else "words.txt")
    if options.layers:
        text_path.mkdir(exist_ok=True)
        for query in train + val:
            words = np.stack([vectors[word] for word in query.text.split()])
            np.save(text_path / f"{query.qid}.npy", _spread(words, options))
    else:
        with text_path.open("w", encoding="utf-8") as file:
            for word, vector in vectors.items():
                print(word, *vector, file=file)
    paths = {name: str(folder / name) for name in ("train.jsonl", "features", "val.jsonl")}
    return Sources(
        paths["train.jsonl"], (paths["features"],), paths["val.jsonl"], str(text_path), options.fps, True
    )


def _spread(rows: np.ndarray, options: SyntheticOptions, *tokens: int) -> np.ndarray:
    """Rows [n, C] as [n, layers, *tokens, C] in float16, each layer and token with its channels rotated."""
    if not options.layers:
        return rows
    grid, half = (options.layers, *tokens), rows.astype(np.float16)
    rotated = [np.roll(half, shift, 1) for shift in range(int(np.prod(grid)))]
    return np.stack(rotated, 1).reshape(len(rows), *grid, -1)


def _rate(benchmark: Benchmark, window: tuple[float, float], frames: int, fps: float) -> Ratings:
    if benchmark == "qvhighlights":
        clips = range(int(window[0] / CLIP_SECONDS), int(np.ceil(window[1] / CLIP_SECONDS)))
        return Ratings(benchmark, tuple(clips), tuple((4.0, 3.0, 2.0 + clip % 3) for clip in clips))
    high, low = ((5.0,) * 20, (1.0,) * 20) if benchmark == "tvsum" else ((1.0,), (-1.0,))
    scores = tuple(high if window[0] <= frame / fps < window[1] else low for frame in range(frames))
    return Ratings(benchmark, tuple(range(frames)), scores)
