import json

import numpy as np

from vtgfast.metrics import evaluate


def test_the_annotators_own_mean_rating_scores_what_the_docs_say(data_dir, tmp_path):
    truth = data_dir / "tvsum" / "val.jsonl"
    rows = [json.loads(line) for line in truth.read_text(encoding="utf-8").splitlines()]
    means = [{"qid": row["qid"], "pred_saliency_scores": np.mean(row["label"], 1).tolist()} for row in rows]
    (tmp_path / "means.jsonl").write_text("\n".join(map(json.dumps, means)))
    assert evaluate(tmp_path / "means.jsonl", truth, protocol="tvsum")["mAP"] == 84.35
