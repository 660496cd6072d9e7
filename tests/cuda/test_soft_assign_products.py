"""How many large products `soft_assign` asks of PyTorch. Only shapes matter, so no kernel runs."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from vtgfast.ops.cuda import soft_assign


class MultiplyAdds(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ in ("mm", "bmm", "addmm_"):
            self.count += args[-2].numel() * args[-1].shape[-1]
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(("frames", "products"), [(2048, 6), (2049, 7)], ids=["64 MiB", "more"])
def test_both_passes(frames, products):
    z, codebook = torch.empty(2, frames, 256, device="meta"), torch.empty(4096, 256, device="meta")
    inputs = [z, codebook, None, None, None]
    outputs, saved = soft_assign.allocate(inputs, True, 1.0)
    with mock.patch.object(soft_assign, "launcher"), MultiplyAdds() as found:
        soft_assign.forward(inputs, outputs, saved, 1.0)
        soft_assign.backward(inputs, saved, outputs, [True, True, False, False, False], 1.0)
    assert round(found.count / (z.numel() * 4096)) == products
