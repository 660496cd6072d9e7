import json
import subprocess
import sys

import pytest

from vtgfast.cli import main
from vtgfast.ops import backends

SMALL = ["--set", "model.hidden_size=4", "--set", "synthetic.frames=20", "--set", "batch_size=8"]
SHORT = [*SMALL, "--set", "epochs=2", "--set", "synthetic.videos=15"]


def python(*arguments):
    done = subprocess.run([sys.executable, "-m", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def call(capsys, *arguments):
    assert main(list(map(str, arguments))) == 0
    return capsys.readouterr().out


def repeat_validation(capsys, run, truth, features):
    out = run / "predictions.jsonl"
    python("vtgfast", "predict", run, "--queries", truth, "--features", features, "--out", out)
    return json.loads(call(capsys, "evaluate", "--predictions", out, "--truth", truth, "--json"))


def test_a_new_process_repeats_a_runs_scores(tmp_path, capsys):
    outcome = json.loads(python("vtgfast.train", "--out", tmp_path, "--json", *SHORT))
    report = repeat_validation(
        capsys, tmp_path, tmp_path / "synthetic/val.jsonl", tmp_path / "synthetic/features"
    )
    assert report == {"protocol": "standard", "queries": 6, **outcome["best"]}


@pytest.mark.full
def test_span_beats_the_blind_baselines_on_charades(data_dir, tmp_path, capsys):
    data = data_dir / "charades-small"
    files = ["--train", data / "train.jsonl", "--val", data / "val.jsonl", "--text", data / "glove.300d.txt"]
    arguments = ["train", "span", *files, "--features", data / "clip", "--out", tmp_path, "--json"]
    outcome = json.loads(call(capsys, *arguments))
    report = repeat_validation(capsys, tmp_path, data / "val.jsonl", data / "clip")
    assert report.items() >= outcome["best"].items()
    for blind in outcome["baselines"].values():
        assert report["R1@0.5"] > blind["R1@0.5"]
        assert report["mIoU"] > blind["mIoU"]


def test_train_ends_with_the_model_beside_the_baselines(tmp_path, capsys):
    out = call(capsys, "train", "--out", tmp_path, *SHORT)
    for part in ("Synthetic", "best (epoch", "last (epoch 2)", "best fixed window", "words alone", "R1@0.5"):
        assert part in out


def test_profile_prints_phases_and_ops(tmp_path, capsys):
    out = call(capsys, "profile", "span", "--steps", 1, "--out", tmp_path / "trace.json", *SMALL)
    for part in ("synthetic", "optimizer", "word_gate.backward", "trace.json"):
        assert part in out


def test_info_names_each_ops_back_end(capsys):
    found = json.loads(call(capsys, "info", "--json"))
    assert found["ops"]["cpu"].keys() == backends.OFFERED.keys()
    assert (found["instruction_set"] is None) == ("cpu" in found["missing"])
    assert "word_gate" in call(capsys, "info")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train spam", "did you mean 'span'"),
        ("train --train absent.jsonl", "both --train and --features"),
        ("train --train absent.jsonl --features .", "absent.jsonl: No such file"),
        ("train --resume", "needs --out"),
        ("train --device cuda:99", "PyTorch sees"),
        ("train --out file/run", "Not a directory"),
        ("predict . --queries q --features . --out p", "not a run folder"),
        ("evaluate --predictions file", "file, line 1: not valid JSON"),
        ("evaluate --predictions file --protocol shufling", "did you mean 'shuffling'"),
        ("profile span --steps 0", "at least 1"),
    ],
)
def test_a_mistake_gives_one_line_and_status_2(tmp_path, monkeypatch, capsys, command, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("text")
    assert main(command.split()) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
