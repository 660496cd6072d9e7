"""A sentence to moments, in video files and stores."""

import functools
import heapq
import itertools
import logging
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch

from vtgfast.data.errors import InputError
from vtgfast.data.files import PathLike
from vtgfast.data.store import Encoding, Store, Video, is_store
from vtgfast.reports.moments import Timeline
from vtgfast.training.devices import pick_device
from vtgfast.training.loaded import LoadedRun
from vtgfast.video import extraction
from vtgfast.video.encoders import DEFAULT_ENCODER, Encoder
from vtgfast.video.extra import require_extra
from vtgfast.video.hits import Hit, Search
from vtgfast.video.moment import Moment
from vtgfast.video.paths import as_list, cache_folder, video_files
from vtgfast.video.shelves import Shelf, whole_store
from vtgfast.video.trained import search_shelf
from vtgfast.video.writing import Source, stored
from vtgfast.video.zero_shot import ZeroShot

log = logging.getLogger(__name__)

DEFAULT_TOP = 5
DEFAULT_MAX_LENGTH = 300.0


def find(
    query: str,
    videos: PathLike | Iterable[PathLike],
    *,
    run: PathLike | None = None,
    text: PathLike | None = None,
    encoder: PathLike | None = None,
    fps: float | None = None,
    device: str | torch.device | None = None,
    top: int = DEFAULT_TOP,
    min_score: float | None = None,
    max_length: float | None = None,
    report: PathLike | None = None,
    cut: PathLike | None = None,
) -> list[Moment]:
    """`Library(videos, ...).find(query, ...)`. For several queries, keep the `Library`."""
    library = Library(videos, run=run, text=text, encoder=encoder, fps=fps, device=device)
    return library.find(query, top=top, min_score=min_score, max_length=max_length, report=report, cut=cut)


