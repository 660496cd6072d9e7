import dataclasses

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from vtgfast.data.batch import collate
from vtgfast.models import SpanModel
from vtgfast.models.consensus import consensus
from vtgfast.models.span import Logits
from vtgfast.training import load_recipe

CPU = torch.device("cpu")
RECIPES = ["span", "span-charades-sta"]


def small(recipe, **options):
    torch.manual_seed(0)
    return dataclasses.replace(load_recipe(recipe).model, hidden_size=4, **options).build(6, 5).eval()


def batch_of(frames, words, moments=None, rows=slice(None)):
    rng = np.random.default_rng(0)
    videos, sentences = [rng.normal(size=(n, 6)) for n in frames], [rng.normal(size=(n, 5)) for n in words]
    return collate(videos[rows], sentences[rows], None if moments is None else np.array(moments), CPU)


@pytest.mark.parametrize(("width", "count"), [(1024, 12_268_734), (500, 11_195_582)])
def test_the_papers_size(width, count):
    with torch.device("meta"):
        model = load_recipe("span-charades-sta").model.build(width, 300)
    assert sum(weight.numel() for weight in model.parameters()) == count


def test_the_papers_model_and_loss_written_out():
    model, batch = small("span-charades-sta"), batch_of([7], [3], [[1.9, 4.9]])

    def lstm(ours, x):
        theirs = torch.nn.LSTM(x.shape[1], 4, 2, bidirectional=True)
        theirs.load_state_dict(ours.state_dict())
        return theirs(x)

    words, (states, _) = lstm(model.query_lstm, model.word_projection(batch.words[0]))
    frames = batch.frames[0]
    for block, gate in zip(model.video_lstms, model.gates, strict=True):
        frames = lstm(block, frames)[0]
        attention = gate.score(torch.tanh(gate.frame(frames)[:, None] + gate.word(words)))[..., 0].softmax(1)
        frames = frames * torch.sigmoid(gate.gate(attention @ words))
    hidden = model.heads.hidden(torch.cat([model.norm(frames), states[2:].flatten().expand(7, -1)], 1)).tanh()
    start, end = (model.heads.output(half)[:, i] for i, half in enumerate(hidden.chunk(2, 1)))

    torch.testing.assert_close(model(batch)[:2], (start[None], end[None]))
    loss = F.cross_entropy(start, torch.tensor(1)) + F.cross_entropy(end, torch.tensor(4))
    torch.testing.assert_close(model.losses(batch), {"span": loss})


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_sample_does_not_depend_on_its_batch(recipe):
    model, frames, words = small(recipe), [9, 1, 4], [2, 5, 0]
    together = model.decode(batch_of(frames, words), 3, 0.5)
    for i in range(3):
        alone = model.decode(batch_of(frames, words, rows=slice(i, i + 1)), 3, 0.5)
        torch.testing.assert_close([part[0] for part in alone[:3]], [part[i] for part in together[:3]])
    assert together.windows[1, 0].tolist() == [0, 1]
    assert together.scores[1].tolist() == [1, -1, -1]


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_weight_gets_a_finite_gradient_from_awkward_samples(recipe):
    model, batch = small(recipe).train(), batch_of([9, 1, 4], [2, 5, 0], [[9, 9], [0, 1], [2.2, 2.3]])
    model.calibrate([batch])
    total = sum(model.losses(batch).values())
    total.backward()
    assert 0 < total < 50
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_the_joint_loss_is_a_softmax_over_spans():
    model, batch = small("span", smoothing=0.0), batch_of([5, 8], [3, 3], [[1, 3], [0, 8]])
    start, end, _ = model(batch)
    expected = 0
    for row, (length, truth) in enumerate([(5, (1, 2)), (8, (0, 7))]):
        spans = [(s, e) for e in range(length) for s in range(e + 1)]
        scores = torch.stack([start[row, s] + end[row, e] for s, e in spans])
        expected -= scores.log_softmax(0)[spans.index(truth)] / 2
    torch.testing.assert_close(model.losses(batch)["span"], expected)


@pytest.mark.parametrize(
    ("rule", "frames", "window"),
    [("floor", (1, 4), [1, 4]), ("round", (2, 5), [2, 5]), ("edges", (2, 4), [2, 5])],
)
def test_times_become_frames_and_back(monkeypatch, rule, frames, window):
    model, batch = small("span-charades-sta", boundaries=rule), batch_of([7], [3], [[1.6, 4.7]])
    start, end = (30.0 * F.one_hot(torch.tensor([frame]), 7) for frame in frames)
    monkeypatch.setattr(SpanModel, "_logits", lambda *_: Logits(start, end, None))
    assert model.losses(batch)["span"] < 1e-4
    assert model.decode(batch, 1, 0.5).windows.tolist() == [[window]]


@pytest.mark.parametrize("recipe", RECIPES)
@torch.no_grad()
def test_a_frames_score_is_the_mass_of_the_spans_that_hold_it(recipe):
    model, batch = small(recipe), batch_of([5, 8], [3, 3])
    (start, end, _), found = model(batch), model.decode(batch, 1, 0.5)
    assert found.saliency is None
    for row, n in enumerate([5, 8]):
        weights = (start[row, :n, None] + end[row, :n]).exp()
        total = (weights.triu() if model.options.joint else weights).sum()
        expected = torch.stack([weights[: t + 1, t:].sum() / total for t in range(8)])
        torch.testing.assert_close(found.inside[row], expected)


def test_the_supplements_formulas_have_no_projection_and_no_gate_bias():
    code, batch = small("span-charades-sta"), batch_of([7], [3])
    text = small("span-charades-sta", word_projection=False, gate_bias=False)
    left_out = text.load_state_dict(code.state_dict(), strict=False).unexpected_keys
    assert set(left_out) == {"word_projection.weight", "word_projection.bias"} | {
        f"gates.{i}.gate.bias" for i in range(2)
    }
    with torch.no_grad():
        for name in left_out:
            code.get_parameter(name).copy_(torch.eye(5) if name.endswith("weight") else torch.zeros(()))
    torch.testing.assert_close(text(batch), code(batch))


def test_the_consensus_leads_and_suppresses_its_repeats():
    spans = torch.tensor([[[20.0, 30], [0, 10], [0, 8], [-1, 0], [20, 30], [40, 41]]])
    probabilities = torch.tensor([[0.4, 0.3, 0.2, -1, 0.4, 0.01]])
    windows, scores = consensus(spans, probabilities, voters=4, count=4, nms_iou=0.5)
    assert windows[0, :3].tolist() == [[0, 10], [20, 30], [40, 41]]
    assert scores[0].tolist() == pytest.approx([0.3 + 0.2 * 0.8, 0.4, 0.01, -1])


def test_the_early_match_ignores_the_features_scale_and_offset():
    model, batch = small("span"), batch_of([9, 6], [2, 5])
    moved = dataclasses.replace(batch, frames=(batch.frames * 1e3 + 500) * batch.frame_mask[:, :, None])
    results = []
    for one in (batch, moved):
        model.calibrate([one])
        results.append(model(one))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
