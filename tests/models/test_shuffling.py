"""The batched framework against the method written out one sample at a time."""

import dataclasses
from collections import Counter

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from vtgfast.data.batch import collate
from vtgfast.models import Shuffling
from vtgfast.models.shuffling import moves
from vtgfast.training import load_recipe

CPU = torch.device("cpu")
PAPER = {"gate": "logit", "intra": 1, "inter": 1, "order": 1}
LENGTHS, WORDS = [9, 1, 6, 7, 8], [2, 4, 3, 1, 4]
MOMENTS = [[2.5, 4.9], [0, 1], [0, 6], [3.2, 3.4], [5.5, 8]]


def build(recipe, shuffle=(), **settings):
    torch.manual_seed(0)
    size = {"model.hidden_size": 4}
    if recipe.startswith("mq"):
        size = {"model.width": 8, "model.heads": 2, "model.codebook.codes": 4}
    settings = {f"model.{key}": value for key, value in settings.items()}
    return load_recipe(recipe, size | settings | {"model.shuffle": dict(shuffle)}).model.build(6, 5).eval()


def batch_of(lengths=LENGTHS, words=WORDS, moments=MOMENTS, device=CPU, **more):
    rng = np.random.default_rng(0)
    videos, sentences = [rng.normal(size=(n, 6)) for n in lengths], [rng.normal(size=(n, 5)) for n in words]
    return collate(videos, sentences, np.array(moments), device, **more)


def pseudo_video(n, s, e, draw):
    """The source of each frame, and the moment's new start."""
    m = e - s + 1
    if m <= 1 or m >= n:
        return list(range(n)), s
    start = int(draw * (n - m + 1))
    rest = [r if r < s else r + m for r in range(n - m)]
    return [*rest[:start], *range(s, e + 1), *rest[start:]], start


def ranges(starts, stops, frames):
    time = torch.arange(frames)
    return (time >= torch.tensor(starts)[:, None]) & (time < torch.tensor(stops)[:, None])


@pytest.mark.parametrize(
    ("recipe", "width", "count"),
    [
        ("shuffle-charades-sta", 1024, 13_847_233),
        ("shuffle-charades-cd", 1024, 13_847_233),
        ("shuffle-activitynet", 500, 12_774_081),
        ("shuffle-activitynet-cd", 1024, 13_847_233),
    ],
)
def test_the_papers_sizes_and_baselines(recipe, width, count):
    full, baseline = load_recipe(recipe), load_recipe(recipe.replace("shuffle", "span"))
    with torch.device("meta"):
        sizes = [sum(w.numel() for w in one.model.build(width, 300).parameters()) for one in (full, baseline)]
    assert sizes == [count, count - 1_578_499]
    assert load_recipe(baseline, {"model.shuffle": PAPER}) == full


def test_the_worked_example():
    move = moves.insert(ranges([2], [5], 8), ranges([0], [8], 8), torch.full((1, 8), 4.5 / 6))
    assert move.source.tolist() == [[0, 1, 5, 6, 2, 3, 4, 7]]


def test_every_insertion_of_every_moment():
    # An end past the video's is what the released code's labels can have.
    cases = [
        (n, s, e, (k + 0.5) / 8)
        for n in range(1, 8)
        for e in range(9)
        for s in range(e + 1)
        for k in range(8)
    ]
    n, s, e, draws = zip(*cases, strict=True)
    inside, mask = ranges(s, [x + 1 for x in e], 9), ranges([0] * len(n), n, 9)
    move = moves.insert(inside, mask, torch.tensor(draws)[:, None].expand(-1, 9))
    for case, source, destination in zip(cases, *(part.tolist() for part in move), strict=True):
        (n, s, e, _), (expected, start) = case, pseudo_video(*case)
        assert source == [*expected, *range(n, 9)]
        assert destination[s : e + 1] == list(range(start, start + e - s + 1))


