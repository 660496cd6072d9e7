"""How well `find` draws windows and picks videos with no training, beside blind guesses.

python -m benchmarks.video.accuracy DATA WORK [--tune]
"""

import argparse
import hashlib
import itertools
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from vtgfast.data.features.store import Store
from vtgfast.video import Library, extract
from vtgfast.video.encoders import DEFAULT_ENCODER, open_encoder
from vtgfast.video.search.windows import DEFAULT_MAX_LENGTH, RULE, Rule, spans_of

RULES = [
    Rule(*constants, highest=highest, slack=slack)
    for *constants, highest, slack in itertools.product(
        (0.2, 0.35, 0.5), (5.0, 10.0, 20.0), (0.025, 0.05), (0.25, 0.5), (0.0, 0.2, 0.4)
    )
]
# The clips in a splice, the most seconds of each, and how many splices each sentence is asked of.
SPLICES = {"short splices": (4, 12, 3), "middling splices": (10, 30, 2), "all clips spliced": (150, 30, 1)}


class Case(NamedTuple):
    scores: np.ndarray
    fps: float
    duration: float
    windows: list


def read_rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def published_curves(data, tuning):
    """The half to tune on or the other, split by video."""
    return [
        Case(np.array(row["scores"]), row["fps"], row["duration"], row["relevant_windows"])
        for row in read_rows(data / "curves/qvhighlights-val.jsonl")
        if (hashlib.sha256(row["vid"].encode()).digest()[0] % 2 == 0) == tuning
    ]


def encoded(data, work, name):
    """A set's queries, and for each its sentence's vector and its video's frames."""
    extract(data / name / "videos", work / name)
    store, rows = Store(work / name), read_rows(data / name / "queries.jsonl")
    if not (path := work / f"{name}.npy").exists():
        encoder = open_encoder(DEFAULT_ENCODER, torch.device("cpu"))
        np.save(path, np.stack([encoder.sentence(row["query"]).numpy() for row in rows]))
    return rows, np.load(path), [np.array(store.pooled(store.video(row["vid"])), np.float32) for row in rows]


def splices(sentences, clips, count, longest, repeats):
    rng = np.random.default_rng(0)
    for own in list(range(len(clips))) * repeats:
        others = rng.permutation(np.delete(np.arange(len(clips)), own))[: count - 1]
        order = rng.permutation([own, *others]).tolist()
        parts = []
        for clip in order:
            length = min(len(clips[clip]), rng.integers(longest // 3, longest + 1))
            first = rng.integers(len(clips[clip]) - length + 1)
            parts.append(clips[clip][first : first + length] @ sentences[own])
        edges, place = np.cumsum([0, *map(len, parts)]), order.index(own)
        yield Case(np.concatenate(parts), 1.0, edges[-1], [edges[place : place + 2]])


def iou(one, other):
    return max(0, min(one[1], other[1]) - max(one[0], other[0])) / (
        max(one[1], other[1]) - min(one[0], other[0])
    )


def figures(cases, answer):
    """R1@0.5, R1@0.7 and mIoU."""
    answers = ((answer(case), case.windows) for case in cases)
    ious = np.array([max(iou(found, window) for window in windows) for found, windows in answers])
    return 100 * np.array([(ious >= 0.5).mean(), (ious >= 0.7).mean(), ious.mean()])


def by_rule(rule):
    def answer(case):
        span = next(spans_of(case.scores, case.fps, DEFAULT_MAX_LENGTH, rule))
        return span.start / case.fps, min(span.stop / case.fps, case.duration)

    return answer


def best_blind(cases):
    """The shares of the video, in tenths, that do best on these very labels."""
    tried = {
        (start, end): figures(cases, lambda case, shares=(start, end): np.array(shares) * case.duration)
        for start, end in itertools.combinations(np.arange(11) / 10, 2)
    }
    return max(tried.items(), key=lambda item: item[1][2])


def slashed(values):
    return " / ".join(f"{value:.1f}" for value in values)


def tune(curves, spliced):
    """By mIoU, half of the weight on the curves and half on the splices."""
    tried = []
    for rule in RULES:
        if next(spans_of(np.zeros(600), 1.0, 600, rule)).stop < 600:
            continue  # its prior would cut an even scene of ten minutes short
        scores = [figures(cases, by_rule(rule))[2] for cases in (curves, *spliced)]
        tried.append(((scores[0] + np.mean(scores[1:])) / 2, rule, scores))
    for merit, rule, scores in sorted(tried, reverse=True)[:8]:
        print(f"{merit:.2f}  {slashed(scores)}  {rule}")


def report_videos(store, rows, sentences, clips):
    library, means = Library(store), np.stack([clip.mean(0) for clip in clips])
    cosines = sentences @ (means / np.linalg.norm(means, axis=1, keepdims=True)).T
    found = (library.find(row["query"], top=len(rows), per_video=True) for row in rows)
    ranks = {
        "find": [
            [Path(moment.video).stem for moment in moments].index(row["vid"])
            for row, moments in zip(rows, found, strict=True)
        ],
        "the cosine of mean features": (cosines > cosines.diagonal()[:, None]).sum(1),
        "chance": np.arange(len(rows)),
    }
    for name, places in ranks.items():
        first, five = (100 * np.less(places, most).mean() for most in (1, 5))
        print(f"MSR-VTT, {len(rows)} clips, {name}: first {first:.1f}, in the top five {five:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with curves, msrvtt and charades-videos")
    parser.add_argument("work", type=Path, help="a folder for their features")
    parser.add_argument("--tune", action="store_true", help="rank rules, on the tuning sets alone")
    arguments = parser.parse_args()
    captions, sentences, clips = encoded(arguments.data, arguments.work, "msrvtt")
    sets = {"QVHighlights, tuning half": published_curves(arguments.data, tuning=True)}
    sets |= {name: list(splices(sentences, clips, *sizes)) for name, sizes in SPLICES.items()}
    if arguments.tune:
        curves, *spliced = sets.values()
        return tune(curves, spliced)
    sets["QVHighlights, other half"] = published_curves(arguments.data, tuning=False)
    sets["Charades"] = [
        Case(frames @ sentence, 1.0, row["duration"], row["relevant_windows"])
        for row, sentence, frames in zip(
            *encoded(arguments.data, arguments.work, "charades-videos"), strict=True
        )
    ]
    for name, cases in sets.items():
        (start, end), blind = best_blind(cases)
        print(
            f"{name}, {len(cases)} queries: {slashed(figures(cases, by_rule(RULE)))}; "
            f"blind, {start:.0%} to {end:.0%}: {slashed(blind)}"
        )
    report_videos(arguments.work / "msrvtt", captions, sentences, clips)


if __name__ == "__main__":
    main()
