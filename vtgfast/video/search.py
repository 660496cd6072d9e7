"""A sentence to moments, in video files and stores."""

import functools
import heapq
import logging
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch

from vtgfast.data.errors import InputError
from vtgfast.data.files import PathLike, each_path
from vtgfast.data.store import VERSION, Encoding, Store, Video, is_store
from vtgfast.reports.moments import Timeline
from vtgfast.training.devices import pick_device
from vtgfast.training.loaded import LoadedRun
from vtgfast.video import agreement, extraction
from vtgfast.video.encoders import DEFAULT_ENCODER, Encoder, recorded_encoder
from vtgfast.video.extra import require_extra
from vtgfast.video.hits import Hit, Search
from vtgfast.video.moment import Moment
from vtgfast.video.paths import cache_folder, has_video_name, video_files
from vtgfast.video.shelves import Shelf, whole_store
from vtgfast.video.source_file import SourceFile
from vtgfast.video.trained import search_shelf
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
        if not (paths := each_path(videos)):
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
        agreement.require_alike(self._stores, fps)
        if self._run:
            agreement.require_fitting(self._run, self._stores)
            if self._files:
                agreement.require_fitting_files(self._run, fps, bool(encoder or self._stores))
            if self._run.encoding is None:
                log.warning(
                    "%s was not trained on a store, so it cannot confirm the encoder", self._run.folder
                )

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
                _warn_if_stale(shelf.store, video)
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
            slowest = min([store.encoding.fps for store in self._stores] or [self._files_fps])
            if max_length and max_length * slowest < 1 - 1e-9:
                raise InputError(
                    f"--max-length {max_length:g}: a frame lasts {1 / slowest:g} s; shorter moments need a "
                    "higher --fps"
                )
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
            if owners.setdefault(os.path.realpath(shelf.video(hit.video)[0]), shelf) is shelf:
                yield hit, shelf, search

    @property
    def _encodings(self) -> list[Encoding]:
        trained = [self._run.encoding] if self._run and self._run.encoding else []
        return trained + [store.encoding for store in self._stores]

    @functools.cached_property
    def _encoder(self) -> Encoder:
        name = self._encoder_name or (
            recorded_encoder(self._encodings) if self._encodings else DEFAULT_ENCODER
        )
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

    @property
    def _files_fps(self) -> float:
        if self._run:
            return self._fps or self._run.features.fps
        return self._fps or next((store.encoding.fps for store in self._stores), extraction.DEFAULT_FPS)

    def _extracted(self) -> list[Shelf]:
        fps, layers = self._files_fps, agreement.layers_of(self._run) if self._run else 0
        # Releases that share the cache each keep to their own version's stores.
        folder = (
            cache_folder() / f"stores-{VERSION}" / f"{self._encoder.fingerprint}-{float(fps)}fps-{layers}"
        )
        done, videos = extraction.update(folder, self._files, self._encoder, fps, layers)
        self.skipped |= done.skipped
        return [Shelf(Store(folder), videos)] if videos else []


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
    # `find videos/*` would otherwise take the first video for the query.
    if has_video_name(query) and os.path.isfile(query):
        raise InputError(f"{query}: a video, where the query belongs; put a sentence in quotes before it")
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


def _warn_if_stale(store: Store, video: Video) -> None:
    if store.locate(video) != video.source:  # it has the right size, and a copy has a time of its own
        return
    if not os.path.isfile(video.source):
        log.warning(
            "%s is gone; extract it into %s from its new place, or drop it with extract --remove",
            video.source,
            store.folder,
        )
    elif not SourceFile.of(video.source).matches(video):
        log.warning("%s has changed since it was extracted into %s", video.source, store.folder)
