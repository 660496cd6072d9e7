import dataclasses
import itertools
import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import vtgfast
from tests.support import r2_tuning
from vtgfast.data.batch import collate
from vtgfast.models.mq import MQOptions, decoding, losses, model, temporal
from vtgfast.models.mq.points import assign_targets, inside, make_points, widen
from vtgfast.models.mq.r2_tuning import checkpoint_key
from vtgfast.training import load_recipe

CPU = torch.device("cpu")
LENGTHS, WORDS = (19, 1, 6, 11), (3, 5, 1, 2)
SWITCHES = [
    *(
        {"position": p, "output": o}
        for p, o in itertools.product(("moment", "clip", "image"), ("soft", "hard", "modulated", "softmax"))
    ),
    {"dynamic": False},
    {"projector": False},
    {"codes": 0},
]


def build(recipe="mq-tacos", grid=(2, 3), **settings):
    torch.manual_seed(0)
    small = {"model.width": 16, "model.heads": 2, "model.codebook.codes": 8}
    return load_recipe(recipe, small | settings).model.build(8, 6, grid).eval()


def samples(grid=(2, 3)):
    rng = np.random.default_rng(0)
    videos = [rng.standard_normal((n, *grid, 8), np.float32) for n in LENGTHS]
    return videos, [rng.standard_normal((n, *grid[:1], 6), np.float32) for n in WORDS]


def labelled(grid=(2, 3), device=CPU):
    return collate(*samples(grid), np.array([[3, 15], [0, 1], [2.5, 2.5], [4, 7]]), device)


@pytest.mark.parametrize(
    ("settings", "grid", "count"),
    [
        ({}, (2, 50), 3_164_174),
        ({"model.codebook.codes": 0}, (2, 50), 2_836_238),
        ({"model.codebook.codes": 0}, (4, 50), 2_836_242),
        ({"model.codebook.codes": 0}, (), 2_836_238 - 131_584 - 2),
    ],
)
def test_parameter_counts(settings, grid, count):
    built = load_recipe("mq-qvhighlights", settings).model.build(768, 512, grid)
    assert sum(weight.numel() for weight in built.parameters()) == count


