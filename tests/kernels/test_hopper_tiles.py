"""The interpreter takes the other GPUs' tiles, so Hopper's get a case of their own, over one tile tall."""

import importlib

import pytest
import torch

from tests.support.contract import check
from tests.support.targets import Target

pytest.importorskip("triton", reason="needs Triton, which exists only for Linux")

TARGET = Target("triton", "cpu")
SIZES = {
    "word_gate": {"B": 2, "T": 70, "N": 3, "D": 24},
    "codebook_assign": {"B": 2, "T": 70, "K": 140, "D": 24},
    "soft_assign": {"B": 2, "T": 70, "K": 140, "D": 24},
    "conv_pyramid": {"B": 2, "T": 70, "D": 24},
    "normed_linear": {"B": 2, "T": 23, "C": 70, "D": 24},
}
pytestmark = [*TARGET.marks, pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter")]


@pytest.mark.parametrize("name", SIZES)
def test_hopper_tiles_give_the_reference(name, monkeypatch):
    from vtgfast.kernels import tiles

    monkeypatch.setattr(tiles, "gpu", lambda device: tiles.Gpu(hopper=True, processors=4))
    op = importlib.import_module(f"tests.support.ops.{name}").OP
    with TARGET.forced():
        check(op, TARGET, dtype=torch.float16, **SIZES[name])
