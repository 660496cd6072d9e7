"""What a model is given."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vtgfast.reference.bilstm import gather_frames


@dataclasses.dataclass(frozen=True)
class Repeats:
    """Which of a batch's videos are the same, so that work that reads no query is done once for each."""

    firsts: tuple[Tensor, Tensor] | None = None  # [U]: the first row of each, on the CPU and on the device
    places: Tensor | None = None  # [B]: which of those each row shows

    @classmethod
    def among(cls, videos: Sequence[Hashable], device: torch.device) -> "Repeats":
        """`videos` has a name for each row's."""
        numbers: dict[Hashable, int] = {}
        places = np.array([numbers.setdefault(video, len(numbers)) for video in videos], dtype=np.int64)
        if len(numbers) == len(videos):
            return cls()
        firsts = torch.from_numpy(np.unique(places, return_index=True)[1].astype(np.int64))
        return cls((firsts, _send(firsts, device)), _send(torch.from_numpy(places), device))

    def drop(self, x: Tensor) -> Tensor:
        """From a row for each query to a row for each distinct video."""
        return x if self.firsts is None else x.index_select(0, self.firsts[not x.is_cpu])

    def restore(self, x: Tensor) -> Tensor:
        """From a row for each distinct video to a row for each query."""
        return x if self.places is None else x.index_select(0, self.places)


@dataclasses.dataclass(frozen=True)
class Batch:
    """Padded with zeros. Lengths stay on the CPU, so that reading them never waits for a GPU."""

    frames: Tensor  # [B, T, C], or [B, T, layers, tokens, C] in float32 or float16
    frame_mask: Tensor  # [B, T]
    frame_lengths: Tensor  # [B]
    words: Tensor  # [B, N, E], or [B, N, layers, E]
    word_mask: Tensor  # [B, N]
    word_lengths: Tensor  # [B]
    moments: Tensor | None = None  # [B, 2]: in frames, not rounded, with 0 <= start <= end <= length
    windows: Tensor | None = None  # [B, W, 2]: all of a query's moments, padded with repeats of the last
    saliency: Tensor | None = None  # [B, T], from 0 to 1, where annotators rated the frames
    salient: Tensor | None = None  # [B, T]: which of them count as highlights
    # [B, 3]: frames a second, the crop's first frame in its video, and frames from there to the video's end
    clock: Tensor | None = None
    repeats: Repeats = Repeats()  # known only at inference
    # [B, T], in shuffled copies: each frame's row in `frames.flatten(0, 1)`, which then holds the originals
    source: Tensor | None = None

    def gathered(self) -> "Batch":
        """The same batch with no `source`: `frames` has each video in its own row and order."""
        if self.source is None:
            return self
        return dataclasses.replace(self, frames=gather_frames(self.frames, self.source), source=None)

    def labels(self) -> tuple[Tensor, Tensor]:
        """`moments` and `windows`, which a loss cannot do without."""
        if self.moments is None:
            raise ValueError("batch has no moments to compute a loss from")
        return self.moments, self.moments[:, None] if self.windows is None else self.windows

    def per_video(self, x: Tensor) -> Tensor:
        """`x`, which has a row for each query, repeated if the batch holds several videos for each."""
        copies = len(self.frame_mask) // max(len(x), 1)
        return torch.cat([x] * copies) if copies > 1 else x


def collate(
    videos: Sequence[np.ndarray],
    sentences: Sequence[np.ndarray],
    moments: np.ndarray | None,
    device: torch.device,
    pad_to: int = 1,
    **more: np.ndarray,
) -> Batch:
    """Videos are padded to `pad_to` frames or more. `more` holds the other fields, already padded."""
    if moments is not None:
        more = {"moments": moments, "windows": moments[:, None]} | more
    tensors = {
        name: torch.from_numpy(a if a.dtype == bool else a.astype(np.float32)) for name, a in more.items()
    }
    optional: dict[str, Any] = {name: _send(tensor, device) for name, tensor in tensors.items()}
    return Batch(*_pad(videos, pad_to, device), *_pad(sentences, 1, device), **optional)


def _pad(rows: Sequence[np.ndarray], least: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    lengths = np.array([len(row) for row in rows], dtype=np.int64)
    longest = max(1, least, int(lengths.max()))
    shape = len(rows), longest, *rows[0].shape[1:]
    # Every token of several layers is too much to widen on the host.
    half = rows[0].ndim == 4 and all(row.dtype == np.float16 for row in rows)
    # Layers are read one at a time, so each lies together in memory.
    order = (2, 0, 1, 3, 4) if len(shape) == 5 else tuple(range(len(shape)))
    padded = torch.empty_permuted(
        shape, order, dtype=torch.float16 if half else torch.float32, pin_memory=device.type == "cuda"
    )
    for target, row in zip(padded.numpy(), rows, strict=True):
        target[: len(row)], target[len(row) :] = row, 0
    mask = torch.from_numpy(np.arange(longest) < lengths[:, None])
    return _send(padded, device), _send(mask, device), torch.from_numpy(lengths)


def _send(x: Tensor, device: torch.device) -> Tensor:
    # A copy from pageable memory may wait for the GPU's queue.
    return x.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else x.to(device)
