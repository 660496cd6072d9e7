"""Tuning's logic, with a fake timer. Unless a test says so, no kernel runs."""

import importlib
import json
from types import SimpleNamespace

import pytest
import torch

from tests.support.contract import check
from tests.support.targets import Target

triton = pytest.importorskip("triton", reason="needs Triton, which exists only for Linux")

from triton.runtime.errors import OutOfResources  # noqa: E402
from vtgfast.kernels import launch, tile_cache, tiles, tuning  # noqa: E402

from tests.kernels import offline  # noqa: E402

TUNED = ("word_gate", "codebook_assign", "soft_assign", "conv_pyramid", "normed_linear")
TARGET = Target("triton", "cpu")
KERNEL = "normed_linear_apply"
FIRST, SECOND, THIRD = (tile.constants() for tile in tiles.TILES[KERNEL].half)

pytestmark = [*TARGET.marks, pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter")]


def tuner(op):
    return importlib.import_module(f"vtgfast.kernels.{op}")._TUNER


@pytest.fixture
def card(monkeypatch, tmp_path):
    """A card on which KERNEL is fastest with its SECOND tile, and all other tiles are alike."""
    card = SimpleNamespace(name="a card", capturing=False, timed=[], started=[], folder=tmp_path / "tiles")
    card.times, card.too_large, card.really_start = [1.0, 0.5, 0.8], [], launch.Kernel.start

    def time(launches):
        card.timed.append(launches)
        kernel, _, _, constants = launches[0]
        return card.times[[FIRST, SECOND, THIRD].index(constants)] if kernel.name == KERNEL else 1.0

    def start(kernel, programs, arguments, constants):
        if kernel.name == KERNEL and constants in card.too_large:
            raise OutOfResources(2, 1, "shared memory")
        card.started.append((kernel.name, constants))

    def new_process():
        for op in TUNED:
            monkeypatch.setattr(tuner(op), "_chosen", {})

    card.new_process = new_process
    new_process()
    monkeypatch.delenv("VTGFAST_TUNE")
    monkeypatch.setenv("VTGFAST_CACHE", str(tmp_path))
    monkeypatch.setattr(tuning, "_can_time", lambda x: True)
    monkeypatch.setattr(tuning, "_capturing", lambda: card.capturing)
    monkeypatch.setattr(tuning, "_card", lambda device: card.name)
    monkeypatch.setattr(tuning, "_time", time)
    monkeypatch.setattr(launch.Kernel, "start", start)
    return card


def call(card, op="normed_linear", dtype=torch.float16, **sizes):
    """Both passes. Returns the tile that KERNEL ran with last, and whether anything was timed."""
    card.timed.clear()
    offline.run(op, *offline.calls(dtype, **sizes)[op])
    return dict(card.started).get(KERNEL), bool(card.timed)


def test_the_fastest_tile_is_chosen_once_and_found_by_the_next_process(card):
    assert call(card) == (SECOND, True)
    assert call(card) == (SECOND, False)
    card.new_process()
    assert call(card) == (SECOND, False)
    assert [path.suffix for path in card.folder.iterdir()] == [".json"] * 2  # one for each pass


def test_a_tile_that_is_barely_faster_is_not_chosen(card):
    card.times = [1.0, 0.99, 0.98]
    assert call(card) == (FIRST, True)


@pytest.mark.parametrize(("too_large", "chosen"), [([SECOND], THIRD), ([FIRST, THIRD], SECOND)])
def test_a_tile_that_does_not_fit_is_skipped(card, too_large, chosen):
    card.too_large = too_large
    assert call(card) == (chosen, True)


def test_where_no_tile_fits_the_call_says_so(card):
    card.too_large = [FIRST, SECOND, THIRD]
    with pytest.raises(OutOfResources):
        call(card)


@pytest.mark.parametrize("op", TUNED)
def test_a_new_length_tunes_nothing_and_launches_nothing_new(card, op):
    assert call(card, op, frames=1, words=1)[1]
    known = list(card.started)
    # The second is past the limit on `soft_assign`'s weights, and also has more codes.
    offline.run(op, *offline.calls(torch.float16, frames=200, words=40)[op])
    card.timed.clear()
    offline.run(op, *offline.calls(torch.float16, frames=7201)[op.replace("soft_assign", "soft_assign:lean")])
    assert not card.timed
    assert all(started in known for started in card.started)


@pytest.mark.parametrize("op", TUNED)
def test_the_first_calls_size_does_not_reach_the_trials(card, op):
    def trials(**sizes):
        card.name = str(sizes)
        card.new_process()
        assert call(card, op, **sizes)[1]
        return [(launch.kernel.name, launch.programs) for launches in card.timed for launch in launches]

    assert trials(frames=1, words=1) == trials(frames=240, words=25)


def test_every_kernel_in_the_table_is_tuned(card):
    names = set()
    for op in TUNED:
        call(card, op)
        names |= {launches[0].kernel.name for launches in card.timed}
    assert names == tiles.TILES.keys()


def test_a_capture_takes_what_is_known_and_tunes_nothing(card):
    card.capturing = True
    assert call(card) == (FIRST, False)
    assert not card.folder.exists()
    card.capturing = False
    assert call(card) == (SECOND, True)
    card.capturing = True
    assert call(card) == (SECOND, False)


def test_the_variable_turns_it_off(card, monkeypatch):
    call(card)
    monkeypatch.setenv("VTGFAST_TUNE", "0")
    assert call(card) == (FIRST, False)


def test_a_new_dropout_rate_tunes_nothing(card):
    call(card)
    card.timed.clear()
    offline.run("normed_linear", offline.calls(torch.float16)["normed_linear"][0], (False, 0.1))
    assert not card.timed


@pytest.mark.parametrize("change", ["card", "triton", "source", "width", "dtype"])
def test_a_choice_is_not_reused_for_another(card, monkeypatch, change):
    call(card)
    card.new_process()
    if change == "card":
        card.name = "another card"
    elif change == "triton":
        monkeypatch.setattr(triton, "__version__", "0.0")
    elif change == "source":
        monkeypatch.setattr(tile_cache, "_source_digest", lambda: "edited")
    assert call(card, **{"width": {"width": 512}, "dtype": {"dtype": torch.bfloat16}}.get(change, {}))[1]


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:40],
        lambda text: b"\xff\xfe\x00",
        lambda text: b"[]",
        lambda text: b"{}",
        lambda text: json.dumps(json.loads(text) | {KERNEL: 7}).encode(),
        lambda text: json.dumps(json.loads(text) | {KERNEL: [3, 256, 32, 8, 3, 1]}).encode(),
    ],
)
def test_a_damaged_file_is_replaced(card, damage):
    call(card)
    for path in card.folder.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    for timed in (True, False):
        card.new_process()
        assert call(card) == (SECOND, timed)


