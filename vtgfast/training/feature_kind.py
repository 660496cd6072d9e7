"""Whether features are the kind that a run was trained on."""

import dataclasses
import logging
import math
import os
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

from vtgfast.data.arrays import Source
from vtgfast.data.errors import InputError
from vtgfast.data.features import VideoFeatures
from vtgfast.data.rates import RATE_TOLERANCE, stated_rate
from vtgfast.data.signature import FEWEST, Signature, are_swapped
from vtgfast.data.store import Encoding

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class FeatureKind:
    """The "features" of run.json."""

    widths: Sequence[int]
    fps: float
    grid: Sequence[int]
    names: Sequence[str] = ()  # of the streams, as they were given
    encodings: Sequence[Encoding | None] = ()  # of those that were stores
    fits_durations: bool = True  # if they did not in training, they say nothing later

    @classmethod
    def of(cls, videos: VideoFeatures) -> "FeatureKind":
        names, encodings = [s.name for s in videos.sources], [s.encoding for s in videos.sources]
        return cls(
            videos.widths,
            videos.fps,
            videos.grid,
            names,
            encodings,
            not videos.timing.contradicts(videos.fps),
        )

    @classmethod
    def parse(cls, record: Mapping[str, Any], place: object) -> "FeatureKind":
        try:
            kind = cls(**{**record, "encodings": [one and Encoding(**one) for one in record["encodings"]]})
            sizes_fit = all(type(size) is int and size > 0 for size in (*kind.widths, *kind.grid))
            if sizes_fit and kind.fps > 0 and all(isinstance(name, str) for name in kind.names):
                return kind
        except (TypeError, KeyError):
            pass
        raise InputError(f"{place}: 'features' is damaged")

    def require_streams(self, sources: Sequence[Source]) -> None:
        """All that can be told before any array is read."""
        if len(sources) != len(self.widths):
            raise InputError(
                f"--features: the run was trained on {len(self.widths)} streams, not {len(sources)}"
                + self._listed
            )
        for source, theirs in zip(sources, self.encodings, strict=False):
            if theirs and (ours := source.encoding) and ours.fingerprint != theirs.fingerprint:
                other = "other weights of that name" if ours.encoder == theirs.encoder else theirs.encoder
                raise InputError(f"{source.title} is from {ours.encoder}, but the run was trained on {other}")
        if len({source.name for source in sources}) < len(set(self.names)):
            raise InputError(f"--features: a stream is given twice, unlike in training{self._listed}")
        for shorten in (str, os.path.basename):
            given, trained = (
                [shorten(name) for name in names] for names in ([s.name for s in sources], self.names)
            )
            if given != trained and sorted(given) == sorted(trained) and len(set(given)) == len(given):
                raise InputError(f"--features: the streams are not in the order of training{self._listed}")

    def rate(self, sources: Sequence[Source], fps: float | None, *, any_will_do: bool) -> float:
        """The sources' rate: `fps`, a store's, or else the run's."""
        stated = stated_rate(fps, sources) or self.fps
        if math.isclose(stated, self.fps, rel_tol=1e-3):
            return self.fps
        # An inferred rate is only so exact, and people write 0.33 for a third.
        if not any_will_do and not math.isclose(stated, self.fps, rel_tol=RATE_TOLERANCE):
            raise InputError(
                f"the features have {stated:g} frames a second, but the run was trained on {self.fps:g}, "
                "and its recipe sets no features.resample"
            )
        return stated

    def require_values(self, videos: VideoFeatures, trained: Sequence[Signature], trust: bool) -> None:
        """By the statistics of the values, which is all that tells plain arrays of one width apart."""
        pairs = list(zip(videos.signatures, trained, strict=True))
        if any(map(are_swapped, combinations(videos.signatures, 2), combinations(trained, 2))):
            _object(
                f"--features: by their values, the streams are not in the order of training{self._listed}",
                trust,
            )
            return
        for index, (source, pair) in enumerate(zip(videos.sources, pairs, strict=True)):
            if not (source.encoding and self.encodings[index]):  # two stores' fingerprints have settled it
                require_alike(source.name, *pair, trust)

    @property
    def _listed(self) -> str:
        return f" ({' '.join(self.names)})" if self.names else ""


def require_alike(name: str, given: Signature, trained: Signature, trust: bool) -> None:
    if difference := trained.difference(given):
        # Zeros are given on purpose, to see what a model does with no video.
        unsure = min(given.count, trained.count) < FEWEST or not given.magnitude
        _object(
            f"{name}: not the kind of features that the run was trained on: {difference}", trust or unsure
        )


def _object(message: str, only_warn: bool) -> None:
    if not only_warn:
        raise InputError(f"{message}; if they are right, give --trust-features")
    log.warning("%s", message)
