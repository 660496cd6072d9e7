"""Splices real features into videos in which a moment's place is either random or a shortcut."""

import json
import math
import zlib
from pathlib import Path

import numpy as np

from vtgfast.data.text.words import tokenize

SLOTS = 4  # clips in a spliced video
SHORTEST = 2  # frames in a clip


def slot_of(query: str) -> int:
    """The shortcut: a slot that depends on the query's last word alone."""
    return zlib.crc32(tokenize(query)[-1].encode()) % SLOTS


def splice(labels: Path, features: Path, out: Path, biased: bool) -> Path:
    """Put each query's moment among the moments of other videos, and give the new label file.

    The features have one frame a second. With and without the bias, a video holds the same clips.
    """
    name = f"{labels.stem}-{'biased' if biased else 'plain'}"
    spliced = out / f"{name}.jsonl"
    if spliced.exists():
        return spliced
    queries = [json.loads(line) for line in labels.read_text(encoding="utf-8").splitlines()]
    clips = [_clip(query, features) for query in queries]
    sources = np.array([query["vid"] for query in queries])
    rng, lines = np.random.default_rng(zlib.crc32(labels.stem.encode())), []
    (out / "features").mkdir(parents=True, exist_ok=True)
    for index, query in enumerate(queries):
        order = rng.choice(np.flatnonzero(sources != query["vid"]), SLOTS - 1, replace=False).tolist()
        random_slot = int(rng.integers(SLOTS))
        slot = slot_of(query["query"]) if biased else random_slot
        order.insert(slot, index)
        edges, vid = np.cumsum([0, *(len(clips[i]) for i in order)]).tolist(), f"{name}-{index}"
        np.save(out / "features" / f"{vid}.npy", np.concatenate([clips[i] for i in order]))
        changes = {"vid": vid, "duration": edges[-1], "relevant_windows": [edges[slot : slot + 2]]}
        lines.append(json.dumps(query | changes) + "\n")
    # The labels appear last and at once, so that a stopped splice is done again.
    partial = spliced.with_suffix(".partial")
    partial.write_text("".join(lines), encoding="utf-8")
    return partial.replace(spliced)


def _clip(query: dict, features: Path) -> np.ndarray:
    with np.load(features / f"{query['vid']}.npz") as file:
        video = file["features"]
    start, end = query["relevant_windows"][0]
    first = min(math.floor(start), len(video) - SHORTEST)
    return video[first : max(first + SHORTEST, math.ceil(end))]