@pytest.mark.parametrize("move", [moves.insert, moves.rotate])
@pytest.mark.parametrize("first", [0, 2, 5])
def test_every_place_is_as_likely(move, first):
    draws = torch.cat([(torch.arange(59) + 0.5) / 60, torch.tensor([1 - 2**-24])])[:, None].expand(-1, 10)
    inside, mask = ranges([first] * 60, [first + 3] * 60, 10), ranges([0] * 60, [8] * 60, 10)
    source, destination = move(inside, mask, draws)
    assert Counter(destination[:, first].tolist()) == dict.fromkeys(range(6), 10)
    if move is moves.rotate:
        assert all(row == [*range(row[0], 8), *range(row[0]), 8, 9] for row in source.tolist())


@pytest.mark.parametrize("move", [moves.insert, moves.rotate])
def test_several_windows_keep_their_frames_and_ratings(move):
    windows = [[1.5, 3.25], [3, 5], [7, 9], [11, 12], [7, 9]]  # two overlap, and the last is padding
    count, time = 200, np.arange(16.0)
    labels = {"windows": np.array([windows] * count), "saliency": np.tile(time, (count, 1))}
    videos = [np.broadcast_to(time[:14, None, None, None], (14, 2, 3, 1))] * count
    batch = collate(videos, [np.ones((1, 1))] * count, np.array([windows[2]] * count), CPU, 16, **labels)
    torch.manual_seed(0)
    copy = moves.moved(batch, move(moves.covered(batch), batch.frame_mask, torch.rand(count, 16))).gathered()

    shown = copy.frames[:, :14, 1, 2, 0]
    assert torch.equal(shown, copy.saliency[:, :14])
    assert torch.equal(copy.moments, copy.windows[:, 2])
    assert not copy.frames[:, 14:].any()
    for frames, moved in zip(shown.tolist(), copy.windows.tolist(), strict=True):
        assert sorted(frames) == list(range(14))
        for (start, end), (new_start, new_end) in zip(windows, moved, strict=True):
            assert (new_start % 1, new_end - new_start) == (start % 1, end - start)
            touched = frames[int(new_start) : int(np.ceil(new_end))]
            assert touched == list(range(int(start), int(np.ceil(end))))
    assert 0.2 < (copy.windows[:, 0, 0] < copy.windows[:, 2, 0]).float().mean() < 0.8


def encode_one(backbone, frames, words):
    def lstm(ours, x):
        theirs = torch.nn.LSTM(x.shape[1], 4, 2, bidirectional=True)
        return torch.func.functional_call(theirs, dict(ours.named_parameters()), x)

    words, (states, _) = lstm(backbone.query_lstm, backbone.word_projection(words))
    for block, gate in zip(backbone.video_lstms, backbone.gates, strict=True):
        frames = lstm(block, frames)[0]
        attention = gate.score(torch.tanh(gate.frame(frames)[:, None] + gate.word(words)))[..., 0].softmax(1)
        frames = frames * torch.sigmoid(gate.gate(attention @ words))
    return torch.cat([backbone.norm(frames), states[2:].flatten().expand(len(frames), -1)], 1)


def match_one(model, joined):
    if model.matching is None:
        return None
    return model.matching.output(model.matching.hidden(joined).relu())[:, 0]


def span_logits_one(model, joined):
    if model.options.gate != "none":
        match = match_one(model, joined)
        joined = joined * (match if model.options.gate == "logit" else match.sigmoid())[:, None]
    heads = model.backbone.heads
    return [heads.output(half)[:, i] for i, half in enumerate(heads.hidden(joined).tanh().chunk(2, 1))]


def order_one(model, frames, s, e, valid):
    before, moment, after = (
        x.sum(0) / (len(x) + 1e-6) for x in (frames[: s + 1], frames[s : e + 1], frames[e:valid])
    )
    hidden, output = model.discriminator.hidden, model.discriminator.output
    if model.options.discriminator == "mlp":
        return output(hidden(torch.cat([before, moment, after])).relu())
    pairs = [hidden(torch.cat(pair)).relu() for pair in ((before, moment), (moment, after))]
    return output(torch.cat([moment, *pairs]))