def test_an_unwritable_cache_costs_one_tuning_a_process(card):
    card.folder.touch()
    assert call(card) == (SECOND, True)
    assert call(card) == (SECOND, False)


@pytest.mark.parametrize(("variable", "place"), [("XDG_CACHE_HOME", "vtgfast"), ("HOME", ".cache/vtgfast")])
def test_the_default_folders(card, monkeypatch, tmp_path, variable, place):
    monkeypatch.delenv("VTGFAST_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv(variable, str(tmp_path))
    call(card)
    assert list((tmp_path / place / "tiles").glob("*.json"))


def test_with_no_memory_for_trials_the_table_serves_and_is_not_stored(card, monkeypatch):
    def refuse(x, lengths):
        raise torch.cuda.OutOfMemoryError

    monkeypatch.setattr(tuning, "_stand_in", refuse)
    assert call(card) == (FIRST, False)
    assert not card.folder.exists()


@pytest.mark.parametrize("op", [*(pytest.param(op, marks=pytest.mark.full) for op in TUNED[:-1]), TUNED[-1]])
def test_trials_that_really_run_leave_the_call_right(card, monkeypatch, op):
    def time(launches):
        card.timed.append(launches)
        for each in launches:
            each.start()
        return 1 / len(card.timed)  # the last candidate wins

    monkeypatch.setattr(launch.Kernel, "start", card.really_start)
    monkeypatch.setattr(tuning, "_time", time)
    monkeypatch.setattr(tuner(op), "_examples", [{"B": 1, "T": 8, "N": 2, "P": 2, "K": 3}])
    with TARGET.forced():
        check(importlib.import_module(f"tests.support.ops.{op}").OP, TARGET)
    assert card.timed


def test_the_candidates_are_few_and_agree_on_what_the_passes_share():
    for kind in tiles.Choices._fields:
        of = {name: getattr(choices, kind) for name, choices in tiles.TILES.items()}
        assert all(len(set(some)) == len(some) <= 3 for some in of.values())
        lean = [*of["soft_assign_mix"], *of["soft_assign_frames_backward"], *of["soft_assign_codes_backward"]]
        assert {(tile.k, tile.m >= 64) for tile in lean} == {(lean[0].k, kind == "hopper")}
        assert all(16 % tile.m == 0 for tile in of["word_gate_score_backward"])
