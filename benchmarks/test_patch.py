"""Parts of published models in training, with backward: patched, against themselves as they were."""

import copy

import pytest
import torch
from torch.utils import _pytree as pytree

import vtgfast
from benchmarks.contest import Job, as_call, check_agreement
from tests.support import published

# A part, its inputs' shapes, and whether they need a gradient: a model's first layer reads stored features.
PARTS = {
    "the gate's block": (
        lambda: published.rnn_recalibration_layer(512, 512, 512),
        [(8, 128, 512), (8, 15, 512)],
        True,
    ),
    "a 770-256-256 map": (lambda: published.two_layer_map(770, 256), [(4, 75, 50, 770)], False),
    "`LinearLayer`": (lambda: published.LinearLayer(2818, 256), [(32, 75, 2818)], False),
    "the pyramid": (lambda: published.ConvPyramid(256), [(64, 75, 256)], True),
}


@pytest.mark.parametrize("dropout", [True, False], ids=["dropout", "none"])
@pytest.mark.parametrize("name", PARTS)
def test_patched(contest, name, dropout):
    make, shapes, inner = PARTS[name]
    original, inputs = make().eval(), [torch.randn(shape, requires_grad=inner) for shape in shapes]
    if dropout and name == "the pyramid":
        pytest.skip("it has no dropout")
    patched = copy.deepcopy(original)
    assert "" in vtgfast.patch(patched).swapped

    def forward(model):
        given = [inputs[0].clone(), None] if name == "the pyramid" else inputs  # it writes to its input
        return pytree.tree_leaves(model(*given))

    upstream = [torch.randn_like(y) for y in forward(original)]
    ours, theirs = (
        as_call(lambda model=model: forward(model), [*model.parameters(), *inputs * inner], upstream)
        for model in (patched, original)
    )
    check_agreement(ours, {"unpatched": theirs}, 5e-3)  # a few values fall on the other side of a ReLU
    patched.train(dropout), original.train(dropout)
    shape = " x ".join(map(str, shapes[0])) + ", dropout 0.5" * dropout
    contest(Job(f"{name}, patched", shape, True), ours, {"unpatched": theirs}, checked=True)