def losses_written_out(model, batch, draws):
    options, released, B = model.options, model.released, len(draws)
    sums, valid_frames = Counter(), 0
    for row, n in enumerate(batch.frame_lengths.tolist()):
        T = batch.frames.shape[1] if released else n
        video, words = batch.frames[row, :T], batch.words[row, : batch.word_lengths[row]]
        s, e = (min(int(time), T - 1) for time in batch.moments[row])
        source, new_s = pseudo_video(n, s, e, draws[row])
        valid, shares = min(n + 1, T), []
        valid_frames += valid
        for is_copy, (frames, first) in enumerate([(video, s), (video[[*source, *range(n, T)]], new_s)]):
            joined, last = encode_one(model.backbone, frames, words), first + e - s
            start, end = span_logits_one(model, joined)
            weight = options.grounding if is_copy else 1 - options.grounding
            sums["span"] -= weight * (start.log_softmax(0)[first] + end.log_softmax(0)[last]) / B
            if (match := match_one(model, joined)) is not None:
                labels = torch.tensor([float(first <= t <= last) for t in range(valid)])
                if not is_copy or options.intra_videos == "both":
                    sums["intra"] += F.binary_cross_entropy_with_logits(
                        match[:valid], labels, reduction="sum"
                    )
                weights = match[first : last + 1].exp()
                shares.append(weights / (weights.sum() + 1e-4 * released))
            if options.order:
                verdict = order_one(model, joined[:, :8], first, last, valid)
                sums["order"] -= verdict.log_softmax(0)[is_copy] / (2 * B)
        if shares:
            sums["inter"] += (shares[0] * ((shares[0] + 1e-4) / (shares[1] + 1e-4)).log()).sum() / B
    sums["intra"] /= valid_frames + 1e-4
    weights = {"span": 1, "intra": options.intra, "inter": options.inter, "order": options.order}
    return {name: weight * sums[name] for name, weight in weights.items() if weight}


def released_batch():
    """Padded as the recipe pads, with a label that ends in the padding, one beyond it and a reversed one."""
    moments = [[2.5, 4.9], [0, 1], [4, 7.5], [5.2, 2.4], [9.5, 12], [1, 3]]
    return batch_of([9, 1, 6, 7, 8, 12], [4] * 6, moments, pad_to=12)


