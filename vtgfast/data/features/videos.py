"""Video features as a model gets them: checked, joined, normalised and resampled, and read when needed."""

import dataclasses
import functools
import logging
import math
import os
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
import torch
from tqdm import tqdm

from vtgfast.data.features.arrays import Features, Source, open_source
from vtgfast.data.features.cache import Cache
from vtgfast.data.features.rates import Timing, stated_rate
from vtgfast.data.features.signature import Signature
from vtgfast.data.features.store import Store
from vtgfast.data.features.streams import MAX_FRAMES, Streams
from vtgfast.data.labels.query import Query, first_of_each_video
from vtgfast.utils.bounds import Count, NonNegativeFloat, TwoOrMore
from vtgfast.utils.errors import InputError, located

log = logging.getLogger(__name__)

Normalization = Literal["none", "l2"]


@dataclasses.dataclass(frozen=True)
class FeatureOptions:
    """A recipe's [features] table."""

    normalize: Normalization | tuple[Normalization, ...] = "none"
    layers: Count = 0
    resample: NonNegativeFloat = 0.0
    resample_by: Literal["mean", "pick"] = "mean"
    fit_duration: bool = False
    max_frames: TwoOrMore = 256
    long_videos: Literal["windows", "cut"] = "windows"
    pad: bool = False

    @property
    def follows_durations(self) -> bool:
        """Whether each video's own rate is used, and not one for all."""
        return self.fit_duration or bool(self.resample and self.resample_by == "pick")


def open_features(features: Features | Sequence[Features], *, layered: bool = False) -> list[Source]:
    """One stream or several. Of a store, `layered` takes the tokens in place of the pooled vectors."""
    return [open_source(source, layered=layered) for source in each_stream(features)]


def each_stream(features: Features | Sequence[Features] | None) -> list[Features]:
    if isinstance(features, str | os.PathLike | Mapping | Store | Source):
        return [features]
    if hasattr(features, "shape"):
        raise InputError("features must be a path or a dict with an array for each video, not one array")
    return list(features or ())


def first_spellings(queries: Sequence[Query], source: Source) -> dict[str, str]:
    """For each id, the first that means the same video."""
    first: dict[str, str] = {}
    for query in queries:
        with located(query.where):
            first.setdefault(source.find(query.vid), query.vid)
    return {query.vid: first[source.find(query.vid)] for query in queries}


