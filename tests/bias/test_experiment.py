import json

import numpy as np
import pytest

from benchmarks.bias import experiment
from benchmarks.bias.montage import slot_of, splice
from vtgfast.runs.recipe import load_recipe, recipe_keys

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


def test_the_table_has_the_runs_scores_and_other_data_is_refused(data, tmp_path, capsys):
    out = tmp_path / "out"
    arguments = [
        "--data",
        str(data),
        "--out",
        str(out),
        "--rows",
        "prior-start",
        "--seeds",
        "2",
        "--epochs",
        "1",
    ]
    assert experiment.main(arguments) == 0
    table = capsys.readouterr().out
    scores = [json.loads(path.read_text())["last"]["mIoU"] for path in out.glob("*/*/summary.json")]
    assert f"{np.mean(scores):.1f} ± {np.std(scores, ddof=1):.1f}" in table
    codes = [json.loads(path.read_text())["codes_in_use"] for path in out.glob("*/*/metrics.jsonl")]
    assert f"| {min(codes)} " in table

    experiment.main(arguments)
    assert capsys.readouterr().out == table

    labels = (data / "val.jsonl").read_text().splitlines()
    (data / "val.jsonl").write_text("\n".join(labels[1:]))
    with pytest.raises(SystemExit):
        experiment.main(arguments)
    assert "the queries differ" in capsys.readouterr().err


@pytest.mark.parametrize("row", experiment.ROWS, ids=lambda row: row.name)
def test_a_row_changes_its_own_keys_alone(row):
    given, base = (recipe_keys(load_recipe(row.recipe, {"model": model})) for model in (row.model, {}))
    own = {f"model.{table}.{key}": value for table, keys in row.model.items() for key, value in keys.items()}
    assert given == base | own
