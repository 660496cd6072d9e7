"""Audits of predictions, with no run."""

import dataclasses
import json

import numpy as np
import pytest

from tests.support.browser import chromium, errors, overflow, show
from vtgfast.cli import main
from vtgfast.data import InputError, Prediction, Query, read_queries, write_predictions, write_queries
from vtgfast.data.synthetic import SyntheticOptions, write_synthetic
from vtgfast.training import audit

PLACES = {"enters": (0, 8), "sits": (12, 20), "leaves": (24, 32)}


def files(folder, queries, answers):
    rows = [
        Prediction(q.qid, q.vid, None, windows, (0.5,) * len(windows))
        for q, windows in zip(queries, answers, strict=True)
    ]
    write_queries(folder / "truth.jsonl", queries)
    write_predictions(folder / "predictions.jsonl", rows)
    return {"predictions": folder / "predictions.jsonl", "queries": folder / "truth.jsonl"}


def biased(count, follow):
    """Queries whose word gives their place away, if `follow` of their number says so."""
    words = list(PLACES)
    return [
        Query(i, f"v{i}", words[i % 3], 32, (PLACES[words[(i + (not follow(i))) % 3]],)) for i in range(count)
    ]


def test_a_system_that_follows_the_words_is_told_from_one_that_does_better(tmp_path):
    queries = biased(120, lambda i: i % 4)
    lazy = audit(**files(tmp_path, queries, [(PLACES[query.text],) for query in queries]))
    assert (lazy.verdict, lazy.margin.value) == ("not_above_blind", 0)
    assert lazy.scores["predictions"]["R1@0.5"].value == lazy.scores["words_only"]["R1@0.5"].value == 75
    assert (lazy.drop, lazy.scrambling, lazy.examples[0].scrambled) == (None, None, None)
    right = audit(**files(tmp_path, queries, [query.windows for query in queries]))
    assert (right.verdict, right.margin.value) == ("beats_blind", 25)


def test_blind_guesses_and_maps_come_from_the_training_labels(tmp_path):
    queries = biased(30, lambda i: False)
    write_queries(tmp_path / "train.jsonl", biased(90, lambda i: True))
    given = files(tmp_path, queries, [query.windows for query in queries])
    found = audit(**given, train=tmp_path / "train.jsonl", words="sits")
    assert found.scores["words_only"]["R1@0.5"].value == 0
    assert (found.maps.named[0].queries, found.maps.named[0].window) == (30, (12 / 32, 20 / 32))


def test_blind_guesses_never_see_their_own_videos_labels(tmp_path):
    queries = [Query(i, f"v{i % 8}", f"w{i % 8}", 32, ((4 * (i % 8), 4 * (i % 8) + 1),)) for i in range(160)]
    found = audit(**files(tmp_path, queries, [query.windows for query in queries]))
    assert found.scores["words_only"]["R1@0.5"].value == 0


