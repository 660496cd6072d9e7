import json

import numpy as np
import pytest

from benchmarks.bias import experiment
from benchmarks.bias.montage import slot_of, splice

WORDS = ["door", "cup", "book", "light", "shoes"]


@pytest.fixture
def data(tmp_path):
    """Frame t of video v holds (v, t)."""
    folder = tmp_path / "data"
    (folder / "clip").mkdir(parents=True)
    for name, videos in (("train", range(20)), ("val", range(20, 26))):
        lines = []
        for v in videos:
            np.savez(folder / "clip" / f"{v}.npz", features=np.float32([(v, t) for t in range(9)]))
            window = [8.5, 12] if v == 0 else [1.5, 3.2 + v % 4]
            query = {"qid": v, "vid": str(v), "query": f"The {WORDS[v % 5]}.", "duration": 9}
            lines.append(json.dumps(query | {"relevant_windows": [window]}) + "\n")
        (folder / f"{name}.jsonl").write_text("".join(lines))
    (folder / "glove.300d.txt").write_text("".join(f"{word} {i} 1\n" for i, word in enumerate(WORDS)))
    return folder


@pytest.mark.parametrize("biased", [True, False])
def test_a_moment_lies_among_three_of_other_videos(data, tmp_path, biased):
    follows_word = []
    for line in splice(data / "train.jsonl", data / "clip", tmp_path, biased).read_text().splitlines():
        query = json.loads(line)
        v, [(start, end)] = query["qid"], query["relevant_windows"]
        sources, times = np.load(tmp_path / "features" / f"{query['vid']}.npy").T
        assert (len(sources), len(set(sources))) == (query["duration"], 4)
        assert np.flatnonzero(sources == v).tolist() == list(range(start, end))
        assert times[start:end].tolist() == ([7, 8] if v == 0 else list(range(1, 4 + v % 4)))
        follows_word.append(len(set(sources[:start])) == slot_of(query["query"]))
    assert all(follows_word) if biased else np.mean(follows_word) < 0.6


def test_finished_runs_are_skipped_and_stale_ones_refused(data, tmp_path, capsys, monkeypatch):
    out = tmp_path / "out"
    arguments = ["--data", str(data), "--out", str(out), "--rows", "four-losses", "--seeds", "2", "--epochs"]
    assert experiment.main([*arguments, "1"]) == 0
    table = capsys.readouterr().out
    scores = [json.loads(path.read_text())["last"]["mIoU"] for path in out.glob("*/summary.json")]
    assert f"{np.mean(scores):.1f} ± {np.std(scores, ddof=1):.1f}" in table

    (out / "four-losses-1" / "summary.json").unlink()
    trained, train = [], experiment.train
    monkeypatch.setattr(experiment, "train", lambda *a, **k: (trained.append(k["out"].name), train(*a, **k)))
    experiment.main([*arguments, "1"])
    assert (trained, capsys.readouterr().out) == (["four-losses-1"], table)

    with pytest.raises(SystemExit):
        experiment.main([*arguments, "2"])
    assert "another recipe" in capsys.readouterr().err

    labels = (data / "val.jsonl").read_text().splitlines()
    (data / "val.jsonl").write_text("\n".join(labels[1:]))
    with pytest.raises(SystemExit):
        experiment.main([*arguments, "1"])
    assert "other data" in capsys.readouterr().err
