import json

import pytest

from vtgfast.data import InputError, Prediction, read_predictions, write_predictions

WINDOWS = tuple((float(start), start + 2.0) for start in range(12))
SCORES = tuple(1 - rank / 16 for rank in range(12))


def test_ego4d_format(tmp_path):
    write_predictions(tmp_path / "p", [Prediction("a_b_3", "c", "q", WINDOWS, SCORES)], "ego4d")
    times = [list(window) for window in WINDOWS[:5]]
    assert json.loads((tmp_path / "p").read_text()) == {
        "version": "1.0",
        "challenge": "ego4d_nlq_challenge",
        "results": [{"clip_uid": "c", "annotation_uid": "a_b", "query_idx": 3, "predicted_times": times}],
    }
    assert read_predictions(tmp_path / "p") == [Prediction("a_b_3", "c", None, WINDOWS[:5])]


def test_qvhighlights_format(tmp_path):
    write_predictions(
        tmp_path / "p", [Prediction("7", "v", "q", WINDOWS, SCORES, saliency=(0.5,))], "qvhighlights"
    )
    assert read_predictions(tmp_path / "p") == [
        Prediction(7, "v", "q", WINDOWS[:10], SCORES[:10], saliency=(0.5,))
    ]


@pytest.mark.parametrize(
    ("format", "prediction", "message"),
    [
        ("ego4d", Prediction(7, "v", "q", WINDOWS), "ANNOTATION_INDEX"),
        ("ego4d", Prediction("a_0", "v", "q", None, saliency=(1,)), "needs windows"),
        ("qvhighlights", Prediction("val_0", "v", "q", WINDOWS, SCORES), "whole numbers"),
        ("qvhighlights", Prediction(7, "v", "q", WINDOWS), "a score for each"),
        ("ego", Prediction(7, "v", "q", WINDOWS), "did you mean 'ego4d'"),
    ],
)
def test_what_a_server_would_refuse_is_not_written(tmp_path, format, prediction, message):
    with pytest.raises(InputError, match=message):
        write_predictions(tmp_path / "p", [prediction], format)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"challenge": "ego4d_moments", "results": []}, "has 'challenge' 'ego4d_nlq_challenge', not"),
        ({"qid": 1, "pred_relevant_windows": [[1, 2], [3, 4, 0.9]]}, "must all be"),
        ({"qid": 1, "pred_relevant_windows": [[1, True]]}, "finite number"),
    ],
)
def test_broken_predictions(tmp_path, record, message):
    (tmp_path / "p").write_text(json.dumps(record))
    with pytest.raises(InputError, match=message):
        read_predictions(tmp_path / "p")


@pytest.mark.parametrize("header", [{"version": "1.0"}, {}])
def test_ego4ds_results_need_no_header(tmp_path, header):
    result = {"clip_uid": "c", "annotation_uid": "a", "query_idx": 2, "predicted_times": [[3, 9]]}
    (tmp_path / "p").write_text(json.dumps(header | {"results": [result]}))
    assert read_predictions(tmp_path / "p") == [Prediction("a_2", "c", None, ((3, 9),))]