class Library:
    """Video files, folders of them, and stores, kept open for many queries.

    The first query extracts whichever files the cache lacks; those that are broken are then in `skipped`,
    with the reason. `encoder` and `fps` follow from the run or the stores. `text` is as for `predict`.
    """

    def __init__(
        self,
        videos: PathLike | Iterable[PathLike],
        *,
        run: PathLike | None = None,
        text: PathLike | None = None,
        encoder: PathLike | None = None,
        fps: float | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        require_extra()
        extraction.check_sampling(fps)
        if not (paths := as_list(videos)):
            raise InputError("no videos were given")
        if text is not None and run is None:
            raise InputError("--text is for a --run; without one, the encoder reads the query")
        self.skipped: dict[str, str] = {}
        self._device, self._text, self._fps = pick_device(device), text, fps
        folders = {os.path.realpath(path): path for path in paths if is_store(path)}
        self._stores = [Store(folder) for folder in folders.values()]
        self._files = video_files([path for path in paths if not is_store(path)])
        self._run = None if run is None else LoadedRun(run, device=self._device)
        self._encoder_name = encoder
        self._require_agreement()

    def find(
        self,
        query: str,
        *,
        top: int = DEFAULT_TOP,
        min_score: float | None = None,
        max_length: float | None = None,
        report: PathLike | None = None,
        cut: PathLike | None = None,
    ) -> list[Moment]:
        """Up to `top` moments, best first, none under `min_score` or over `max_length` seconds.

        `report` is an HTML page to write, and `cut` a folder to save the moments in.
        """
        _check_request(query, top, min_score, max_length, report, cut)
        searches = self._searches(query, max_length)
        ranked = heapq.merge(*map(_labelled, self._shelves, searches), key=lambda item: -item[0].score)
        moments, curves = [], {}
        for hit, shelf, search in self._once_each(ranked):
            name, video = shelf.video(hit.video)
            start, end = round(hit.start, 3), round(min(hit.end, video.duration), 3)
            moment = Moment(name, start, end, round(hit.score, 4))
            if min_score is not None and moment.score < min_score:
                break
            moments.append(moment)
            if name not in curves:
                _warn_if_changed(shelf.store, video)
                curves[name] = video.duration, functools.partial(search.curve, hit.video)
            if len(moments) == top:
                break
        if report is not None or cut is not None:
            from vtgfast.video import results

            if report is not None:
                method = f"the run {self._run.folder}" if self._run else self._encoder.name
                timelines = {name: Timeline(seconds, *curve()) for name, (seconds, curve) in curves.items()}
                results.write_report(report, query, method, moments, timelines)
            if cut is not None:
                self.skipped |= results.save_clips(Path(cut), moments)
        return moments

    def _searches(self, query: str, max_length: float | None) -> Sequence[Search]:
        """A query that cannot be encoded is refused before any video is extracted."""
        if self._run is None:
            vector = self._encoder.sentence(query)
            return [ZeroShot(shelf, vector, max_length or DEFAULT_MAX_LENGTH) for shelf in self._shelves]
        self._run.require_sentence(query, self._text)
        if self._run.encoding and self._run.text_encoder == self._run.video_encoder and self._text is None:
            self._encoder.sentence(query)
        options = max_length or math.inf, self._run, self._text, lambda text: self._encoder.sentence(text)
        return [search_shelf(shelf, query, *options) for shelf in self._shelves]

    @staticmethod
    def _once_each(ranked: Iterable[tuple[Hit, Shelf, Search]]) -> Iterator[tuple[Hit, Shelf, Search]]:
        """A video that is on two shelves counts from the one that finds it first."""
        owners: dict[str, Shelf] = {}
        for hit, shelf, search in ranked:
            if owners.setdefault(shelf.video(hit.video)[1].source, shelf) is shelf:
                yield hit, shelf, search

    @property
    def _encodings(self) -> list[Encoding]:
        """The run's first, as it decides the rate."""
        trained = [self._run.encoding] if self._run and self._run.encoding else []
        return trained + [store.encoding for store in self._stores]

    @functools.cached_property
    def _encoder(self) -> Encoder:
        names = [encoding.encoder for encoding in self._encodings] or [DEFAULT_ENCODER]
        present = (name for name in names if not os.path.isabs(name) or os.path.isdir(name))
        if (name := self._encoder_name or next(present, None)) is None:
            raise InputError(f"the encoder is no longer in {names[0]}; give its place as --encoder")
        encoder = Encoder(name, self._device)
        for store in self._stores:
            encoder.require_made(store.encoding, store.folder)
        if self._run and self._run.encoding:
            encoder.require_made(self._run.encoding, f"the store that {self._run.folder} was trained on")
        return encoder

    @functools.cached_property
    def _shelves(self) -> list[Shelf]:
        shelves = [whole_store(store) for store in self._stores]
        if self._files:
            shelves += self._extracted()
        if not (shelves := [shelf for shelf in shelves if len(shelf)]):
            raise InputError("no video could be read" if self._files else "the store has no videos")
        return shelves

    def _extracted(self) -> list[Shelf]:
        fps, layers = self._fps or next((e.fps for e in self._encodings), extraction.DEFAULT_FPS), 0
        if self._run:
            fps, layers = self._fps or self._run.features.fps, next(iter(self._run.features.grid), 0)
        folder = cache_folder() / "stores" / f"{self._encoder.fingerprint}-{float(fps)}fps-{layers}"
        done, videos = extraction.update(folder, self._files, self._encoder, fps, layers)
        self.skipped |= done.skipped
        return [Shelf(Store(folder), videos)] if videos else []

    def _require_agreement(self) -> None:
        """All that can be refused before the encoder is loaded."""
        for one, other in itertools.pairwise(self._stores):
            if one.encoding.fingerprint != other.encoding.fingerprint:
                raise InputError(
                    f"{one.folder} and {other.folder} are from different encoders, so their scores do not "
                    f"compare: {one.encoding.encoder} and {other.encoding.encoder}"
                )
        for store in self._stores:
            if self._fps not in (None, store.encoding.fps):
                raise InputError(f"--fps {self._fps:g}: {store.folder} was made with {store.encoding.fps:g}")
        if self._run:
            self._require_fitting(self._run)

    def _require_fitting(self, run: LoadedRun) -> None:
        if not run.protocol.windows:
            raise InputError(f"{run.folder}: the run rates highlights, and gives no moments")
        if len(run.features.widths) != 1:
            raise InputError(f"{run.folder}: the run joins several streams of features, and find has one")
        if run.encoding is None:
            if self._files and not (self._encoder_name or self._stores):
                raise InputError(
                    f"{run.folder}: the run was not trained on a store; give the model that made its "
                    "features as --encoder"
                )
            log.warning("%s was not trained on a store, so it cannot confirm the encoder", run.folder)
        for store in self._stores:
            if run.encoding and store.encoding.fingerprint != run.encoding.fingerprint:
                raise InputError(
                    f"{store.folder} is from another encoder than the run was trained on: "
                    f"{store.encoding.encoder}, not {run.encoding.encoder}"
                )


def _labelled(shelf: Shelf, search: Search) -> Iterator[tuple[Hit, Shelf, Search]]:
    return ((hit, shelf, search) for hit in search.hits())


def _check_request(
    query: str,
    top: int,
    min_score: float | None,
    max_length: float | None,
    report: PathLike | None,
    cut: PathLike | None,
) -> None:
    if not query.strip():
        raise InputError("the query is empty")
    if top < 1:
        raise InputError(f"--top must be 1 or more, not {top}")
    if min_score is not None and math.isnan(min_score):
        raise InputError("--min-score must be a number")
    if max_length is not None and not max_length > 0:
        raise InputError(f"--max-length must be above 0, not {max_length:g}")
    if report is not None and os.path.isdir(report):
        raise InputError(f"--report {report}: a folder; name the page to write")
    # `--report videos/*` would otherwise take the first video for the page.
    if report is not None and os.path.isfile(report) and Path(report).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--report {report}: it exists, and is not an .html page to replace")
    if cut is not None and os.path.exists(cut) and not os.path.isdir(cut):
        raise InputError(f"--cut {cut}: a file, not a folder")


def _warn_if_changed(store: Store, video: Video) -> None:
    now = stored(store, store.record_path(video.source))
    if now and os.path.isfile(video.source) and not Source.of(video.source).matches(now):
        log.warning("%s has changed since it was extracted into %s", video.source, store.folder)