class VideoFeatures:
    """The videos of some queries, each read through once, with their streams joined by channel.

    `fps` is the files' frame rate; if None, it is a store's own, or inferred from the durations. `widths` and
    `grid` are those that a trained run expects. With `strict_rate`, durations that contradict the rate are an
    error and not a warning.
    """

    def __init__(
        self,
        sources: Sequence[Features],
        queries: Sequence[Query],
        options: FeatureOptions,
        fps: float | None = None,
        widths: Sequence[int] = (),
        grid: Sequence[int] = (),
        *,
        strict_rate: bool = False,
    ) -> None:
        self.options, normalize = options, options.normalize
        self.sources = open_features(sources, layered=options.layers > 0)
        self._normalize = (normalize,) * len(sources) if isinstance(normalize, str) else normalize
        if len(self._normalize) != len(sources):
            raise InputError(
                f"features.normalize has {len(self._normalize)} entries for {len(sources)} streams"
            )
        fps = stated_rate(fps, self.sources)
        self._streams = Streams(self.sources, options.layers, widths, grid)
        self._cache = Cache() if any(source.needs_cache for source in self.sources) else None
        self._stored_lengths: dict[str, int] = {}
        self._all_half = True
        self.signatures: list[Signature] = []
        self._scan(queries, timed=fps is not None)
        self.widths, self.grid = self._streams.widths, self._streams.grid
        self._durations = {query.vid: self._known_duration(query) for query in queries}
        self.timing = Timing(queries, self._stored_lengths)
        self.fps = self._settle_rate(fps, strict_rate)
        if (longest := max(n / self._step(vid) for vid, n in self._stored_lengths.items())) > MAX_FRAMES:
            raise InputError(
                f"features.resample would make {longest:.3g} frames of a video; the limit is {MAX_FRAMES:,}"
            )

    @property
    def frame_shape(self) -> tuple[int, ...]:
        return *self.grid, sum(self.widths)

    @functools.cached_property
    def dtype(self) -> torch.dtype:
        """Of a batch. It is float32, but every token of several layers is too much to widen on the host."""
        half = self._all_half and all(self._step(vid) == 1 for vid in self._stored_lengths)
        return torch.float16 if half else torch.float32

    @property
    def frame_bytes(self) -> int:
        return math.prod(self.frame_shape) * self.dtype.itemsize

    def length(self, vid: str) -> int:
        """The number of frames that `read` gives."""
        stored, step = self._stored_lengths[vid], self._step(vid)
        return max(1, int(np.ceil(stored / step - 1e-9)))

    def rate(self, query: Query) -> float:
        """Frames a second in what `read` gives."""
        if self.options.fit_duration and (duration := self._known_duration(query)):
            return self.length(query.vid) / duration
        return self.options.resample or self.fps

    def duration(self, query: Query) -> float:
        """In seconds: the label's, or else a store's, or else as long as the frames last."""
        return self._known_duration(query) or self.length(query.vid) / self.rate(query)

    def read(self, vid: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """[frames, *grid, sum of the widths]: float32, or a grid's float16. Callers must not change it."""
        length, stored, step = self.length(vid), self._stored_lengths[vid], self._step(vid)
        stop = length if stop is None else stop
        if step == 1:
            return self._read_stored(vid, start, stop)
        # Each new frame averages the stored ones from its start to the next one's, or repeats one.
        edges = (np.arange(start, stop + 1) * step + 1e-9).astype(np.int64).clip(max=stored - 1)
        edges[-1] = stored if stop == length else max(edges[-1], edges[-2] + 1)
        frames = self._read_stored(vid, int(edges[0]), int(edges[-1]))
        if self.options.resample_by == "pick":
            return frames[edges[:-1] - edges[0]].astype(np.float32)
        counts = np.diff(edges).clip(min=1).astype(np.float32)
        return (np.add.reduceat(frames, edges[:-1] - edges[0], dtype=np.float32).T / counts).T

    def _known_duration(self, query: Query) -> float | None:
        return query.duration or stored_duration(self.sources, query.vid)

    def _step(self, vid: str) -> float:
        """Stored frames for each that `read` gives."""
        rate = self.options.resample
        if rate and self.options.resample_by == "pick" and (duration := self._durations[vid]):
            return self._stored_lengths[vid] / duration / rate
        return self.fps / (rate or self.fps)

    def _read_stored(self, vid: str, start: int, stop: int) -> np.ndarray:
        if self._cache is not None and vid in self._cache:
            return self._cache.read(vid, start, stop, may_map=True)
        with self._streams.open(vid) as video:
            if video.length != self._stored_lengths[vid]:
                raise InputError(f"{video.streams[0].place}: the file changed while it was in use")
            return _joined(self._normalized(video.read(start, stop, mapped=True)))

    def _scan(self, queries: Sequence[Query], timed: bool) -> None:
        videos = first_of_each_video(queries)
        for source in self.sources:  # so that a missing file is named at once, however large the rest are
            first_spellings(videos, source)
        if not timed and not any(query.duration for query in queries):
            raise InputError(f"{queries[0].where}: no durations to infer the frame rate from; give --fps")
        uneven = []
        for query in tqdm(videos, "checking features", leave=False, disable=None, delay=1):
            with located(query.where):
                if self._scan_video(query.vid):
                    uneven.append(query.vid)
        if uneven:
            log.info(
                "%d of %d videos' streams differ by a frame or two, and were cut to the shortest (first: %s)",
                *(len(uneven), len(videos), uneven[0]),
            )
        for source in self.sources:
            if not source.encoding and (
                others := [pair for pair in source.found.items() if len(set(pair)) > 1]
            ):
                log.info("%s: %d ids are spelt another way (%s is %s)", source.title, len(others), *others[0])

    def _scan_video(self, vid: str) -> bool:
        """Check, measure and cache one video. Returns whether its streams had to be cut to one length."""
        with self._streams.open(vid) as video:
            self.signatures = self.signatures or [Signature.empty(width) for width in self._streams.widths]
            sums, cache = [np.zeros((2, width)) for width in self._streams.widths], self._cache
            for parts in map(self._normalized, video.checked_chunks()):
                for total, part in zip(sums, parts, strict=True):
                    total += Signature.row_sums(part)
                    self._all_half &= part.dtype == np.float16
                if cache is not None and not cache.append(vid, _joined(parts)):
                    cache = None
            for signature, total in zip(self.signatures, sums, strict=True):
                signature.add(total / video.length)
            self._stored_lengths[vid] = video.length
            return video.is_uneven

    def _normalized(self, parts: list[np.ndarray]) -> list[np.ndarray]:
        return [
            _unit(part) if how == "l2" else part for part, how in zip(parts, self._normalize, strict=True)
        ]

    def _settle_rate(self, fps: float | None, strict: bool) -> float:
        timing = self.timing
        if fps is None:
            fps = timing.inferred_rate()
            log.info("no --fps: taking %.4g, which fits the durations", fps)
        if strict and timing.contradicts(fps):
            raise InputError(
                f"--features: by the durations they have {timing.typical_rate:.3g} frames a second "
                f"({timing.misfits(fps, 0.15)[0]}), but the run was trained on {fps:.4g}; "
                "give their rate as --fps"
            )
        if misfits := timing.misfits(fps):
            log.warning(
                "at %.4g frames a second, %d of %d videos do not fit their durations (%s); "
                "the typical rate is %.3g%s",
                *(fps, len(misfits), len(timing), misfits[0], timing.typical_rate),
                ", but this recipe times each video by its own duration" * self.options.follows_durations,
            )
        return fps


def stored_duration(sources: Sequence[Source], vid: str) -> float | None:
    return next(filter(None, (source.duration(vid) for source in sources)), None)


def _unit(frames: np.ndarray) -> np.ndarray:
    norms = np.linalg.norm(frames.astype(np.float64), axis=-1, keepdims=True)
    return (frames / norms.clip(min=1e-12)).astype(np.float32)


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    return np.concatenate(parts, -1) if len(parts) > 1 else parts[0]


def with_durations(
    queries: Sequence[Query], features: Features | Sequence[Features], fps: float | None = None
) -> list[Query]:
    """The queries, with any missing duration taken from the features. Only their headers are read."""
    if all(query.duration for query in queries):
        return list(queries)
    sources = open_features(features)
    fps, streams = stated_rate(fps, sources), Streams(sources, None)
    lengths: dict[str, int] = {}
    for query in first_of_each_video(query for query in queries if fps is None or not query.duration):
        with located(query.where), streams.open(query.vid) as video:
            lengths[query.vid] = video.length
    if fps is None:
        if not (timing := Timing(queries, lengths)):
            raise InputError("durations follow from the features only at a known rate; give --fps")
        fps = timing.inferred_rate()
    return [
        q
        if q.duration
        else dataclasses.replace(q, duration=stored_duration(sources, q.vid) or lengths[q.vid] / fps)
        for q in queries
    ]
