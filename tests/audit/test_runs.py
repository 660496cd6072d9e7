import dataclasses
import json
import shutil

import numpy as np
import pytest
import torch

from tests.support import r2_tuning
from tests.training.small import MODEL, MQ, small, small_data
from vtgfast.cli import main
from vtgfast.data import InputError, Query, read_queries, write_queries
from vtgfast.data.synthetic import SyntheticOptions, write_synthetic
from vtgfast.training import audit, import_checkpoint, train

LEARN = MODEL | {"epochs": 6, "learning_rate": 0.01, "model.match_size": 32}


def fit(recipe, folder, data, settings):
    return train(recipe, out=folder / "run", settings=settings, device="cpu", **data)


def audited(run, data, **more):
    return audit(run, queries=data["val"], features=data["features"], device="cpu", **more)


def values(row):
    return {metric: estimate.value for metric, estimate in row.items()}


@pytest.fixture(scope="module")
def learnt(tmp_path_factory):
    folder = tmp_path_factory.mktemp("learnt")
    data = small_data(folder, videos=200)
    return data, fit("span", folder, data, LEARN)


def test_a_model_that_looks_is_told_from_one_trained_on_zeroed_features(learnt, tmp_path):
    data, seeing = learnt
    for path in shutil.copytree(data["features"][0], tmp_path / "zeros").iterdir():
        np.save(path, 0 * np.load(path))
    zeroed = data | {"features": tmp_path / "zeros"}
    blind = fit("span", tmp_path, zeroed, LEARN)

    looks = audited(seeing.run, data)
    assert looks.verdict == "looks"
    assert min(looks.drop.low, looks.margin.low) > 25
    assert audited(seeing.run, data, checkpoint="last").notes == []
    ignores = audited(blind.run, zeroed)
    assert (ignores.verdict, ignores.drop.value, ignores.scrambling.changed) == ("ignores", 0, 0)
    assert ignores.margin.low < 0
    # Real features disturb the blind model, which is not the same as being looked at.
    disturbed = audited(blind.run, data, trust_features=True)
    assert disturbed.verdict in ("ignores", "unclear")
    assert disturbed.drop.low <= 0


def test_the_command_repeats_the_runs_scores_and_writes_the_page(learnt, tmp_path, capsys):
    data, outcome = learnt
    command = ["audit", outcome.run, "--queries", data["val"], "--features", *data["features"]]
    command += ["--device", "cpu", "--out", str(tmp_path / "audit.html"), "--words", "DOOR,", "zebra"]
    assert main([*command, "--json"]) == 0
    printed = capsys.readouterr()
    found = json.loads(printed.out)
    for name, scores in {"real": outcome.best, **outcome.baselines}.items():
        assert {m: s["value"] for m, s in found["scores"][name].items()}.items() <= scores.items()
    assert found["training_labels"] == data["train"]
    assert [note.split(",")[0] for note in found["notes"]] == ["These videos chose the best epoch"]
    doors = sum("door" in query.text for query in read_queries(data["train"]))
    assert [(m["word"], m["queries"]) for m in found["maps"]["named"]] == [("door", doors), ("zebra", 0)]
    assert "no query with a window has zebra" in printed.err
    assert sum(found["lengths"]["true"]) == sum(found["lengths"]["predicted"]) == found["queries"] == 80

    ious = [example["answer"]["score"] for example in found["examples"]]
    assert ious == sorted(ious, reverse=True) != ious[::-1]
    best = found["examples"][0]
    (start, end), peak = best["windows"][0], np.argmax(best["answer"]["curve"]["values"])
    assert start <= peak < end

    assert main(command) == 0
    assert found["sentence"] in capsys.readouterr().out.splitlines()
    assert found["sentence"] in (tmp_path / "audit.html").read_text(encoding="utf-8")


def test_a_moved_run_does_without_its_training_file_or_is_given_it(tmp_path):
    data = small_data(tmp_path, videos=30)
    outcome = fit("span", tmp_path, data, MODEL | {"epochs": 1})
    run, labels = (shutil.move(path, f"{path}.moved") for path in (outcome.run, data["train"]))
    alone, given = audited(run, data), audited(run, data, train=labels)
    assert (alone.training_labels, alone.maps.overall.queries) == (None, 12)
    assert "the audited labels stand in" in alone.notes[0]
    assert alone.scores["real"] == given.scores["real"]
    assert values(given.scores["words_only"]).items() <= outcome.baselines["words_only"].items()
    assert (
        "24 of 24 videos are in the training set"
        in audited(run, {**data, "val": labels}, train=labels).notes[0]
    )


