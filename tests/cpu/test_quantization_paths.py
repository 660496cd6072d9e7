"""Inputs that take the assignments, the pyramid and NMS down each of their paths, on several threads."""

import pytest
import torch

import vtgfast
from tests.support.ops.conv_pyramid import OP as PYRAMID
from tests.support.ops.conv_pyramid import levels_of
from tests.support.running import poisoned_buffers
from vtgfast.ops.cpu import soft_assign
from vtgfast.ops.cpu.dlpack import element_type


@pytest.fixture(params=["kept", "recomputed"])
def nearness(request, monkeypatch):
    if request.param == "recomputed":
        monkeypatch.setattr("vtgfast.ops.soft_assign.MOST_KEPT_BYTES", 0)


def both_passes(function, inputs, backend, dtype):
    leaves = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
    with vtgfast.use_backend(backend), poisoned_buffers():
        outputs = function(*leaves)
    generator = torch.Generator().manual_seed(1)
    upstream = [torch.randn(x.shape, generator=generator).to(dtype) for x in outputs]
    return [*outputs, *torch.autograd.grad(outputs, leaves, upstream)]


def check_on_threads(set_threads, function, inputs, tolerance=1e-5):
    dtype = element_type(torch.bfloat16)
    inputs, tolerance = [x.to(dtype) for x in inputs], tolerance if dtype == torch.float32 else 3e-2
    exact = both_passes(function, inputs, "reference", torch.float64)
    for threads in (1, 2, 5):
        set_threads(threads)
        found, again = (both_passes(function, inputs, "cpu", dtype) for _ in range(2))
        set_threads(1)
        for place, (mine, repeated, wanted) in enumerate(zip(found, again, exact, strict=True)):
            assert torch.equal(mine, repeated)
            assert (mine - wanted).norm() <= tolerance * wanted.norm(), f"result {place}, {threads} threads"


def padded(z):
    mask = torch.rand(z.shape[:2]) < 0.9
    return z.masked_fill(~mask[..., None], torch.nan), mask


def test_popular_and_rare_codes(isa, set_threads):
    torch.manual_seed(0)
    codebook, weight, bias = torch.randn(70, 20), torch.randn(37, 20), torch.randn(37)
    chosen = (torch.rand(5, 200) ** 6 * 50).long()
    z, mask = padded(codebook[chosen] @ weight.T + bias + torch.randn(5, 200, 37))
    inputs = [z, codebook, weight, bias]
    check_on_threads(set_threads, lambda *xs: vtgfast.codebook_assign(*xs, mask=mask)[1:4], inputs)


@pytest.mark.parametrize("cluster", [0, 300, 500], ids=["first_block", "second_block", "two_blocks"])
def test_soft_frames_with_few_codes_and_with_many(isa, set_threads, nearness, cluster):
    """Frames near a cluster of codes stop listing them once they meet it; the others never do."""
    torch.manual_seed(0)
    codebook, z = torch.randn(600, 37), torch.randn(3, 150, 37)
    centre = torch.randn(37)
    codebook[cluster : cluster + 90] = centre + 0.1 * torch.randn(90, 37)
    z[:, ::2] = 0.3 * z[:, ::2] + 0.55 * centre
    z, mask = padded(z)

    inputs = [z, codebook, None, None, mask]
    sizes = torch.ops.vtgfast.soft_assign_forward("cpu", inputs, True, 0.6)[1][1]
    assert (sizes < 0).sum() > 100
    assert (sizes > 0).sum() > 100
    check_on_threads(
        set_threads, lambda *xs: [vtgfast.soft_assign(*xs, temperature=0.6, mask=mask)], inputs[:2], 5e-5
    )


def test_soft_backward_reads_the_kept_nearness(isa):
    """The frames' gradient then needs no product with the frames, so it is the same without them."""
    torch.manual_seed(0)
    z, codebook, upstream = torch.randn(2, 9, 20), torch.randn(300, 20), torch.randn(2, 9, 20)
    rest, needs = [codebook, None, None, None], [True, False, False, False, False]
    _, saved = torch.ops.vtgfast.soft_assign_forward("cpu", [z, *rest], True, 9.0)
    assert (saved[1] < 0).all()
    expected, found = (
        torch.ops.vtgfast.soft_assign_backward("cpu", [x, *rest], saved, [upstream], needs, 9.0)[0]
        for x in (z, z * torch.nan)
    )
    assert torch.equal(found, expected)


@pytest.mark.parametrize(
    ("frames", "training", "mib"), [(2048, True, range(64, 68)), (2049, True, range(4)), (2048, False, [0])]
)
def test_soft_assign_keeps_up_to_64_mib_in_training(frames, training, mib):
    inputs = [torch.empty(2, frames, 8, device="meta"), torch.empty(4096, 8, device="meta")]
    _, saved = soft_assign.allocate(inputs, training, 1.0)
    assert sum(x.nbytes for x in saved) // 2**20 in mib


def test_a_saturated_softmax_keeps_its_tiny_gradient(isa):
    codebook = 100 + torch.arange(64.0)[:, None]
    codebook[:2, 0] = torch.tensor([1.0, 7.0])  # the second weighs e^-48 of the first
    inputs = [torch.zeros(1, 1, 1), codebook]
    z = inputs[0].requires_grad_()
    with vtgfast.use_backend("cpu"):
        (found,) = torch.autograd.grad(vtgfast.soft_assign(*inputs), z)
    assert found.item() == pytest.approx(2 * 6**2 * torch.tensor(-48.0).exp().item(), rel=1e-5, abs=0)


@pytest.mark.parametrize("temperature", [0.1, 100.0])
def test_nan_on_a_real_frame_or_code_shows(isa, temperature):
    torch.manual_seed(0)
    z, codebook = torch.randn(1, 3, 20), torch.randn(300, 20)
    broken_z, broken_codebook = z.clone(), codebook.clone()
    broken_z[0, 1, 4] = broken_codebook[270, 4] = torch.nan
    with vtgfast.use_backend("cpu"):
        for inputs, reached in [
            ((broken_z, codebook), [False, True, False]),
            ((z, broken_codebook), [True] * 3),
        ]:
            assert vtgfast.soft_assign(*inputs, temperature=temperature)[0].isnan().any(1).tolist() == reached
            assert vtgfast.codebook_assign(*inputs).codebook_loss.isnan()


def test_pyramid(isa, set_threads):
    depths = (2, 0, 4, 1, 0, 8)
    case = PYRAMID.case(B=5, T=131, D=37, depths=depths, dtype=element_type(torch.bfloat16))

    def pyramid(*values):
        tensors = dict(zip(case.inputs, values, strict=True))
        return vtgfast.conv_pyramid(tensors["x"], levels_of(tensors, depths), **case.masks)[:1]

    check_on_threads(set_threads, pyramid, list(case.inputs.values()))


@pytest.mark.parametrize("method", ["hard", "linear"])
def test_nms_orders_odd_scores_as_the_reference_does(isa, set_threads, method):
    torch.manual_seed(0)
    values = torch.tensor([0.0, -0.0, 1e-42, -1e-42, 1, -1, torch.inf, -torch.inf, torch.nan])
    scores = values[torch.randint(len(values), (20, 41))]
    scores[:5] = scores[:5].abs()
    windows = torch.randint(20, (20, 41, 2)).float()
    with vtgfast.use_backend("reference"):
        expected = vtgfast.temporal_nms(windows, scores, iou=0.5, method=method)
    set_threads(3)
    with vtgfast.use_backend("cpu"):
        found = vtgfast.temporal_nms(windows, scores, iou=0.5, method=method)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
