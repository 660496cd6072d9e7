"""A synthetic data set, written as the files that a user would bring.

A video is a row of events, each a verb and a noun. A frame is the sum of a random vector for each, one for
the video, and noise. A query names one event, whose place says nothing about its words.
"""

import dataclasses
from pathlib import Path

import numpy as np

from vtgfast.data.queries import Query, write_queries
from vtgfast.data.sources import Sources

VERBS = ("opens", "closes", "holds", "drops", "washes", "throws", "carries", "fixes")
NOUNS = ("door", "book", "cup", "towel", "box", "phone", "shoe", "bag", "lamp", "chair", "plate", "broom")
FILLERS = ("a", "person", "then", "slowly", "the", "someone", "again", "there")
EVENTS = 5
QUERIES_PER_VIDEO = 2


@dataclasses.dataclass(frozen=True)
class SyntheticOptions:
    """A recipe's [synthetic] table: the shape of the data that stands in when none is given."""

    videos: int = dataclasses.field(default=1000, metadata={"min": 2})
    frames: int = dataclasses.field(default=48, metadata={"min": 4 * EVENTS})
    feature_size: int = dataclasses.field(default=512, metadata={"min": 1})
    words: int = dataclasses.field(default=8, metadata={"min": 2})
    word_size: int = dataclasses.field(default=300, metadata={"min": 2})
    noise: float = 2.0
    scale: float = 1.0


def write_synthetic(folder: Path, options: SyntheticOptions) -> Sources:
    """Write the set, the same every time, with a fifth of its videos for validation."""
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
        np.save(
            folder / "features" / f"{vid}.npy", (frames * options.scale / frames.std()).astype(np.float32)
        )
        for event in rng.choice(EVENTS, QUERIES_PER_VIDEO, replace=False):
            fillers = rng.choice(FILLERS, rng.integers((options.words - 2) // 2, options.words - 1)).tolist()
            text = " ".join([*fillers[:2], events[event][0], *fillers[2:], events[event][1]])
            window = float(sizes[:event].sum()), float(sizes[: event + 1].sum())
            (train if video % 5 else val).append(Query(f"{vid}_{event}", vid, text, length, (window,)))
    write_queries(folder / "train.jsonl", train)
    write_queries(folder / "val.jsonl", val)
    with (folder / "words.txt").open("w", encoding="utf-8") as file:
        for word in VERBS + NOUNS + FILLERS:
            print(word, *rng.normal(0, 0.4, options.word_size).round(4), file=file)
    paths = {name: str(folder / name) for name in ("train.jsonl", "features", "val.jsonl", "words.txt")}
    return Sources(
        paths["train.jsonl"], (paths["features"],), paths["val.jsonl"], paths["words.txt"], 1.0, True
    )
