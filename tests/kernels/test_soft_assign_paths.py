"""Triton's `soft_assign` keeps its weights up to a limit, and above it computes them again."""

import pytest
import torch

from tests.support.contract import check, every_dtype
from tests.support.ops.soft_assign import OP
from tests.support.running import run
from tests.support.targets import Target

pytest.importorskip("triton", reason="needs Triton, which exists only for Linux")

from vtgfast.kernels import launch, soft_assign, soft_weights

TARGET = Target("triton", "cuda" if torch.cuda.is_available() else "cpu")
pytestmark = TARGET.marks


@pytest.fixture(autouse=True)
def _on_triton():
    with TARGET.forced():
        yield


@pytest.fixture(params=["kept", "lean"])
def path(request, monkeypatch):
    """Forces a path, and checks that it was the one that ran."""
    if request.param == "lean":
        monkeypatch.setattr(soft_weights, "MOST_BYTES", 0)
    started, start = set(), launch.Kernel.start

    def noting(kernel, *rest):
        started.add(kernel.name)
        start(kernel, *rest)

    monkeypatch.setattr(launch.Kernel, "start", noting)
    yield
    assert started & {"soft_assign_weigh", "soft_assign_mix"} == {
        "soft_assign_weigh" if request.param == "kept" else "soft_assign_mix"
    }


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize(
    "recipe",
    [
        {"K": 140, "dtype": torch.float16},
        {"B": 1, "T": 5, "mask": None, "softness": 1e-7},
        {"B": 1, "T": 5, "mask": "full", "scale": 1e3, "softness": None, "dtype": torch.float16},
        pytest.param(
            {**OP.gpu_variants["D256"], "T": 75, "K": 300, "dtype": torch.float16},
            marks=[pytest.mark.full] * TARGET.interpreted,
        ),
        *(
            pytest.param(recipe, marks=pytest.mark.full)
            for recipe in (
                {"B": 1, "T": 5, "K": 1031, "mask": "full"},
                {"B": 2, "T": 150, "mask": "lengths", "dtype": torch.float16},
                {"softness": 1e4},
                {"K": 1, "dtype": torch.float16},
                {"mask": "empty"},
                {"needs": ("z",)},
                {"needs": ("codebook",)},
                {**OP.gpu_variants["D515"], "B": 1, "dtype": torch.float16},
            )
        ),
    ],
    ids=str,
)
def test_both_paths_give_the_reference(recipe):
    check(OP, TARGET, **recipe)


@pytest.mark.full
@pytest.mark.usefixtures("path")
@every_dtype
@pytest.mark.parametrize("softness", [0.7, None])
def test_both_paths_take_large_features(dtype, softness):
    check(OP, TARGET, dtype=dtype, scale=1e3, softness=softness)


@pytest.mark.parametrize(("dtype", "most"), [(torch.float16, 2**15), (torch.float32, 2**14)], ids=str)
def test_weights_are_kept_up_to_64_mib_and_only_for_training(dtype, most):
    def largest(frames, training=True):
        inputs = [torch.empty(shape, dtype=dtype, device="meta") for shape in ((1, frames, 8), (1024, 8))]
        return max(x.nbytes for x in soft_assign.allocate(inputs, training, 1.0)[1])

    assert largest(most) == 64 * 2**20
    assert largest(most + 1) < 2 * 2**20
    assert largest(most, training=False) < 2 * 2**20


@pytest.mark.full
def test_a_dynamic_graph_is_right_on_both_sides_of_the_limit(monkeypatch):
    monkeypatch.setattr(soft_weights, "MOST_BYTES", 3 * 6 * 128 * 4)
    cases = [OP.case(T=frames) for frames in (6, 7)]
    torch._dynamo.reset()
    compiled = torch.compile(OP.bind(OP.public, cases[0]), fullgraph=True, dynamic=True, backend="aot_eager")
    for case in cases:
        OP.judge(case, run(compiled, case, TARGET.device, poison=False), TARGET.device)
