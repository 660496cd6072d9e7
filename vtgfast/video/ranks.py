"""Extraction under torchrun. The ranks share no work, but must end together.

torchrun stops every rank as soon as one exits with a failure. So a broken video is reported only by rank 0,
after the others have finished.
"""

import contextlib
import dataclasses
import datetime
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import distributed

from vtgfast.training.team import Team
from vtgfast.video.extraction import Extraction

_PATIENCE = datetime.timedelta(days=20)  # one rank may have a video of any length left


@dataclasses.dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    connected: bool = False

    def device(self, given: str | None) -> str | None:
        """Each rank of a machine takes a GPU of its own."""
        if self.size > 1 and given in (None, "cuda") and torch.cuda.is_available():
            return f"cuda:{int(os.environ.get('LOCAL_RANK', self.rank)) % torch.cuda.device_count()}"
        return given

    def gather(self, mine: Extraction) -> Extraction | None:
        """All the ranks' results as one, on rank 0. Ranks that are not connected each keep their own."""
        if not self.connected:
            return mine
        parts: list[Any] = [None] * self.size
        distributed.all_gather_object(parts, mine)
        if self.rank:
            return None
        times = ("seconds", "encoder_seconds", "estimated_seconds", "estimated_bytes")
        return Extraction(
            mine.store,
            [file for part in parts for file in part.extracted],
            [file for part in parts for file in part.unchanged],
            {file: reason for part in parts for file, reason in part.skipped.items()},
            sum(part.frames for part in parts),
            *(max(getattr(part, name) for part in parts) for name in times),
        )


@contextlib.contextmanager
def joined() -> Iterator[Group]:
    """The group that RANK and WORLD_SIZE describe; it is connected if MASTER_ADDR is set too."""
    rank, size = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
    if not (rank.isdecimal() and size.isdecimal() and int(size) > 1):
        yield Group()
    elif "MASTER_ADDR" not in os.environ:
        yield Group(int(rank), int(size))
    else:
        Team(int(rank), int(size)).connect("gloo", _PATIENCE)
        try:
            yield Group(int(rank), int(size), connected=True)
        finally:
            distributed.destroy_process_group()
