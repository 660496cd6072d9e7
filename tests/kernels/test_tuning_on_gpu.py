"""Tuning with the real timer. The widths are small, to keep the compilations short."""

import importlib

import pytest
import torch

from tests.support.contract import check
from tests.support.gpu import Step
from tests.support.ops.normed_linear import OP
from tests.support.targets import Target

pytest.importorskip("triton", reason="needs Triton, which exists only for Linux")

from vtgfast.kernels import normed_linear, tuning

TARGET = Target("triton", "cuda")
pytestmark = pytest.mark.gpu


@pytest.fixture
def times(monkeypatch, tmp_path):
    """Turns tuning on, with an empty cache, and lists the times that it takes."""
    found, time = [], tuning._time

    def noting(launches):
        found.append(time(launches))
        return found[-1]

    monkeypatch.delenv("VTGFAST_TUNE")
    monkeypatch.setenv("VTGFAST_CACHE", str(tmp_path))
    monkeypatch.setattr(tuning, "_time", noting)
    monkeypatch.setattr(normed_linear._TUNER, "_chosen", {})
    with TARGET.forced():
        yield found


def test_a_capture_tunes_nothing_and_the_next_call_tunes_once(times, monkeypatch, tmp_path):
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with monkeypatch.context() as untuned, torch.cuda.stream(side):
        untuned.setenv("VTGFAST_TUNE", "0")
        step = Step(OP, OP.case(dtype=torch.float16))
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=side):
        results = step()
    graph.replay()
    OP.judge(step.case, results, "cuda")
    assert not times

    check(OP, TARGET, dtype=torch.float16)
    assert min(times) > 0
    assert len(list(tmp_path.glob("tiles/*.json"))) == 2

    # As a new process would find it.
    times.clear()
    normed_linear._TUNER._chosen.clear()
    check(OP, TARGET, dtype=torch.float16, T=300, N=50)
    assert not times


@pytest.mark.full
@pytest.mark.parametrize(
    "name", ["word_gate", "codebook_assign", "soft_assign", "conv_pyramid", "normed_linear"]
)
def test_tuned_tiles_are_right_at_the_papers_shapes(times, name):
    op = importlib.import_module(f"tests.support.ops.{name}").OP
    for recipe in op.papers.values():
        check(op, TARGET, dtype=torch.float16, **recipe)
    assert times
