import pytest
import torch

from vtgfast.models.dropout import Dropout


@pytest.mark.parametrize("rate", [0.0, 0.05, 0.3, 0.9])
def test_every_channel_is_dropped_at_the_rate_and_keeps_its_mean(rate):
    torch.manual_seed(0)
    x = torch.ones(40001, 7, requires_grad=True)
    y = Dropout(rate)(x)
    assert ((y == 0).double().mean(0) - rate).abs().max() < 0.01
    assert y.max().item() == pytest.approx(1 / (1 - rate), rel=1e-4)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


def test_inference_drops_nothing_and_half_stays_half():
    x = torch.ones(3, 5, dtype=torch.bfloat16)
    assert torch.equal(Dropout(0.5).eval()(x), x)
    assert Dropout(0.5)(x).dtype == x.dtype
