import dataclasses

import numpy as np
import pytest
import torch

from vtgfast.data import InputError, Query
from vtgfast.data.labels.ratings import Ratings
from vtgfast.models import Batch, HighlightModel
from vtgfast.training import LoadedRun, train

SHORT = {"epochs": 10, "learning_rate": 0.1}


def rated(signs):
    """Synthetic. The first channel marks highlights, with each domain's own sign, and they come late."""
    rng, queries, features = np.random.default_rng(0), [], {}
    for number in range(8 * len(signs)):
        domain, liked = list(signs)[number % len(signs)], np.arange(12) >= rng.integers(6, 11)
        features[f"v{number}"] = 5 + rng.normal(size=4) + 0.1 * rng.normal(size=(12, 4))
        features[f"v{number}"][:, 0] += signs[domain] * liked
        ratings = Ratings("youtube", tuple(range(12)), tuple((1.0 if one else -1.0,) for one in liked))
        queries.append(Query(number, f"v{number}", "sport", domain=domain, ratings=ratings))
    return {"train": queries[: 6 * len(signs)], "val": queries[6 * len(signs) :], "features": features}


@pytest.mark.parametrize("signs", [{None: 1}, {"ice hockey": 1, "café": -1}])
def test_each_domain_of_the_labels_gets_a_model(tmp_path, signs):
    outcome = train("highlight", **(given := rated(signs)), out=tmp_path, settings=SHORT)
    assert list(outcome.domains) == [name for name in signs if name]
    assert outcome.last["mAP"] == outcome.baselines["position_trend"]["mAP"] == 100
    assert outcome.baselines["position_only"]["mAP"] > 90 > outcome.baselines["random"]["mAP"]
    for query, answer in zip(
        given["val"], LoadedRun(tmp_path).answer(given["val"], given["features"]), strict=True
    ):
        liked = query.ratings.table()[:, 0] > 0
        assert answer.frame_scores[liked].min() > answer.frame_scores[~liked].max()
    assert train(**given, out=tmp_path, resume=True).last == outcome.last


def test_a_domain_stays_inside_the_run(tmp_path):
    with pytest.raises(InputError, match="cannot name a folder"):
        train("highlight", **rated({"../dog": 1}), out=tmp_path / "run")


def test_padding_reaches_no_score():
    model = HighlightModel(4)
    torch.nn.init.normal_(model.weight)
    samples = [(torch.randn(length, 4), torch.ones(1, 2)) for length in (3, 7)]
    batch = Batch.collate(samples)
    batch = dataclasses.replace(
        batch, frames=batch.frames.masked_fill(~batch.frame_mask[:, :, None], torch.nan)
    )
    alone = model(Batch.collate(samples[:1]))[0]
    torch.testing.assert_close(model(batch)[0], torch.cat([alone, torch.zeros(4)]))
