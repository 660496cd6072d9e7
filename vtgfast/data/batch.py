"""What a model is given."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


@dataclasses.dataclass(frozen=True)
class Batch:
    """Padded with zeros. Lengths stay on the CPU, so that reading them never waits for a GPU."""

    frames: Tensor  # [B, T, C]
    frame_mask: Tensor  # [B, T]
    frame_lengths: Tensor  # [B]
    words: Tensor  # [B, N, E]
    word_mask: Tensor  # [B, N]
    word_lengths: Tensor  # [B]
    moments: Tensor | None = None  # [B, 2]: in frames, not rounded, with 0 <= start <= end <= length


def collate(
    videos: Sequence[np.ndarray],
    sentences: Sequence[np.ndarray],
    moments: np.ndarray | None,
    device: torch.device,
) -> Batch:
    targets = None if moments is None else _send(torch.from_numpy(moments).float(), device)
    return Batch(*_pad(videos, device), *_pad(sentences, device), targets)


def _pad(rows: Sequence[np.ndarray], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    lengths = np.array([len(row) for row in rows], dtype=np.int64)
    longest = max(1, int(lengths.max()))
    shape = len(rows), longest, rows[0].shape[1]
    padded = torch.empty(shape, dtype=torch.float32, pin_memory=device.type == "cuda")
    for target, row in zip(padded.numpy(), rows, strict=True):
        target[: len(row)], target[len(row) :] = row, 0
    mask = torch.from_numpy(np.arange(longest) < lengths[:, None])
    return _send(padded, device), _send(mask, device), torch.from_numpy(lengths)


def _send(x: Tensor, device: torch.device) -> Tensor:
    # A copy from pageable memory may wait for the GPU's queue.
    return x.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else x.to(device)
