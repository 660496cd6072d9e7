"""A data set's frames and words in a device's memory, where a batch is one gather of each."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from vtgfast.data.batch import Padded, send
from vtgfast.data.dataset import Crop, Dataset


class ResidentData:
    def __init__(self, frames: "_Table", words: "_Table", videos: np.ndarray, size: int) -> None:
        """`videos` has each query's array among the `frames`. `size` is in bytes."""
        self._frames, self._words, self._videos, self.size = frames, words, videos, size

    @classmethod
    def upload(cls, dataset: Dataset, device: torch.device, room: int) -> "ResidentData | None":
        """None if it would take more than `room` bytes."""
        videos, step = dataset.videos, dataset.videos.options.max_frames
        firsts, places = _distinct_videos(dataset)
        lengths, word_shape = dataset.lengths[firsts], dataset.sentences[0].shape[1:]
        counts = np.array([len(dataset.sentences[index]) for index in range(len(dataset))], dtype=np.int64)
        size = int(lengths.sum()) * videos.frame_bytes + int(counts.sum()) * 4 * math.prod(word_shape)
        if size > room:
            return None
        frames = _Table(lengths, videos.frame_shape, videos.dtype, device)
        for number, (query, length) in enumerate(zip(firsts.tolist(), lengths.tolist(), strict=True)):
            for start in range(0, length, step):
                frames.write(number, start, dataset.frames(Crop(query, start, min(start + step, length))))
        words = _Table(counts, word_shape, torch.float32, device)
        for index in range(len(dataset)):
            words.write(index, 0, dataset.sentences[index])
        return cls(frames, words, places, size)

    def gather(
        self, crops: Sequence[Crop], frame_count: Callable[[int], int], word_count: Callable[[int], int]
    ) -> tuple[Padded, Padded]:
        """The crops' frames and words. The two functions give the padded length for a longest row."""
        queries, starts, stops = np.array(crops).T
        frames = self._frames.gather(self._videos[queries], starts, stops - starts, frame_count)
        return frames, self._words.gather(queries, 0 * starts, self._words.lengths[queries], word_count)


class _Table:
    """Arrays end to end, and after them a row of zeros, which the padding shows."""

    def __init__(
        self, lengths: np.ndarray, row: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.lengths, self._offsets = lengths, np.cumsum([0, *lengths])
        self._axis = int(len(row) == 3)  # as in a batch, each layer of tokens lies together
        shape = *row[: self._axis], int(self._offsets[-1]) + 1, *row[self._axis :]
        self._values = torch.zeros(shape, dtype=dtype, device=device)

    def write(self, array: int, start: int, rows: np.ndarray) -> None:
        target = self._values.narrow(self._axis, int(self._offsets[array]) + start, len(rows))
        target.copy_(torch.from_numpy(np.array(np.moveaxis(rows, 0, self._axis), order="C")))

    def gather(
        self, arrays: np.ndarray, starts: np.ndarray, lengths: np.ndarray, count: Callable[[int], int]
    ) -> Padded:
        places = np.arange(count(int(lengths.max())))
        rows = np.where(
            places < lengths[:, None], (self._offsets[arrays] + starts)[:, None] + places, self._offsets[-1]
        )
        values = self._values.index_select(
            self._axis, send(torch.from_numpy(rows.ravel()), self._values.device)
        )
        values = values.unflatten(self._axis, rows.shape)
        return Padded(values.movedim(0, 2) if self._axis else values, lengths)


def _distinct_videos(dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """The first query of each video, and each query's place among those."""
    firsts: dict[str, int] = {}
    return np.unique(
        [firsts.setdefault(q.vid, index) for index, q in enumerate(dataset.queries)], return_inverse=True
    )
