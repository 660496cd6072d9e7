"""Every model on a batch of the user's own, under PyTorch's tools, and exported."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.support.alterations import alter, hook, scale, weighted_layers
from vtgfast.data.batch import collate
from vtgfast.models import Batch
from vtgfast.training import load_recipe

SPAN, MQ = {"model.hidden_size": 4}, {"model.width": 8, "model.heads": 2, "model.codebook.codes": 8}
MODELS = {
    "span": ("span", SPAN, ()),
    "paper-span": ("span-charades-sta", SPAN, ()),
    "shuffle": ("shuffle", SPAN, ()),
    "paper-shuffle": ("shuffle-charades-cd", SPAN, ()),
    "released": ("shuffle-charades-cd", SPAN | {"model.released": True}, ()),
    "mq": ("mq", MQ, ()),
    "mq-shuffle": ("mq-shuffle", MQ, ()),
    "pooled-mq": ("mq-qvhighlights", MQ, ()),
    "layered-mq": ("mq-qvhighlights", MQ, (2, 3)),
    "highlights": ("mq-tvsum", MQ, (2, 3)),
}


def build(name):
    recipe, settings, grid = MODELS[name]
    torch.manual_seed(0)
    model = load_recipe(recipe, settings).model.build(8, 6, grid).eval()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return model


def labelled(name, lengths=(19, 3, 11), words=(3, 5, 0)):
    rng, grid = np.random.default_rng(0), MODELS[name][2]
    videos = [rng.standard_normal((n, *grid, 8), np.float32) for n in lengths]
    sentences = [rng.standard_normal((n, *grid[:1], 6), np.float32) for n in words]
    batch = collate(videos, sentences, np.array([[1.0, 3]] * len(lengths)), torch.device("cpu"))
    saliency = torch.from_numpy(rng.random(batch.frame_mask.shape, np.float32)) * batch.frame_mask
    return dataclasses.replace(batch, saliency=saliency, salient=saliency > 0.5)


def losses(model, batch):
    torch.manual_seed(0)
    return torch.stack(list(model.losses(batch).values()))


@pytest.mark.parametrize("filler", [7.0, torch.nan])
@pytest.mark.parametrize("name", MODELS)
def test_padding_may_hold_anything(name, filler):
    clean = labelled(name)
    spoiled = {key: getattr(clean, key).clone() for key in ("frames", "words", "saliency", "salient")}
    for key, x in spoiled.items():
        x[~(clean.word_mask if key == "words" else clean.frame_mask)] = filler

    def results(batch):
        model = build(name)
        model.calibrate([batch])
        found = losses(model, batch)
        gradients = torch.autograd.grad(found.sum(), list(model.parameters()), materialize_grads=True)
        return found, gradients, [x for x in model.decode(batch, 3, 0.5) if x is not None]

    assert_close(results(dataclasses.replace(clean, **spoiled)), results(clean))


@pytest.mark.parametrize("name", ["paper-shuffle", "span", "layered-mq"])
def test_every_layer_honours_a_hook(name):
    model, batch = build(name), labelled(name)
    with torch.no_grad():
        for path in weighted_layers(model):
            found, expected = (losses(alter(copy.deepcopy(model), path, how), batch) for how in (hook, scale))
            assert_close(found, expected, rtol=1e-4, atol=1e-5, msg=f"{path}: {{}}".format)


@pytest.mark.parametrize("name", ["shuffle", "mq", "layered-mq"])
def test_a_start_on_the_meta_device(name):
    recipe, settings, grid = MODELS[name]
    with torch.device("meta"):
        model = load_recipe(recipe, settings).model.build(8, 6, grid)
    tensors = [*model.to_empty(device="cpu").parameters(), *model.buffers()]
    for x in tensors:
        x.data.fill_(99)
    model.apply(lambda part: getattr(part, "reset_parameters", bool)())
    assert max(x.abs().max() for x in tensors) < 9


class Decoder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model.requires_grad_(False)

    def forward(self, *fields):
        windows, scores, *others = self.model.decode(Batch(*fields), 3, 0.5)
        return [windows * (scores[..., None] >= 0), scores, *(x for x in others if x is not None)]


@pytest.mark.parametrize(
    "name", [x if x in ("span", "mq") else pytest.param(x, marks=pytest.mark.full) for x in MODELS]
)
def test_an_export_takes_any_batch_and_length(name):
    def fields(lengths, words):
        batch = labelled(name, lengths, words)
        return tuple(getattr(batch, field.name).contiguous() for field in dataclasses.fields(Batch)[:6])

    decoder, free = Decoder(build(name)), torch.export.Dim.DYNAMIC
    shapes = [{0: free, 1: free}, {0: free, 1: free}, {0: free}] * 2
    program = torch.export.export(decoder, fields((40, 9, 33), (3, 5, 1)), dynamic_shapes=(tuple(shapes),))
    for given in [
        fields((57, 20), (7, 2)),
        fields((17,) * 5, (2,) * 5),
        fields((900, 3), (2, 4)),
        fields((5,), (1,)),
        fields((2, 1), (1, 1)),
        fields((1,), (2,)),
    ]:
        assert_close(program.module()(*given), decoder(*given), rtol=1e-4, atol=1e-4)
