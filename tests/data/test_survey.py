import numpy as np
import pytest

from tests.support.stores import write_store
from vtgfast.data import InputError, Query
from vtgfast.data.features.videos import with_durations
from vtgfast.data.survey import survey

GOOD = np.ones((20, 2))


def counts(found):
    return {kind: len(messages) for kind, messages in found.faults.items()}


def test_every_fault_of_the_videos_is_counted_once(tmp_path):
    deep = np.ones((20, 2, 2, 2))
    deep[7, 0, 1] = np.inf
    arrays = {"a": GOOD, "b": GOOD, "long": np.ones((90, 2)), "wide": np.ones((20, 3)), "empty": GOOD[:0]}
    for name in "xy":
        (tmp_path / name).mkdir()
    for name, array in (arrays | {"nan": GOOD * np.nan, "x/two": GOOD, "y/two": GOOD, "deep": deep}).items():
        np.save(tmp_path / name, array)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "a.npy").read_bytes()[:-1])
    vids = [*arrays, "nan", "two", "cut", "absent", "absent", "../a"]
    found = survey([Query(i, vid, "", 10.0, where=f"line {i}") for i, vid in enumerate(vids)], tmp_path)
    assert counts(found) == {
        **{f"{kind}_features": 1 for kind in ("missing", "empty", "non_finite", "mismatched")},
        **{"ambiguous_videos": 1, "unreadable_features": 2, "wrong_rate": 1},
    }
    assert (found.fps, found.durations["long"]) == (2, 45)
    assert found.faults["missing_features"][0].startswith("line 8: ")
    assert "frame 7" in survey([Query(0, "deep", "")], tmp_path).faults["non_finite_features"][0]


def test_words_and_per_query_features(tmp_path):
    queries = [Query(i, "v", text, where=f"line {i}") for i, text in enumerate(["a blip zorb", "zorb", "a"])]
    (tmp_path / "glove.txt").write_text("a 1 2\n")
    assert survey(queries, text=tmp_path / "glove.txt").faults == {
        "words_without_vector": ["'zorb' in line 0 and 1 more", "'blip' in line 0"],
        "queries_without_words": ["line 1: 'zorb'"],
    }
    np.save(tmp_path / "qid0", GOOD * np.nan)
    np.save(tmp_path / "qid2", GOOD)
    assert counts(survey(queries, text=tmp_path)) == {
        "text_missing_features": 1,
        "text_non_finite_features": 1,
    }


def test_only_missing_durations_come_from_the_features(tmp_path):
    queries, arrays = [Query(0, "a", ""), Query(1, "b", "", 5.0)], {"a": GOOD[:6], "b": GOOD}
    stored = write_store(tmp_path, {f"{vid}.mp4": a for vid, a in arrays.items()}, spare_seconds=0.5)
    for features, fps, seconds in ((arrays, 2, 3), (arrays, None, 1.5), (stored, None, 6.5)):
        assert [query.duration for query in with_durations(queries, features, fps)] == [seconds, 5]
    with pytest.raises(InputError, match="give --fps"):
        with_durations(queries[:1], arrays)
