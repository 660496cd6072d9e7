"""A user's own options and model, from `train` to the commands in another process."""

import dataclasses
import enum
import importlib
import json
import shutil
import sys
from pathlib import Path
from typing import Literal
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.training.small import small_data
from vtgfast.cli import main
from vtgfast.data import InputError
from vtgfast.models import FAMILIES, ShuffleOptions, SpanModel, SpanOptions
from vtgfast.runs.recipe import parse_setting
from vtgfast.training import LoadedRun, Recipe, load_recipe, predict, train

PACKAGE = """
import dataclasses
from vtgfast.models import SpanModel, SpanOptions

class Model(SpanModel):
    def losses(self, batch):
        return {"own": sum(super().losses(batch).values())}

@dataclasses.dataclass(frozen=True)
class Options(SpanOptions):
    family: str = "packaged"

    def build(self, feature_size, word_size, grid=()):
        return Model(feature_size, word_size, self)
"""


@pytest.fixture(autouse=True)
def _families():
    with mock.patch.dict(FAMILIES):
        yield
    sys.modules.pop("own_package", None)


class OwnModel(SpanModel):
    def losses(self, batch):
        return {"own": sum(super().losses(batch).values())}


@dataclasses.dataclass(frozen=True)
class Unnamed(SpanOptions):
    def build(self, feature_size, word_size, grid=()):
        return OwnModel(feature_size, word_size, self)


class Mode(enum.Enum):
    FAST = "fast"
    SLOW = "slow"


@dataclasses.dataclass(frozen=True)
class Layer:
    width: int = 1
    name: str | None = None


@dataclasses.dataclass(frozen=True)
class Everything(Unnamed):
    family: str = "everything"
    k: int | None = 3
    sizes: list[int] = dataclasses.field(default_factory=lambda: [1, 2])
    gaps: tuple[float | None, ...] = ()
    margin: float = -0.5
    note: str | None = "none"
    weights: dict[str, float] = dataclasses.field(default_factory=lambda: {"a": 1.0})
    kind: Literal[1, 2] = 1
    mode: Mode = Mode.FAST
    path: Path = Path("a/b")
    layers: tuple[Layer, ...] = ()
    first: Layer = Layer(5, "x")
    second: Layer | None = Layer(6, "y")
    third: Layer | None = None
    untyped: object = Layer()
    share: Literal[0.5, 1.0] = 0.5
    either: tuple[int, ...] | tuple[str, ...] = ()
    place: str | Path = "a"
    strides: tuple[int] = (1, 2, 4)
    epochs: int = 1


def small(options):
    return Recipe(epochs=1, model=dataclasses.replace(options, hidden_size=8, blocks=1))


def test_a_subclass_trains_its_own_model_and_is_never_taken_for_the_stock_one(tmp_path):
    data = small_data(tmp_path)
    outcome = train(small(Unnamed()), out=tmp_path / "run", **data)
    assert list(outcome.history[0]["losses"]) == ["own"]
    assert type(LoadedRun(outcome.run).model) is OwnModel
    assert FAMILIES["span"] is SpanOptions
    del FAMILIES["Unnamed"]  # as in a new process
    with pytest.raises(InputError, match=r"model\.family 'Unnamed' is unknown.*entry point"):
        LoadedRun(outcome.run)
    FAMILIES["Unnamed"] = Unnamed
    resumed = train(out=outcome.run, resume=True, settings={"epochs": 2})
    assert list(resumed.history[1]["losses"]) == ["own"]


def test_the_commands_open_a_family_that_a_package_registers(tmp_path, monkeypatch, capsys):
    data = small_data(tmp_path)
    (tmp_path / "own_package.py").write_text(PACKAGE)
    monkeypatch.syspath_prepend(tmp_path)
    options = importlib.import_module("own_package").Options()
    run = train(small(options), out=tmp_path / "run", **data).run
    expected = predict(run, queries=data["val"], features=data["features"], out=tmp_path / "expected.jsonl")
    del FAMILIES["packaged"], sys.modules["own_package"]

    out = tmp_path / "out.jsonl"
    command = ["predict", run, "--queries", data["val"], "--features", *data["features"], "--out", str(out)]
    assert main(command) == 2
    assert "own_package" not in sys.modules

    (info := tmp_path / "site/own-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: own\nVersion: 1\n")
    points = "packaged = own_package:Options\nbroken = own_package:Gone\nother = own_package:Model"
    (info / "entry_points.txt").write_text(f"[vtgfast.families]\n{points}\n")
    monkeypatch.syspath_prepend(info.parent)
    assert main(command) == 0
    assert len(expected) == 8
    assert out.read_text() == (tmp_path / "expected.jsonl").read_text()
    for name, message in [("broken", "cannot be imported"), ("other", "not a subclass")]:
        with pytest.raises(InputError, match=message):
            load_recipe("span", {"model.family": name})


