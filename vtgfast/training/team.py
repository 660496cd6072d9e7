"""The processes that train one model together, as torchrun starts them."""

import atexit
import contextlib
import dataclasses
import datetime
import logging
import os
import secrets
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import distributed

from vtgfast.data.errors import InputError
from vtgfast.training import devices

T = TypeVar("T")

# One machine may take far longer than another to check the features. A rank that dies is noticed at once.
_PATIENCE = datetime.timedelta(hours=3)


class RepeatedError(InputError):
    """An error that another process on this machine also raises, and reports."""


@dataclasses.dataclass(frozen=True)
class Team:
    """Every rank must make the same calls in the same order. Alone, they cost nothing."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0

    @classmethod
    def of_this_process(cls) -> "Team":
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        if distributed.is_available() and distributed.is_initialized():
            return cls(distributed.get_rank(), distributed.get_world_size(), local_rank)
        if {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
            return cls(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), local_rank)
        return cls()

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def pick_device(self, name: str | torch.device | None) -> torch.device:
        """By default, the GPU of the local rank, if the machine has GPUs."""
        if self.size == 1:
            return devices.pick_device(name)
        wanted = str(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1
        if wanted.startswith("cuda:") and wanted != f"cuda:{self.local_rank}" and neighbours:
            raise InputError(f"--device {name}: each process needs a GPU of its own; give --device cuda")
        return devices.pick_device(f"cuda:{self.local_rank}" if wanted == "cuda" else wanted)

    @contextlib.contextmanager
    def joined(self, device: torch.device) -> Iterator[None]:
        """Connect to the others, unless the caller has. Meanwhile only the leader logs."""
        if self.size > 1 and not distributed.is_initialized():
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            self.connect(backend, _PATIENCE)
            atexit.register(_leave)
        logger = logging.getLogger("vtgfast")
        level = logger.level
        logger.setLevel(level if self.leads else logging.ERROR)
        try:
            yield
        finally:
            logger.setLevel(level)

    def connect(self, backend: str, patience: datetime.timedelta) -> None:
        """Make the process group, in a part of torchrun's store that holds nothing yet.

        The store outlives a restart, and ranks that read their dead peers' addresses from it hang. So each
        rank asks the leader for a new prefix, under a token that no earlier rank has used.
        """
        store = next(distributed.rendezvous("env://", timeout=patience))[0]
        token = secrets.token_hex(8)
        if self.leads:
            while store.add(f"{token}/ranks", 0) < self.size - 1:
                for rank in range(1, self.size):
                    store.set(store.get(f"vtgfast/{rank}").decode(), token)
                time.sleep(0.02)
        else:
            store.set(f"vtgfast/{self.rank}", token)
            token = store.get(token).decode()
            store.add(f"{token}/ranks", 1)
        fresh = distributed.PrefixStore(token, store)
        distributed.init_process_group(
            backend, store=fresh, rank=self.rank, world_size=self.size, timeout=patience
        )

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, in their order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value)
        return values

    def each(self, work: Callable[[], T]) -> T:
        """What `work` gives on this rank. A user's mistake on any rank is raised on all, so none waits."""
        if self.size == 1:
            return work()
        failure: InputError | OSError | None = None
        try:
            result = work()
        except (InputError, OSError) as error:
            failure = error
        for rank, found in enumerate(self.gather(failure)):
            if found is not None:
                raise self.common(InputError(f"rank {rank}: {found}") if rank else found)
        return result

    def common(self, error: Exception) -> Exception:
        """What to raise for an `error` that every rank has."""
        return RepeatedError(str(error)) if self.local_rank else error

    def lead(self, work: Callable[[], T]) -> T:
        """What `work` gives on the leader, which alone calls it."""
        box: list[Any] = [self.each(work if self.leads else lambda: None)]
        if self.size > 1:
            distributed.broadcast_object_list(box)
        return box[0]


ALONE = Team()


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
