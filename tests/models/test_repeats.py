"""Inference does the work that reads no query once for each video."""

import dataclasses

import pytest
import torch

from tests.support.batches import inference_batches
from tests.training.small import small, small_data
from vtgfast.data.batch import Repeats
from vtgfast.training import load_recipe
from vtgfast.training.datasets import given_sources, load_data


@pytest.mark.parametrize(
    ("name", "settings", "shared"),
    [
        ("span", {"features.max_frames": 12}, "match.frame"),
        ("mq", {}, "match.frame"),
        ("span-charades-sta", {}, "video_lstms.0"),
        ("shuffle-charades-sta", {"model.released": True}, "backbone.video_lstms.0"),
        ("mq-charades-sta", {"features.layers": 0}, "adapter.video_map"),
        ("mq-charades-sta", {"features.layers": 2}, None),
    ],
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_sharing_changes_no_answer(tmp_path, name, settings, shared, device):
    recipe = load_recipe(name, small(name) | settings)
    paths = small_data(tmp_path, layers=recipe.features.layers, tokens=3)
    data = load_data(given_sources(**paths, fps=None), recipe)
    torch.manual_seed(0)
    model, rows = recipe.model.build(16, 16, data.val.videos.grid).to(device).eval(), []
    if shared:
        model.get_submodule(shared).register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))

    crops, batch = next(inference_batches(data.val, 7, torch.device(device)))
    distinct = len({(data.val.queries[crop.query].vid, crop.start) for crop in crops})
    assert (distinct, len(batch.repeats.firsts[0])) == (4, 4)  # each video has two queries
    results = [model.decode(one, 3, 0.5) for one in (batch, dataclasses.replace(batch, repeats=Repeats()))]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert rows == ([4, 7] if shared else [])
