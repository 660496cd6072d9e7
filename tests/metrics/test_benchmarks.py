import json

import numpy as np
import pytest

from vtgfast.data import InputError, read_queries
from vtgfast.metrics import evaluate
from vtgfast.metrics.highlights import score_at_random
from vtgfast.metrics.precision import interpolated_ap, trapezoid_ap, window_ap


@pytest.fixture
def score(tmp_path):
    def run(protocol, truth, predictions):
        for name, rows in (("truth", truth), ("predictions", predictions)):
            lines = (json.dumps({"qid": i, "vid": "v", "query": "q", **row}) for i, row in enumerate(rows))
            (tmp_path / name).write_text("\n".join(lines))
        report = evaluate(tmp_path / "predictions", tmp_path / "truth", protocol=protocol)
        return {key: value for key, value in report.items() if key not in ("protocol", "queries")}

    return run


def saliency(*rows):
    return [{"pred_saliency_scores": row} for row in rows]


def ap(ranked, truth):
    return window_ap(np.array([ranked], float), np.array([truth], float), np.ones((1, len(truth)), bool))[0]


def mean_ap(score, windows, truth):
    found = score("qvhighlights", [{"relevant_windows": truth}], [{"pred_relevant_windows": windows}])
    return found["MR-full-mAP"]


def test_window_ap_worked_by_hand(score):
    truth = [(0, 10), (20, 30)]
    np.testing.assert_allclose(ap([(0, 8), (40, 50), (20, 30)], truth), [5 / 6] * 7 + [1 / 6] * 3)
    assert mean_ap(score, [(20, 30, 0.1), (0, 8, 0.9), (40, 50, 0.5)], truth) == 63.33


def test_window_ap_reads_ten_windows_and_matches_each_truth_once(score):
    assert mean_ap(score, [(50, 60, 0.1)] * 10 + [(0, 10, 0.9)], [(0, 10)]) == 0
    assert mean_ap(score, [], [(0, 10)]) == 0
    assert ap([(0, 10), (0, 10)], [(0, 10), (20, 30)]).tolist() == [0.5] * 10
    # The first window fits both alike and takes the later, which leaves the second its own.
    assert ap([(1, 11), (-2, 8)], [(0, 10), (2, 12)])[0] == 1


@pytest.mark.parametrize(
    ("scores", "labels", "expected"),
    [
        ([4, 3, 2, 1], [1, 0, 1, 0], 5 / 6),
        ([2, 1, 1, 1], [1, 1, 1, 0], 7 / 8),
        ([1, 2], [0, 0], 0),
        ([1, 2], [1, 1], 1),
    ],
)
def test_interpolated_ap(scores, labels, expected):
    assert interpolated_ap(np.array(scores), np.array(labels, bool)) == pytest.approx(expected)


def test_trapezoid_ap():
    np.testing.assert_allclose(trapezoid_ap(np.array([[0, 1, 1], [0, 0, 0], [1, 1, 0]])), [5 / 12, 0, 1])


QV = {
    "duration": 9,
    "relevant_windows": [[2, 6]],
    "relevant_clip_ids": [1, 3],
    "saliency_scores": [[4, 2], [2, 0]],
}


def test_qvhighlights_skips_what_is_not_predicted_and_empty_groups(score):
    found = score("qvhighlights", [QV], [{"pred_relevant_windows": [[2, 5, 1]]}])
    assert found == {
        **{"MR-full-R1@0.5": 100, "MR-full-R1@0.7": 100, "MR-full-mAP": 60},
        **{"MR-full-mAP@0.5": 100, "MR-full-mAP@0.75": 100, "MR-short-mAP": 60},
    }


def test_qvhighlights_pads_saliency_with_zero_and_takes_hit1_before_cutting(score):
    padded = score("qvhighlights", [QV], saliency([-3, -1, -2]))
    assert (padded["HL-min-Fair-mAP"], padded["HL-min-VeryGood-mAP"], padded["HL-min-Good-Hit1"]) == (
        75,
        25,
        100,
    )
    assert score("qvhighlights", [QV], saliency([0, 1, 0, 0, 2]))["HL-min-Fair-Hit1"] == 0


def test_published_qvhighlights_predictions_get_all_14_official_scores(data_dir):
    official = json.loads((data_dir / "scored/qvhighlights-val.metrics.json").read_text())["brief"]
    report = evaluate(
        data_dir / "scored/qvhighlights-val.predictions.jsonl",
        data_dir / "annotations/qvhighlights/highlight_val_release.jsonl",
        protocol="qvhighlights",
    )
    assert len(official) == 14
    assert report == {"protocol": "qvhighlights", "queries": 1550, **official}


def test_tvsum_counts_positives_above_the_lower_median_in_the_top_five(score):
    # The first annotator's positives are ranked 2, 3 and 6; the second has none.
    truth = [{"label": [[s, 3] for s in (2, 3, 3, 1, 1, 5)]}]
    assert score("tvsum", truth, saliency([6, 5, 4, 3, 2, 1])) == {"mAP": round(100 * 5 / 12 / 2, 2)}


def test_youtube_averages_videos_and_then_domains(score):
    truth = [{"match": m, "domain": d} for m, d in (([1, 0], "dog"), ([0, -1], "dog"), ([0, 1, 1], "skiing"))]
    found = score("youtube", truth, saliency([2, 1], [2, 1], [1, 1, 1]))
    assert found == {"mAP": 45.83, "mAP-dog": 50, "mAP-skiing": 41.67}


def test_random_scores_rank_both_ways_alike(tmp_path):
    (tmp_path / "q").write_text(json.dumps({"qid": 1, "vid": "v", "query": "q", "match": [1, 0]}))
    draws = score_at_random(read_queries(tmp_path / "q", ratings="youtube"), 2000, np.random.default_rng(0))
    assert set(draws) == {1, 0.25}
    assert draws.mean() == pytest.approx(0.625, abs=0.03)


@pytest.mark.parametrize(
    ("protocol", "truth", "predictions", "message"),
    [
        ("standard", [QV], saliency([1]), "line 1: 'pred_relevant_windows' is missing"),
        ("youtube", [{"match": [1]}], [{"pred_relevant_windows": []}], "'pred_saliency_scores' is missing"),
        ("youtube", [{"match": [1]}], saliency([1] * 4), "4 scores, but .* rates 1 clips"),
        ("youtube", [{"match": [1]}], saliency(["high"]), "a saliency must be a finite number"),
        ("youtube", [{"match": [[1, 0]]}], saliency([1]), "one number for each segment"),
        ("tvsum", [QV], saliency([1]), "'label' is missing"),
        ("tvsum", [{"label": [[0], [1]]}], saliency([1, 2]), "has 0, but tvsum scores from 1 to 5"),
        ("tvsum", [{"label": [[1, 2], [1]]}], saliency([1, 2]), "as many scores for each"),
        ("qvhighlights", [QV | {"relevant_clip_ids": [1]}], saliency([1]), "but 2 rows"),
        ("qvhighlights", [QV | {"relevant_clip_ids": [1, -1]}], saliency([1]), "distinct clip numbers"),
        ("qvhighlights", [QV | {"duration": None}], saliency([1]), "needs 'saliency_scores' and 'duration'"),
        ("qvhighlights", [QV] * 2, [*saliency([1]), {"pred_relevant_windows": []}], "line 1: .* is missing"),
    ],
)
def test_files_that_cannot_be_scored_are_explained(score, protocol, truth, predictions, message):
    with pytest.raises(InputError, match=message):
        score(protocol, truth, predictions)
