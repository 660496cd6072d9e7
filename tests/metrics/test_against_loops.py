"""The vectorised QVHighlights scores equal their definitions, written as loops, where ties abound."""

import math
import random

import numpy as np
import pytest

from vtgfast.data import Prediction, Query
from vtgfast.data.labels.ratings import Ratings
from vtgfast.metrics import PROTOCOLS


def iou(a, b):
    overlap = max(0, min(a[1], b[1]) - max(a[0], b[0]))
    return overlap / (a[1] - a[0] + b[1] - b[0] - overlap)


def moment_ap(prediction, truth, threshold):
    ranked = sorted(
        zip(prediction.windows[:10], prediction.scores[:10], strict=True), key=lambda row: -row[1]
    )
    free, hits = list(range(len(truth))), []
    for window, _ in ranked:
        overlap, index = max(((iou(window, truth[i]), i) for i in free), default=(0, None))
        hits.append(overlap >= threshold)
        if hits[-1]:
            free.remove(index)
    precisions = [sum(hits[: rank + 1]) / (rank + 1) for rank in range(len(hits))]
    return sum(max(precisions[rank:]) for rank, hit in enumerate(hits) if hit) / len(truth)


def clip_ap(scores, positive):
    above = [
        [p for s, p in zip(scores, positive, strict=True) if s >= bar] for bar in sorted(set(scores))[::-1]
    ]
    hits = [0, *map(sum, above)]
    best = [max(sum(a) / len(a) for a in above[i:]) for i in range(len(above)) if hits[i + 1] > hits[i]]
    return sum(best) / max(1, len(best))


def case(rng):
    def windows(count):
        return tuple(
            (start := rng.randrange(0, 12, 2), start + rng.choice([8, 10, 12, 30, 32])) for _ in range(count)
        )

    clips, annotators = rng.sample(range(7), 3), rng.randint(1, 3)
    ratings = Ratings("qvhighlights", clips, [rng.choices(range(5), k=annotators) for _ in clips])
    guesses = windows(rng.randrange(13))
    scores, saliency = (tuple(rng.choices([-1, 0, 1, 2], k=k)) for k in (len(guesses), rng.randrange(9)))
    query = Query(0, "v", "q", rng.choice([1, 9, 12]), windows(rng.randint(1, 4)), ratings=ratings)
    return Prediction(0, "v", "q", guesses, scores, saliency=saliency), query


def test_qvhighlights():
    rng = random.Random(0)
    predictions, queries = zip(*(case(rng) for _ in range(200)), strict=True)
    found, pairs = PROTOCOLS["qvhighlights"].by_query(predictions, queries), []
    for row, (prediction, query) in enumerate(zip(predictions, queries, strict=True)):
        for group, low, high in (("full", 0, 99), ("short", 0, 10), ("middle", 10, 30), ("long", 30, 99)):
            truth = [window for window in query.windows if low < window[1] - window[0] <= high]
            expected = (
                sum(moment_ap(prediction, truth, t / 100) for t in range(50, 100, 5)) / 10
                if truth
                else math.nan
            )
            assert found[f"MR-{group}-mAP"][row] == pytest.approx(expected, nan_ok=True)
        positive = query.ratings.table(query.duration // 2) >= 3
        scores = [*prediction.saliency, *[0] * 6][: len(positive)]
        pairs += (each := [clip_ap(scores, column) for column in positive.T.tolist()])
        assert found["HL-min-Good-mAP"][row] == pytest.approx(np.mean(each))
        top = np.argmax(prediction.saliency) if prediction.saliency else 99
        assert found["HL-min-Good-Hit1"][row] == (top < len(positive) and positive[top].any())
    assert PROTOCOLS["qvhighlights"].score(predictions, queries)["HL-min-Good-mAP"] == round(
        100 * np.mean(pairs), 2
    )
