import json

import pytest

from vtgfast.data import Query, read_queries, write_queries
from vtgfast.data.labels.ratings import Ratings

RATINGS = {
    "qvhighlights": Ratings("qvhighlights", (1, 2), ((4, 4, 1), (0, 1, 2))),
    "tvsum": Ratings("tvsum", (0, 1, 2, 3), ((1, 1), (5, 5), (2, 2), (3, 3))),
    "youtube": Ratings("youtube", (0, 1, 2), ((-1,), (0,), (1,))),
}


@pytest.mark.parametrize(
    ("name", "rate", "labels", "salient"),
    [
        ("qvhighlights", 0.5, [0, 0.75, 0.25, 0], [0, 1, 1, 0]),
        ("qvhighlights", 1, [0, 0, 0.75, 0.75, 0.25], [0, 0, 1, 1, 1]),
        ("tvsum", 1, [0, 1, 0.25, 0.5], [0, 1, 0, 1]),
        ("youtube", 1, [0, 0.5, 1], [0, 0, 1]),
    ],
)
def test_ratings_become_labels(name, rate, labels, salient):
    assert [x.tolist() for x in RATINGS[name].labels(len(labels), rate)] == [labels, salient]


@pytest.mark.parametrize("name", RATINGS)
def test_what_is_written_reads_back(tmp_path, name):
    windows = ((2, 6),) if name == "qvhighlights" else ()
    queries = [Query(1, "v", "q", None, windows, domain="VT", ratings=RATINGS[name])]
    write_queries(tmp_path / "q.jsonl", queries)
    assert read_queries(tmp_path / "q.jsonl", ratings=name) == queries


def test_highlights_by_video(tmp_path):
    path = tmp_path / "q.json"
    path.write_text(json.dumps({"a": {"title": "A tyre", "anno": RATINGS["tvsum"].scores}}))
    assert read_queries(path, ratings="tvsum") == [Query("a", "a", "A tyre", ratings=RATINGS["tvsum"])]
    path.write_text(json.dumps({"a": {"match": [-1, 0, 1], "info": [0, 0, 0, 0, 0, "dog"]}}))
    assert read_queries(path, ratings="youtube") == [
        Query("a", "a", "dog", domain="dog", ratings=RATINGS["youtube"])
    ]


@pytest.mark.parametrize(
    ("path", "name", "count"),
    [
        ("tvsum/train.jsonl", "tvsum", 40),
        ("annotations/youtube-highlights/train.jsonl", "youtube", 233),
        ("annotations/youtube-highlights/val.jsonl", "youtube", 152),
        ("annotations/qvhighlights/highlight_train_release.jsonl", "qvhighlights", 7218),
    ],
)
def test_released_files(data_dir, path, name, count):
    assert sum(query.ratings is not None for query in read_queries(data_dir / path, ratings=name)) == count
