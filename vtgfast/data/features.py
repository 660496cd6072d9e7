"""Video features: one array a video, [frames, channels] or [frames, layers, tokens, channels]."""

import dataclasses
import logging
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal

import numpy as np
from tqdm import tqdm

from vtgfast.data.arrays import ArrayFolder, as_floats
from vtgfast.data.errors import InputError, some
from vtgfast.data.files import PathLike
from vtgfast.data.queries import Query

log = logging.getLogger(__name__)

CACHE_BYTES = 2 << 30  # videos past this are read again whenever they are needed
SLACK_FRAMES = 2  # extractors disagree by this much about a video's end

Normalization = Literal["none", "l2"]


@dataclasses.dataclass(frozen=True)
class FeatureOptions:
    """A recipe's [features] table."""

    normalize: Normalization | tuple[Normalization, ...] = "none"
    layers: int = 0
    resample: float = 0.0
    fit_duration: bool = False
    max_frames: int = dataclasses.field(default=256, metadata={"min": 2})
    long_videos: Literal["windows", "cut"] = "windows"


class FeatureStore:
    """The videos of some queries, checked, with their streams joined by channel and prepared for a model.

    `fps` is the files' frame rate, inferred from the durations if None. `widths` and `grid` are those that
    a trained run expects. The grid is a frame's (layers, tokens), or empty where a frame is one vector.
    """

    def __init__(
        self,
        sources: Sequence[PathLike],
        queries: Sequence[Query],
        options: FeatureOptions,
        fps: float | None = None,
        widths: Sequence[int] | None = None,
        grid: Sequence[int] = (),
    ) -> None:
        self.options = options
        self._streams = [ArrayFolder(source) for source in sources]
        normalize = options.normalize
        self._normalize = (normalize,) * len(sources) if isinstance(normalize, str) else normalize
        if widths is not None and len(widths) != len(sources):
            raise InputError(f"--features: the run was trained on {len(widths)} streams, not {len(sources)}")
        if len(self._normalize) != len(sources):
            raise InputError(
                f"features.normalize has {len(self._normalize)} entries for {len(sources)} streams"
            )
        if fps is not None and not 0 < fps < float("inf"):
            raise InputError(f"--fps must be above 0, not {fps}")
        self.widths, self.grid = list(widths or []), tuple(grid)
        self._width_source = "the run was trained on"
        self._cache: dict[str, np.ndarray] = {}
        self._stored_lengths: dict[str, int] = {}
        self._scan(queries)
        self.fps = _settle_rate(fps, queries, self._stored_lengths)

    def length(self, vid: str) -> int:
        """The number of frames that `read` gives."""
        stored, step = self._stored_lengths[vid], self._step
        return max(1, int(np.ceil(stored / step - 1e-9)))

    def rate(self, query: Query) -> float:
        """Frames a second in what `read` gives."""
        if self.options.fit_duration and query.duration:
            return self.length(query.vid) / query.duration
        return self.options.resample or self.fps

    def read(self, vid: str) -> np.ndarray:
        """[frames, *grid, sum of the widths]: float32, or a grid's float16. Callers must not change it."""
        frames = self._cache[vid] if vid in self._cache else self._join(vid)
        if self._step == 1:
            return frames
        # Each new frame averages the stored ones from its start to the next one's, or repeats one.
        starts = (np.arange(self.length(vid)) * self._step + 1e-9).astype(np.int64).clip(max=len(frames) - 1)
        counts = np.diff(starts, append=len(frames)).clip(min=1).astype(np.float32)
        return (np.add.reduceat(frames, starts, dtype=np.float32).T / counts).T

    @property
    def _step(self) -> float:
        return self.fps / (self.options.resample or self.fps)

    def _scan(self, queries: Sequence[Query]) -> None:
        first_use = {query.vid: query for query in reversed(queries)}
        videos = [first_use[vid] for vid in dict.fromkeys(query.vid for query in queries)]
        room = CACHE_BYTES
        for query in tqdm(videos, "checking features", leave=False, disable=None, delay=1):
            try:
                frames = self._join(query.vid)
            except InputError as error:
                raise InputError(f"{query.where}: {error}") from None
            self._stored_lengths[query.vid] = len(frames)
            if (room := room - frames.nbytes) >= 0:
                self._cache[query.vid] = frames

    def _join(self, vid: str) -> np.ndarray:
        arrays = [self._read(stream, vid) for stream in self._streams]
        if not self.widths:
            self.widths, self._width_source = [a.shape[-1] for a in arrays], f"video {vid} has"
            self.grid = arrays[0].shape[1:-1]
        for stream, array, width in zip(self._streams, arrays, self.widths, strict=True):
            if array.shape[1:-1] != self.grid:
                found, wanted = map(_describe_grid, (array.shape[1:-1], self.grid))
                raise InputError(f"{stream.find(vid)}: {found} a frame, but {self._width_source} {wanted}")
            if array.shape[-1] != width:
                raise InputError(
                    f"{stream.find(vid)}: {array.shape[-1]} channels, but {self._width_source} {width}"
                )
        lengths = [len(array) for array in arrays]
        if max(lengths) - min(lengths) > SLACK_FRAMES:
            files = (f"{stream.find(vid)} has {n}" for stream, n in zip(self._streams, lengths, strict=True))
            raise InputError(f"the streams differ in their number of frames: {some(files)}")
        for index, how in enumerate(self._normalize):
            if how == "l2":
                norms = np.linalg.norm(arrays[index].astype(np.float64), axis=-1, keepdims=True)
                arrays[index] = (arrays[index] / norms.clip(min=1e-12)).astype(np.float32)
        return np.concatenate([a[: min(lengths)] for a in arrays], -1) if len(arrays) > 1 else arrays[0]

    def _read(self, stream: ArrayFolder, vid: str) -> np.ndarray:
        (path, array), layers = stream.load(vid), self.options.layers
        if array.ndim not in (2, 4) or array.size == 0 or array.dtype.kind not in "fiu":
            expected = "numbers, [frames, channels] or [frames, layers, tokens, channels]"
            raise InputError(f"{path}: expected {expected}, not {array.dtype} {array.shape}")
        if array.ndim == 4:
            if array.shape[1] < layers:
                raise InputError(f"{path}: {array.shape[1]} layers, but features.layers is {layers}")
            array = array[:, -layers:] if layers else array[:, -1, 0]
        return as_floats(array, path, "frame", keep_half=array.ndim == 4)


