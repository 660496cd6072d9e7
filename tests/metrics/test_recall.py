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
    with pytest.raises(InputError, match="item 1: the sentence is 'query 2', but it is 'Query 1"):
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


def test_discounted_recall_worked_by_hand():
    predicted = [[[10, 30], [12, 30]], [[60, 120]], [[0, 1]]]
    truth = [[[0, 2], [12, 34]], [[50, 100]], [[50, 100]]]
    found = score_windows(predicted, truth, "discounted", durations=[40, 100, 100])
    # The second query's end is clamped to the video's, but only in its discount.
    assert found["dR1@0.5"] == round(100 * (0.95 * 0.9 + 0.9) / 3, 2)
    assert (found["dR5@0.5"], found["dR5@0.7"], found["R1@0.5"]) == (60, 30, 66.67)
    with pytest.raises(InputError, match="needs durations"):
        score_windows(predicted, truth, "discounted")


def test_discounted_recall_takes_durations_from_a_table(tmp_path, truth):
    predictions = write(tmp_path / "p.jsonl", lines(1, 2))
    with pytest.raises(InputError, match=r"line 1: .*give --durations"):
        evaluate(predictions, truth, protocol="discounted")
    (tmp_path / "d.csv").write_text("id,length\nv,10\n")
    assert evaluate(predictions, truth, protocol="discounted", durations=tmp_path / "d.csv")["dR1@0.7"] == 100


def test_ego4d_scores_only_what_is_submitted_and_needs_more_than_the_threshold(tmp_path, truth, caplog):
    path = write(tmp_path / "p.jsonl", [{"qid": 1, "pred_relevant_windows": [[1, 3], [1, 2]]}])
    assert evaluate(path, truth, protocol="ego4d") == {
        **{"protocol": "ego4d", "queries": 1},
        **{"R1@0.3": 100, "R1@0.5": 0, "R5@0.3": 100, "R5@0.5": 100, "mIoU": 50},
    }
    assert "no prediction for 1 of 2" in caplog.text
    with pytest.raises(InputError, match="no such query"):
        evaluate(write(path, lines(3)), truth, protocol="ego4d")


def test_other_ranks_and_thresholds(tmp_path, truth):
    path = write(tmp_path / "p.jsonl", lines(1, 2))
    assert list(evaluate(path, truth, ranks=[10], thresholds=[0.01]))[2:] == ["R10@0.01", "mIoU"]
    for options in ({"thresholds": [50]}, {"ranks": [0]}, {"ranks": [1], "protocol": "qvhighlights"}):
        with pytest.raises(InputError, match=r"--ranks|--thresholds"):
            evaluate(path, truth, **options)


def test_a_video_may_be_spelled_another_way_unless_that_is_ambiguous(tmp_path):
    (truth := tmp_path / "val.csv").write_text("video,start,end,query\nday1/a.mp4,0,1,x\nday2/b.mp4,1,2,y\n")
    results = {
        vid: [{"sentence": text, "timestamp": [i, i + 1]}] for i, (vid, text) in enumerate(["ax", "by"])
    }
    path = write(tmp_path / "p.json", [{"results": results}])
    assert evaluate(path, truth)["mIoU"] == 100
    truth.write_text(truth.read_text().replace("b.mp4", "a.mp4"))
    with pytest.raises(InputError, match=r"day1/a\.mp4, day2/a\.mp4"):
        evaluate(path, truth)


def test_made_ids_survive_a_new_name_but_not_a_new_order(tmp_path):
    rows = [
        {"qid": f"val_{i}", "vid": "v", "query": text, "pred_relevant_windows": [[i, i + 1]]}
        for i, text in enumerate("xy")
    ]
    path = write(tmp_path / "p.jsonl", rows)
    (tmp_path / "renamed.txt").write_text("v 0 1##x\nv 1 2##y\n")
    assert evaluate(path, tmp_path / "renamed.txt")["mIoU"] == 100
    (tmp_path / "val.txt").write_text("v 1 2##y\nv 0 1##x\n")
    with pytest.raises(InputError, match="the sentence is 'x', but it is 'y'"):
        evaluate(path, tmp_path / "val.txt")
