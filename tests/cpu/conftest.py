import pytest
import torch

from vtgfast.ops import native
from vtgfast.ops.cpu import instruction_sets


@pytest.fixture
def kernels():
    """The compiled functions. Without the build this fails, so that a broken one cannot pass for a skip."""
    return native.module().cpu


@pytest.fixture(params=instruction_sets() or ["baseline"])
def isa(request, monkeypatch):
    monkeypatch.setenv("VTGFAST_ISA", request.param)
    return request.param


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