@pytest.mark.parametrize("family", ["own_package:Options", "own_package.Options", "own_package"])
def test_a_recipe_cannot_name_code_to_import(tmp_path, monkeypatch, family):
    (tmp_path / "own_package.py").write_text(PACKAGE)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match="is unknown"):
        load_recipe("span", {"model.family": family})
    assert "own_package" not in sys.modules


FLOATS, TEXT = st.floats(allow_nan=False), st.text(st.characters(codec="utf-8"))


@given(
    options=st.builds(
        Everything,
        k=st.none() | st.integers(-(2**63), 2**63 - 1),
        sizes=st.lists(st.integers(-9, 9)),
        gaps=st.lists(st.none() | FLOATS).map(tuple),
        margin=FLOATS,
        note=st.none() | TEXT | st.sampled_from(["none", "\\ud83d\\udc08", "\r\n\ufeff\0", "\U0001f408"]),
        weights=st.dictionaries(TEXT | st.just("a.b"), FLOATS),
        kind=st.sampled_from([1, 2]),
        mode=st.sampled_from(Mode),
        layers=st.lists(st.builds(Layer, name=st.none() | TEXT)).map(tuple),
        second=st.none() | st.builds(Layer, width=st.integers(0, 9)),
        third=st.none() | st.builds(Layer, width=st.integers(0, 9)),
        share=st.sampled_from([0.5, 1.0]),
        either=st.sampled_from([(1,), ("a",)]),
        first=st.builds(Layer, width=st.integers(-9, 9)),
    ),
    domain=TEXT,
)
def test_any_ordinary_field_reads_back(tmp_path_factory, options, domain):
    recipe, path = Recipe(model=options, domain=domain), tmp_path_factory.getbasetemp() / "recipe.toml"
    assert load_recipe(recipe) == recipe
    path.write_text(recipe.to_toml(), encoding="utf-8")
    assert load_recipe(path) == recipe


def test_such_fields_are_set_trained_and_resumed(tmp_path):
    given = ["model.k={none=true}", "model.sizes=[-4]", "model.weights={'b.c'=2}", "model.first.width=7"]
    settings = dict(map(parse_setting, given)) | {"model.margin": np.float32(2), "model.second.width": 1}
    settings["model.place"] = type("Text", (str,), {})("b")
    run = train(small(Everything()), out=tmp_path / "run", settings=settings, **small_data(tmp_path)).run
    assert len(train(out=run, resume=True, settings={"epochs": 2}).history) == 2
    found = LoadedRun(run).recipe.model
    assert (found.k, found.sizes, found.weights, found.margin) == (None, [-4], {"b.c": 2}, 2)
    assert (found.first, found.second, found.place) == (Layer(7, "x"), Layer(1, "y"), "b")
    for key in ("model.k", "model.epochs"):
        with pytest.raises(InputError, match=rf"not {key} \(from"):
            train(out=run, resume=True, settings={key: 2})


@dataclasses.dataclass(frozen=True)
class OwnShuffle(ShuffleOptions):
    pass


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": "3"}, r"model\.k must be a whole number, or \{none=true\}"),
        ({"sizes": [1.5]}, "a list with each a whole number"),
        ({"note": "\udc80"}, "model.note has a value that a recipe file cannot hold"),
        ({"note": print}, "model.note has a value that a recipe file cannot hold"),
        ({"shuffle": OwnShuffle()}, "model.shuffle is a OwnShuffle"),
    ],
)
def test_what_could_not_be_read_back_is_refused_before_training(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        train(Recipe(model=Everything(**changes)), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_stored_recipe_may_spell_an_emoji_as_json_does(tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / "fixtures/runs-1/span", tmp_path / "run")
    text = (run / "recipe.toml").read_text().replace('domain = ""', "domain = " + json.dumps("a\U0001f408"))
    (run / "recipe.toml").write_text(text)
    assert LoadedRun(run).recipe.domain == "a\U0001f408"