def test_labels_without_durations_take_those_of_the_features(tmp_path):
    data = small_data(tmp_path, videos=30) | {"fps": 1}
    for path in (data["train"], data["val"]):
        write_queries(path, [dataclasses.replace(query, duration=None) for query in read_queries(path)])
    outcome = fit("span", tmp_path, data, MODEL | {"epochs": 1})
    found = audited(outcome.run, data | {"features": shutil.move(data["features"][0], tmp_path / "moved")})
    assert found.training_labels == data["train"]
    assert values(found.scores["fixed_window"]).items() <= outcome.baselines["fixed_window"].items()


@pytest.mark.parametrize("recipe", ["shuffle", "mq", "mq-shuffle"])
def test_every_family_on_videos_longer_than_it_was_trained_on(tmp_path, recipe):
    data = small_data(tmp_path, videos=5, frames=900)
    outcome = fit(recipe, tmp_path, data, small(recipe) | {"epochs": 1, "features.max_frames": 128})
    found = audited(outcome.run, data, out=tmp_path / "audit.html")
    assert values(found.scores["real"]).items() <= outcome.best.items()
    assert (found.verdict, found.videos, found.drop.low, found.scrambling.frames) == ("unclear", 1, None, 24)
    for example in found.examples:
        assert (len(example.answer.curve.values), example.answer.curve.end) == (400, example.duration)
        assert example.answer.curve != example.scrambled.curve


@pytest.mark.parametrize(
    ("recipe", "protocol", "domains"),
    [("mq-tvsum", "tvsum", ("PK", "VT", "VT")), ("mq-youtube", "youtube", ("dog",))],
)
def test_saliency_runs_over_domains(tmp_path, recipe, protocol, domains):
    sources = write_synthetic(tmp_path, SyntheticOptions(25, 20, 16, 3, 16), protocol)
    for path in (sources.train, sources.val):
        rows = enumerate(read_queries(path, ratings=protocol))
        write_queries(path, [dataclasses.replace(q, domain=domains[i // 2 % len(domains)]) for i, q in rows])
    data = {name: getattr(sources, name) for name in ("train", "val", "features", "text")}
    outcome = fit(recipe, tmp_path, data, MQ | {"epochs": 1})
    found = audited(outcome.run, data, out=tmp_path / "audit.html")
    assert list(found.scores) == ["real", "scrambled", "position_only", "random"]
    assert found.scores["real"]["mAP"].value == pytest.approx(outcome.best["mAP"], abs=0.011)
    each = {name: part.best["mAP"] for name, part in outcome.domains.items() if len(domains) > 1}
    assert {name: row["real"] for name, row in found.domains.items()} == each
    assert (found.lengths, found.maps, found.examples[0].unit) == (None, None, "clips")
    with pytest.raises(InputError, match="--protocol standard cannot score a run"):
        audited(outcome.run, data, protocol="standard")


def test_an_imported_run(tmp_path):
    torch.save(r2_tuning.random_checkpoint(), tmp_path / "model.pth")
    shape = {"model.width": 16, "model.heads": 2}
    import_checkpoint(tmp_path / "model.pth", recipe="mq-tacos", out=tmp_path / "run", settings=shape)
    rng = np.random.default_rng(0)
    for qid in range(6):
        np.save(tmp_path / f"v{qid}.npy", rng.normal(size=(12, 4, 50, 8)).astype(np.float16))
        np.save(tmp_path / f"{qid}.npy", rng.normal(size=(5, 4, 6)).astype(np.float16))
    write_queries(tmp_path / "q.jsonl", [Query(qid, f"v{qid}", "x", 24, ((0, 6),)) for qid in range(6)])
    found = audited(tmp_path / "run", {"val": tmp_path / "q.jsonl", "features": tmp_path}, text=tmp_path)
    assert found.scores["fixed_window"]["R1@0.5"].value == 100
    assert found.notes[0].startswith("The run does not say what it was trained on")
    assert found.examples[0].answer.curve.end == 24


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scramble": 20}, "40 of 40 videos are too short to scramble in pieces of 20 frames"),
        ({"scramble": 0}, "--scramble must be 1 or more"),
        ({"seed": -1}, "--seed must be 0 or more"),
        ({"words": "?!"}, "has no letter"),
        ({"predictions": "p.jsonl"}, "either a run folder or --predictions"),
        ({"out": "."}, "--out must be a file"),
        ({"protocol": "qvhighlights"}, "cannot score a run that was trained for standard"),
    ],
)
def test_mistakes_are_explained(learnt, arguments, message):
    with pytest.raises(InputError, match=message):
        audited(learnt[1].run, learnt[0], **arguments)