@pytest.mark.parametrize("answer", [(), ((5, 5),), ((9, 2), (1, 3)), ((-50, 1e6),)])
@pytest.mark.parametrize("videos", [1, 6])
def test_odd_answers_and_labels_give_strict_json_and_a_page(tmp_path, capsys, answer, videos):
    queries = [Query(i, f"v{i}", "...", 10, ((12, 11), (3, 3))) for i in range(videos)]
    given = files(tmp_path, queries, [answer] * videos) | {"out": tmp_path / "audit.html"}
    assert main(["audit", "--json", *(f"--{name}={path}" for name, path in given.items())]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["scores"]["predictions"]["R1@0.5"]["value"] == 0
    assert found["verdict"] == ("unclear" if videos == 1 else "not_above_blind")
    assert '="nan' not in given["out"].read_text(encoding="utf-8")


@pytest.mark.parametrize("protocol", ["qvhighlights", "tvsum"])
def test_saliency_alone(tmp_path, protocol):
    sources = write_synthetic(tmp_path, SyntheticOptions(50, 40, 2, 3, 2), protocol)
    rows = []
    for query in read_queries(sources.val, ratings=protocol):
        ratings = query.ratings.table(query.duration and int(query.duration / 2)).mean(1)
        rows.append(Prediction(query.qid, query.vid, None, None, saliency=tuple(ratings.tolist())))
    write_predictions(tmp_path / "p.jsonl", rows)
    given = {"queries": sources.val, "train": sources.train, "out": tmp_path / "audit.html"}
    found = audit(predictions=tmp_path / "p.jsonl", protocol=protocol, **given)
    assert (found.verdict, list(found.scores)) == ("beats_blind", ["predictions", "position_only", "random"])
    assert found.examples[0].ratings.values == pytest.approx(found.examples[0].answer.curve.values)
    write_queries(sources.train, biased(3, bool))
    with pytest.raises(InputError, match=r"train\.jsonl, line 1"):
        audit(predictions=tmp_path / "p.jsonl", protocol=protocol, **given)


def test_mistakes_are_explained(tmp_path):
    queries = [dataclasses.replace(query, duration=None) for query in biased(3, bool)]
    given = files(tmp_path, queries, [query.windows for query in queries])
    with pytest.raises(InputError, match=r"line 1: the video's duration is not known; give --durations"):
        audit(**given)
    with pytest.raises(InputError, match="--features is for a run"):
        audit(**given, features=tmp_path)
    with pytest.raises(InputError, match="would overwrite"):
        audit(**given, out=given["queries"])
    with pytest.raises(InputError, match="would overwrite"):
        audit(
            tmp_path,
            queries=given["queries"],
            features=f"{given['predictions']}::x",
            out=given["predictions"],
        )
    with pytest.raises(InputError, match="needs both --queries"):
        audit(tmp_path)


def test_a_browser_shows_any_query_as_text_and_draws_windows_in_place(tmp_path):
    texts = ['<b>bold</b> & "quoted" </h3> <!--', "猫が座る {0} %s &amp;", "שלום עולם", "long" * 80, "a"]
    queries = [Query(i, f"<i>{i}.mp4", text, 40, ((10, 30),)) for i, text in enumerate(texts)]
    given = files(tmp_path, queries, [((0, 10), (5, 40))] * len(queries))
    found = audit(**given, words=texts[3], out=tmp_path / "audit.html")
    assert np.unique(found.examples[0].answer.curve.values).tolist() == [0.5, 1]
    with chromium() as browser:
        for width in (1200, 340):
            show(browser, tmp_path / "audit.html", width)
            assert (errors(browser), overflow(browser)) == ([], 0)
            assert [heading.text for heading in browser.find_elements("css selector", ".example h3")] == texts
            track, truth = (box.rect for box in browser.find_elements("css selector", ".lanes rect")[:2])
            place = (truth["x"] - track["x"]) / track["width"], truth["width"] / track["width"]
            assert place == pytest.approx((0.25, 0.5), abs=0.01)
        assert browser.find_element("css selector", ".verdict p").text == found.sentence
        assert browser.find_elements("css selector", "[src], [href], script") == []


def test_the_published_charades_cd_predictions(data_dir, tmp_path):
    found = audit(
        predictions=data_dir / "scored/charades-cd-test-ood.predictions.json",
        train=data_dir / "annotations/charades-cd/charades_train.json",
        protocol="shuffling",
        out=tmp_path / "audit.html",
    )
    scores = {metric: estimate.value for metric, estimate in found.scores["predictions"].items()}
    assert scores == {"R1@0.3": 63.85, "R1@0.5": 46.84, "R1@0.7": 27.47, "mIoU": 44.28}
    assert (found.verdict, found.queries, found.maps.overall.queries) == ("beats_blind", 3375, 11071)
    assert all(entry.stands_out for entry in found.maps.biased)


@pytest.mark.full
def test_the_published_qvhighlights_predictions(data_dir):
    found = audit(
        predictions=data_dir / "scored/qvhighlights-val.predictions.jsonl",
        queries=data_dir / "annotations/qvhighlights/highlight_val_release.jsonl",
        protocol="qvhighlights",
    )
    official = json.loads((data_dir / "scored/qvhighlights-val.metrics.json").read_text())["brief"]
    scores = {metric: estimate.value for metric, estimate in found.scores["predictions"].items()}
    assert len(scores) == 5
    assert scores.items() <= official.items()