def _describe_grid(grid: tuple[int, ...]) -> str:
    return f"{grid[0]} layers of {grid[1]} tokens" if grid else "one vector"


def _settle_rate(fps: float | None, queries: Sequence[Query], lengths: dict[str, int]) -> float:
    timed = {query.vid: query.duration for query in queries if query.duration}
    if not timed:
        if fps is None:
            raise InputError(f"{queries[0].where}: no durations to infer the frame rate from; give --fps")
        return fps
    seconds, frames = np.array(list(timed.values())), np.array([lengths[vid] for vid in timed])
    measured = float(np.median(frames / seconds))
    if fps is None:
        # Lengths are rounded to whole frames, so take the simplest rate that explains them.
        simple = (float(Fraction(measured).limit_denominator(limit)) for limit in (1, 2, 4, 8, 16))
        fps = next((r for r in simple if r and np.median(abs(frames - seconds * r)) <= 1), measured)
        log.info("no --fps: taking %.4g, which fits the durations", fps)
    expected = seconds * fps
    if (off := abs(frames - expected) > SLACK_FRAMES + 0.05 * expected).any():
        vid = list(timed)[off.argmax()]
        log.warning(
            "at %.4g frames a second, %d of %d videos do not fit their durations "
            "(%s has %d frames for %g s); the typical rate is %.3g",
            *(fps, off.sum(), len(off), vid, lengths[vid], timed[vid], measured),
        )
    return fps
