import pytest
import torch

from vtgfast.models.mq.adapter import Adapter
from vtgfast.models.mq.model import MQOptions


@pytest.mark.parametrize("time_features", [True, False])
def test_the_fused_map_equals_the_plain_modules(time_features):
    torch.manual_seed(0)
    adapter = Adapter(21, 5, 2, 3, MQOptions(width=16, heads=2, time_features=time_features)).eval()
    for weight in adapter.video_map.parameters():
        weight.detach().normal_(std=0.5)
    tokens, mask = torch.randn(2, 6, 3, 21).half(), torch.arange(6) < torch.tensor([[6], [4]])
    upstream = torch.randn(10, 3, 16)

    def results(form):
        mapped = form(tokens, mask)[mask]
        return mapped, *torch.autograd.grad(mapped, list(adapter.video_map.parameters()), upstream)

    torch.testing.assert_close(
        results(adapter.map_video), results(adapter.map_video_unfused), rtol=1e-4, atol=1e-4
    )


def test_the_fused_map_drops_as_much_as_the_plain_modules():
    torch.manual_seed(0)
    adapter = Adapter(21, 5, 2, 3, MQOptions(width=16, heads=2, dropout=0.35))
    tokens, mask = torch.randn(1, 1, 1, 21).expand(1, 1, 20000, 21), torch.ones(1, 1, dtype=torch.bool)
    fused, plain = (form(tokens, mask)[0, 0] for form in (adapter.map_video, adapter.map_video_unfused))
    torch.testing.assert_close(torch.std_mean(fused, 0), torch.std_mean(plain, 0), rtol=0, atol=0.03)