def test_a_padded_batch_gives_what_the_formulas_give_for_each_sample():
    built, state = build(grid=(3, 3), **{"model.codebook.codes": 0}), r2_tuning.random_checkpoint(layers=3)
    built.load_state_dict({name: state[checkpoint_key(name)] for name in built.state_dict()})
    videos, sentences = samples((3, 3))
    batch = collate(videos, sentences, None, CPU)
    out, saliency = built(batch), built.decode(batch, 10, 0.7).saliency
    for i, n in enumerate(LENGTHS):
        logits, distances, cosines = r2_tuning.forward(
            state, *map(torch.tensor, (videos[i], sentences[i])), 2
        )
        found = out.logits[i, out.mask[i]], out.distances[i, out.mask[i]], out.cosines[i, :n]
        torch.testing.assert_close(
            found, (torch.cat(logits), torch.cat(distances), cosines), atol=1e-4, rtol=1e-4
        )
        stretched = [torch.cat([x.repeat_interleave(n // len(x)), x[-1].repeat(n % len(x))]) for x in logits]
        torch.testing.assert_close(saliency[i, :n], torch.stack(stretched).amax(0).sigmoid() * cosines)


@pytest.mark.parametrize(
    ("recipe", "grid", "settings"),
    [
        ("mq", (), {}),
        ("mq-tacos", (), {"model.rectify": False}),
        ("mq-tacos", (2, 3), {"model.codebook.position": "image", "model.codebook.output": "modulated"}),
        ("mq-tvsum", (2, 3), {}),
    ],
)
def test_a_sample_does_not_depend_on_its_batch(recipe, grid, settings):
    built, (videos, sentences) = build(recipe, grid, **settings), samples(grid)
    sentences[2] = sentences[2][:0]
    with torch.no_grad():
        built.adapter.scale.fill_(1)
        together = built.decode(collate(videos, sentences, None, CPU), 3, 0.5)
        for i, n in enumerate(LENGTHS):
            alone = built.decode(collate(videos[i : i + 1], sentences[i : i + 1], None, CPU), 3, 0.5)
            real = alone.scores[0] >= 0
            torch.testing.assert_close(alone.scores[0], together.scores[i])
            torch.testing.assert_close(alone.windows[0, real], together.windows[i, real])
            torch.testing.assert_close(alone.saliency[0], together.saliency[i, :n])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("switches", SWITCHES, ids=lambda s: "-".join(map(str, s.values())))
def test_each_ablation_trains_what_it_should(switches, device):
    built = build(**{f"model.codebook.{key}": value for key, value in switches.items()}).to(device).train()
    with torch.autocast(device, torch.float16, enabled=device == "cuda"):
        terms = built.losses(labelled(device=torch.device(device)))
    assert terms.keys() == {"score", "boundary", "saliency", "video", "layer"} | (
        {"codebook"} if built.quantizer else set()
    )
    assert all(term.dtype == torch.float32 and term > 0 for term in terms.values())
    sum(terms.values()).backward()
    idle = {name for name, weight in built.named_parameters() if weight.grad is None}
    assert idle == {"adapter.token_pool.key.bias"} | (
        {"quantizer.codebook.codebook"} if "dynamic" in switches else set()
    )
    assert all(weight.grad.isfinite().all() for weight in built.parameters() if weight.grad is not None)
    if built.quantizer:
        assert built.quantizer.counts.sum() == sum(LENGTHS) * (
            3 if switches.get("position") == "image" else 1
        )
        assert built.statistics()["codes_in_use"] > 0 == built.statistics()["codes_in_use"]


@torch.no_grad()
def test_only_the_soft_output_leaves_the_predictions_alone():
    def logits(switches):
        built = build(**{f"model.codebook.{key}": value for key, value in switches.items()})
        built.adapter.scale.fill_(1)  # at 0, a frame is its class token
        return built(labelled()).logits

    changed = [found for found in map(logits, SWITCHES[:12]) if not torch.equal(found, logits({"codes": 0}))]
    assert len(changed) == 9
    assert not any(torch.allclose(a, b) for a, b in itertools.combinations(changed, 2))


def test_the_prior_start_clusters_a_bounded_sample_of_mapped_class_tokens(monkeypatch):
    monkeypatch.setattr(model, "START_FRAMES", 8)
    built, batch = build().train(), labelled()
    built.calibrate(itertools.repeat(batch))
    assert built.training
    mapped = built.eval().adapter.map_video(batch.frames[:, :, -1], batch.frame_mask)[0, :8, 0]
    gaps = (F.layer_norm(mapped, (16,))[:, None] - built.quantizer.codebook.codebook).norm(dim=2)
    assert gaps.amin(1).max() < 1e-4

    built = build(**{"model.codebook.start": "random"})
    before = built.quantizer.codebook.codebook.clone()
    built.calibrate([batch])
    assert torch.equal(built.quantizer.codebook.codebook, before)


def positives(frames, windows):
    points = make_points([frames // stride for stride in (1, 2, 4, 8)], CPU)
    positive, targets = assign_targets(points, torch.tensor([windows], dtype=torch.float32))
    rows = torch.cat([points.strides[:, None], points.times[:, None], targets[0]], 1)
    return rows[positive[0]].tolist()


def test_targets_worked_by_hand():
    assert positives(75, [[10, 13]]) == [[1, 11, 1, 2], [1, 12, 2, 1], [2, 10, 0, 1.5], [2, 12, 1, 0.5]]


@pytest.mark.parametrize("seed", range(5))
def test_targets_agree_with_a_loop_over_points_and_windows(seed):
    windows = np.sort(np.random.default_rng(seed).integers(0, 81, (6, 2)) / 2).tolist()
    expected = []
    for s, low, high in ((1, 0, 2), (2, 2, 4), (4, 4, 8), (8, 8, math.inf)):
        for c in range(0, 40 // s * s, s):
            near = [
                (a, b)
                for a, b in windows
                if max(a, (a + b) / 2 - 1.5 * s) <= c <= min(b, (a + b) / 2 + 1.5 * s)
            ]
            if fitting := [(a, b) for a, b in near if low <= max(c - a, b - c) <= high]:
                a, b = min(fitting, key=lambda window: window[1] - window[0])
                expected.append([s, c, (c - a) / s, (b - c) / s])
    assert positives(40, windows) == expected


def test_short_windows_widen_inside_the_video():
    windows = widen(torch.tensor([[[0, 0.25], [3.25, 3.25], [6, 6], [1, 2.5]]]), torch.tensor([6]))
    assert windows.tolist() == [[[0, 1], [2.75, 3.75], [5, 6], [1, 2.5]]]
    assert inside(windows[:, 1:], 6).int().tolist() == [[0, 1, 1, 1, 0, 1]]


@pytest.mark.parametrize(("alpha", "weights"), [(0.9, (0.9, 0.1)), (0, (1, 1))])
def test_focal_loss_is_a_mean_over_real_points(alpha, weights):
    logits, positive = torch.tensor([0.8, 0.3, 0.5]).logit(), torch.tensor([True, False, True])
    expected = -(weights[0] * 0.2**2 * math.log(0.8) + weights[1] * 0.3**2 * math.log(0.7)) / 2
    assert losses.focal_loss(logits, positive, torch.tensor([True, True, False]), alpha) == pytest.approx(
        expected
    )


@pytest.mark.parametrize(("form", "expected"), [("distances", 2), ("centre_width", 2.5)])
def test_boundary_loss(form, expected):
    distances, targets = torch.tensor([[[2.0, 4], [9, 9]]]), torch.ones(1, 2, 2)
    assert losses.boundary_loss(distances, targets, torch.tensor([[True, False]]), form) == expected
    assert losses.boundary_loss(distances, targets, torch.tensor([[False, False]]), form) == 0


def test_saliency_loss_and_its_variants():
    cosines = torch.tensor([[1.0, 2, 3, 4], [5, 6, 7, 99]]) * losses.TEMPERATURE
    labels, mask = torch.tensor([[0.5, 0.5, 1, 0], [0, 1, 0, 0]]), torch.arange(4) < torch.tensor([[4], [3]])

    def nll(own, *others):
        return math.log(sum(map(math.exp, (own, *others)))) - own

    def loss(**variant):
        return losses.saliency_loss(cosines, labels, mask, torch.tensor([0, 1]), **variant)

    rows = (nll(1, 2, 4) + nll(6, 5, 7)) / 2
    assert loss(ties=True, across_batch=False) == pytest.approx(rows)
    assert loss(ties=True, across_batch=True) == pytest.approx(rows + (nll(1, 5) + nll(6, 2)) / 2)
    assert loss(ties=False, across_batch=False) == pytest.approx((nll(1, 4) + nll(6, 5, 7)) / 2)


def test_alignment_is_cross_entropy_both_ways():
    frames, sentences = torch.randn(2, 3, 4, 5, generator=torch.Generator().manual_seed(0))
    groups = F.cosine_similarity(frames[:, :, None], sentences[:, None], dim=3) / 0.07
    expected = torch.stack([F.cross_entropy(x, torch.arange(4)) for g in groups for x in (g, g.T)]).mean()
    torch.testing.assert_close(losses.alignment_loss(frames, sentences), expected)


def test_the_positive_frame_is_any_eligible_one_or_else_any_real_one():
    torch.manual_seed(0)
    eligible, mask = torch.tensor([[0, 1, 1, 1], [0, 0, 0, 0]]).bool(), torch.arange(4) < 3
    drawn = torch.stack([losses.draw_frame(eligible, mask.expand(2, -1)) for _ in range(40)])
    assert [set(column.tolist()) for column in drawn.T] == [{1, 2}, {0, 1, 2}]


@pytest.mark.parametrize(("nms", "kept"), [("hard", 1), ("linear", 1 - 2 / 4.5)])
def test_decoding_clamps_rounds_and_suppresses(nms, kept):
    """The four best windows are (-2, 3.2), (1, 4.6), (5, 12) and (6, 8) s, of a 9.5 s video."""
    batch = collate([np.ones((5, 1))], [np.ones((1, 1))], None, CPU, clock=np.array([[0.5, 0, 4.75]]))
    distances = torch.tensor([[[1, 1.6], [0.5, 1.3], [1, 1], [0.5, 3], [1, 0]]])
    given = torch.tensor([[0.9, 0.8, 0.1, 0.5, 0.4]])
    options = dataclasses.replace(MQOptions(), unit=2.0, nms=nms, candidates=4)
    found = decoding.rank_windows(given, distances, make_points([5], CPU), batch, 5, 0.7, options)
    assert (2 * found.windows[0, :4]).tolist() == [[0, 4], [5, 9.5], [6, 8], [0, 4]]
    assert found.scores[0].tolist() == pytest.approx([0.9, 0.5, 0.4 * kept, 0, -1])


def test_single_frames_fill_the_count_when_the_candidates_all_overlap():
    batch, time = collate([np.ones((6, 1))], [np.ones((1, 1))], None, CPU), torch.arange(6.0)
    whole, scores = torch.stack([time, 6 - time], 1)[None], torch.tensor([[0.1, 0.2, 0.9, 0.8, 0.3, 0.1]])
    found = decoding.rank_windows(scores, whole, make_points([6], CPU), batch, 3, 0.5, MQOptions(consensus=2))
    assert found.windows[0].tolist() == [[0, 6], [2, 3], [3, 4]]
    assert found.scores[0].tolist() == pytest.approx([1, 0, 0])


def test_a_video_may_have_over_1024_frames():
    built, video = build(grid=()), np.random.default_rng(0).standard_normal((1500, 8), np.float32)
    with torch.no_grad():
        out = built(collate([video], [np.ones((2, 6), np.float32)], None, CPU))
    assert out.logits.shape == (1, 1500 + 750 + 375 + 187)
    assert out.logits.isfinite().all()


class OpNames(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.add(function.name())
        return function(*args, **kwargs or {})


def test_the_kernels_train_as_the_modules_do_with_the_same_draws():
    built, batch = build(**{"model.drop_path": 0.4}).train(), labelled()

    def results(backend):
        torch.manual_seed(0)
        with vtgfast.use_backend(backend), OpNames() as calls:
            losses = torch.stack(list(built.losses(batch).values()))
        fused = {"vtgfast::temporal_layer_forward", "vtgfast::conv_head_forward"} & calls.seen
        assert len(fused) == (2 if backend == "cpu" else 0)
        return losses, *torch.autograd.grad(losses.sum(), list(built.parameters()), materialize_grads=True)

    torch.testing.assert_close(results("cpu"), results("reference"), rtol=1e-3, atol=1e-4)


def test_autocast_keeps_the_layer_on_pytorchs_products():
    with torch.autocast("cpu", torch.bfloat16), OpNames() as calls:
        build().losses(labelled())
    assert "vtgfast::temporal_layer_forward" not in calls.seen
    assert "vtgfast::conv_head_forward" in calls.seen  # the heads are always float32


def test_an_export_holds_pytorchs_own_layer_for_every_length():
    layer = build().adapter.temporal

    def inputs(frames):
        x, mask = torch.randn(2, frames, 16), torch.ones(2, frames, dtype=torch.bool)
        return x, -x, mask, torch.randn(2, 3, 16), torch.ones(2, 3, dtype=torch.bool)

    length = {1: torch.export.Dim("T")}
    program = torch.export.export(layer, inputs(5), dynamic_shapes=(length, length, length, None, None))
    assert "vtgfast" not in program.graph_module.code
    given = inputs(9)
    torch.testing.assert_close(program.module()(*given), layer(*given))


@pytest.mark.parametrize("size", [0.0, 1e-3, 1.0])
def test_cosines_are_pytorchs(size):
    torch.manual_seed(0)
    frames, sentence = (
        (size * torch.randn(2, 5, 8)).requires_grad_(),
        torch.randn(2, 1, 8, requires_grad=True),
    )
    found, expected = model._cosines(frames, sentence), torch.cosine_similarity(frames, sentence, 2)
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(x.sum(), (frames, sentence)) for x in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_attention_in_bfloat16_is_float32s_rounded_once():
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 2, 5, 8).bfloat16()
    mask = torch.tensor([True, True, False, True, False])
    expected = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), mask[None]).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(temporal._attend(q, k, v, mask[None]), expected)
