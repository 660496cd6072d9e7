import json

import pytest

from vtgfast.data import InputError
from vtgfast.metrics import evaluate, score_windows


def test_a_case_worked_by_hand():
    predicted = [
        [[0, 5]],  # IoU exactly 0.5
        [[50, 60], [20, 28]],  # 0, then 0.8 with the second true window
        [],
        [[90, 99]] * 5 + [[0, 10]],  # the hit is sixth
    ]
    truth = [[[0, 10]], [[0, 1], [20, 30]], [[0, 10]], [[0, 10]]]
    assert score_windows(predicted, truth) == {
        **{"R1@0.3": 25, "R1@0.5": 25, "R1@0.7": 0},
        **{"R5@0.3": 50, "R5@0.5": 50, "R5@0.7": 25},
        "mIoU": 12.5,
    }
    strict = score_windows(predicted, truth, "shuffling")
    assert (strict["R1@0.3"], strict["R1@0.5"]) == (25, 0)


def test_shuffling_pads_the_union():
    assert score_windows([[[0, 0.0001]]], [[[0, 0.0001]]], "shuffling")["mIoU"] == 50


@pytest.mark.parametrize(("guess", "label"), [([3, 3], [3, 3]), ([8, 2], [2, 8]), ([2, 8], [8, 2])])
def test_empty_and_reversed_windows_overlap_nothing(guess, label):
    assert score_windows([[guess]], [[label]])["mIoU"] == 0


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def truth(tmp_path):
    rows = [{"qid": i, "vid": "v", "query": f"Query {i}.", "relevant_windows": [[i, i + 1]]} for i in (1, 2)]
    return write(tmp_path / "truth.jsonl", rows)


def lines(*qids, **more):
    return [
        {"qid": qid, "pred_relevant_windows": [[int(qid), int(qid) + 1, 0.1], [7, 8, 0.9]], **more}
        for qid in qids
    ]


def test_queries_match_by_id_and_windows_keep_their_order(tmp_path, truth):
    report = evaluate(write(tmp_path / "p.jsonl", lines("2", 1)), truth)
    assert (report["protocol"], report["queries"], report["mIoU"]) == ("standard", 2, 100)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (lines(1), "line 2: no prediction for 1 of 2"),
        (lines(1, 2, 3), "line 3: no such query"),
        (lines(1, 2, 1), "line 3: qid 1 is predicted twice"),
        (lines(1, 2, vid="w"), "line 1: video 'w' is 'v'"),
    ],
)
def test_predictions_for_other_queries_are_refused(tmp_path, truth, rows, message):
    with pytest.raises(InputError, match=message):
        evaluate(write(tmp_path / "p.jsonl", rows), truth)


def test_predictions_by_video_match_by_order_and_letters(tmp_path, truth):
    rows = [{"sentence": f"query {i}", "timestamp": [i, i + 1], "gt_timestamp": [i, i + 2]} for i in (1, 2)]
    path = write(tmp_path / "p.json", [{"results": {"v": rows}}])
    assert (evaluate(path)["mIoU"], evaluate(path, truth)["mIoU"]) == (50, 100)
    with pytest.raises(InputError, match="item 1: 'query 2' is 'Query 1"):
        evaluate(write(path, [{"results": {"v": rows[::-1]}}]), truth)


@pytest.mark.parametrize(
    ("protocol", "expected"),
    [("shuffling", [63.85, 46.84, 27.47, 44.28]), ("standard", [63.91, 47.32, 27.67, 44.28])],
)
def test_published_charades_cd_predictions(data_dir, protocol, expected):
    report = evaluate(
        data_dir / "scored/charades-cd-test-ood.predictions.json",
        data_dir / "annotations/charades-cd/charades_test_ood.json",
        protocol=protocol,
    )
    assert [report[key] for key in ("R1@0.3", "R1@0.5", "R1@0.7", "mIoU")] == expected


def test_published_qvhighlights_predictions(data_dir):
    official = json.loads((data_dir / "scored/qvhighlights-val.metrics.json").read_text())["brief"]
    report = evaluate(
        data_dir / "scored/qvhighlights-val.predictions.jsonl",
        data_dir / "annotations/qvhighlights/highlight_val_release.jsonl",
    )
    assert (report["R1@0.5"], report["R1@0.7"]) == (official["MR-full-R1@0.5"], official["MR-full-R1@0.7"])