@pytest.mark.parametrize(
    ("shuffle", "released"),
    [
        (PAPER, False),
        (PAPER, True),
        ({"gate": "logit"}, False),
        ({"gate": "logit", "intra": 1, "intra_videos": "original"}, False),
        (PAPER | {"gate": "none"}, False),
        ({"order": 1}, False),
        ({"inter": 1}, False),
        (PAPER | {"gate": "sigmoid", "discriminator": "mlp"}, False),
        (PAPER | {"grounding": 0.25, "intra": 2, "inter": 3, "order": 4, "intra_videos": "original"}, False),
        ({"grounding": 1, "gate": "logit"}, False),
    ],
    ids=str,
)
def test_the_losses_and_gradients_written_out(monkeypatch, shuffle, released):
    model = build("span-charades-cd", shuffle, released=released)
    if model.matching is not None:
        with torch.no_grad():  # logits far apart and low, so that the inter loss and its 1e-4 count
            model.matching.output.weight.mul_(20)
            model.matching.output.bias.sub_(8 * released)
    batch, draws = released_batch() if released else batch_of(), [0.9, 0.5, 0.3, 0.7, 0.1, 0.6]
    draws = draws[: len(batch.frames)]
    monkeypatch.setattr(torch, "rand", lambda shape, **_: torch.tensor(draws)[:, None].expand(shape))
    found, expected = model.losses(batch), losses_written_out(model, batch, draws)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)
    assert all(loss.abs() > 1e-4 for loss in found.values())
    gradients = [
        torch.autograd.grad(sum(one.values()), list(model.parameters())) for one in (found, expected)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("released", [False, True])
@torch.no_grad()
def test_inference_written_out(released):
    model, batch = build("shuffle-charades-cd", released=released), released_batch()
    model.backbone.heads.output.weight.mul_(30)
    found = model.decode(batch, 3, 0.5)
    for row, n in enumerate(batch.frame_lengths.tolist()):
        T = 12 if released else n
        joined = encode_one(model.backbone, batch.frames[row, :T], batch.words[row])
        start, end = (logits.softmax(0) for logits in span_logits_one(model, joined))
        if released:
            scores = {(i, j): start[i] + end[j] for i in range(T) for j in range(i, T)}
        else:
            scores = {(i, j): start[i] * end[j] for i in range(T) for j in range(i + 1, T)} or {(0, 1): 1}
        best = max(scores, key=scores.get)
        assert tuple(found.windows[row, 0].tolist()) == best
        assert found.scores[row, 0] == pytest.approx(float(scores[best]), rel=1e-4)
    assert (found.windows[:, :, 1].amax(1) > batch.frame_lengths).any() == released


def test_the_released_losses_survive_huge_logits():
    model = build("shuffle-charades-cd", released=True)
    model.matching.output.bias.data.fill_(200)
    assert all(loss.isfinite() for loss in model.losses(released_batch()).values())


@pytest.mark.parametrize(("recipe", "baseline"), [("shuffle", "span"), ("mq-shuffle", "mq")])
def test_the_general_recipes_add_nothing_to_the_model(recipe, baseline):
    model, plain, batch = build(recipe), build(baseline), batch_of()
    assert isinstance(model, Shuffling)
    assert not isinstance(plain, Shuffling)
    torch.testing.assert_close(list(model.parameters()), list(plain.parameters()), rtol=0, atol=0)
    torch.testing.assert_close(model.decode(batch, 3, 0.5), plain.decode(batch, 3, 0.5), rtol=0, atol=0)


@pytest.mark.parametrize("recipe", ["shuffle", "mq-shuffle"])
def test_grounding_on_both_is_the_backbones_loss_on_each(monkeypatch, recipe):
    model = build(recipe, {"grounding": 0.5, "move": "rotate"})
    windows = np.array([[[1, 3], [5, 7]], [[2, 5], [2, 5]]])
    batch = batch_of([9, 6], [2, 4], windows[:, 1], windows=windows)
    # With this draw, the videos start again at their frames 4 and 2.
    monkeypatch.setattr(torch, "rand", lambda shape, **_: torch.full(shape, 0.5))
    frames = batch.frames.clone()
    frames[0], frames[1, :6] = frames[0].roll(-4, 0), frames[1, :6].roll(-2, 0)
    windows = torch.tensor([[[6.0, 8], [1, 3]], [[0, 3], [0, 3]]])
    copy = dataclasses.replace(batch, frames=frames, moments=windows[:, 1], windows=windows)
    first, second = model.backbone.losses(batch), model.backbone.losses(copy)
    torch.testing.assert_close(
        model.losses(batch), {name: (first[name] + second[name]) / 2 for name in first}
    )


EVERYTHING = [
    ("shuffle-charades-cd", {}),
    ("shuffle", PAPER),
    ("mq-shuffle", PAPER),
    ("mq-shuffle", PAPER | {"move": "insert", "discriminator": "mlp"}),
]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("recipe", "shuffle"), EVERYTHING, ids=str)
def test_every_weight_learns_from_awkward_samples(recipe, shuffle, dtype, device):
    model = build(recipe, {"grounding": 0.5} | shuffle).to(device).train()
    moments = [[9, 9], [0, 1], [0, 6], [2.2, 2.3], [0, 0]]
    batch = batch_of(words=[2, 5, 0, 1, 3], moments=moments, device=torch.device(device))
    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        losses = model.losses(batch)
    assert losses.keys() > {"intra", "inter", "order"}
    assert all(loss.dtype == torch.float32 and loss.isfinite() for loss in losses.values())
    sum(losses.values()).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_the_gate_reaches_the_quantization_models_heads():
    model, batch = build("mq-shuffle", {"gate": "sigmoid"}), batch_of()
    plain = model.backbone.decode(batch, 3, 0.5)
    assert not torch.allclose(model.decode(batch, 3, 0.5).saliency, plain.saliency)
    model.matching.output.bias.data.fill_(100)
    torch.testing.assert_close(model.decode(batch, 3, 0.5), plain)


@pytest.mark.parametrize(("recipe", "shuffle"), EVERYTHING, ids=str)
def test_a_step_reads_nothing_back(recipe, shuffle):
    """Any of these would wait for a GPU. Only the lengths, which stay on the host, may be read."""
    model, batch = build(recipe, shuffle).train(), batch_of()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        sum(model.losses(batch).values()).backward()
    waits = {"aten::item", "aten::nonzero", "aten::masked_select", "aten::is_nonzero", "aten::equal"}
    assert [event.name for event in profile.events() if event.name in waits] == []
