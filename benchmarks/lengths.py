"""How long the samples of a batch are."""

import os
from pathlib import Path

import pytest
import torch
from torch import Tensor

from vtgfast.data import read_queries


def as_mask(lengths: Tensor) -> Tensor:
    return torch.arange(int(lengths.max())) < lengths[:, None]


def small_charades() -> Path:
    folder = Path(os.environ.get("VTGFAST_DATA", ""), "charades-small")
    if not folder.is_dir():
        pytest.skip("needs charades-small in the folder that VTGFAST_DATA names")
    return folder


def charades_lengths(batch: int) -> tuple[Tensor, Tensor]:
    """The seconds and the words of Charades-STA queries, drawn at random."""
    queries = read_queries(small_charades() / "train.jsonl")
    drawn = [queries[i] for i in torch.randperm(len(queries))[:batch]]
    sizes = torch.tensor([(query.duration, len(query.text.split())) for query in drawn])
    return sizes[:, 0].ceil().long(), sizes[:, 1].long()
