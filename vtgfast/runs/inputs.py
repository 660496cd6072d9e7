"""What a run was trained on, and whether other features fit it.

`predict`, `audit`, `find --run` and `train --init` all check their features here.
"""

import dataclasses
import itertools
import logging
import math
import os
from collections.abc import Sequence
from itertools import combinations

from vtgfast.data.features.arrays import Source
from vtgfast.data.features.rates import RATE_TOLERANCE, stated_rate
from vtgfast.data.features.signature import FEWEST, Signature, are_swapped
from vtgfast.data.features.store import Encoding
from vtgfast.data.features.videos import VideoFeatures
from vtgfast.data.text.interface import Kind
from vtgfast.utils.bounds import PositiveFloat, PositiveInt
from vtgfast.utils.errors import InputError

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class FeatureKind:
    """The "features" of run.json."""

    widths: Sequence[PositiveInt]
    fps: PositiveFloat
    grid: Sequence[PositiveInt]
    names: Sequence[str]  # of the streams, as they were given
    encodings: Sequence[Encoding | None]  # of those that were stores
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

    @property
    def layers(self) -> int:
        return self.grid[0] if self.grid else 0

    def require_streams(self, sources: Sequence[Source]) -> None:
        """All that can be told before any array is read."""
        if len(sources) != len(self.widths):
            raise InputError(
                f"--features: the run was trained on {len(self.widths)} streams, not {len(sources)}"
                + self._listed
            )
        for source, theirs in itertools.zip_longest(sources, self.encodings[: len(sources)]):
            if source.encoding:
                self.require_store(source.title, source.encoding, theirs)
        if len({source.name for source in sources}) < len(set(self.names)):
            raise InputError(f"--features: a stream is given twice, unlike in training{self._listed}")
        for shorten in (str, os.path.basename):
            given, trained = (
                [shorten(name) for name in names] for names in ([s.name for s in sources], self.names)
            )
            if given != trained and sorted(given) == sorted(trained) and len(set(given)) == len(given):
                raise InputError(f"--features: the streams are not in the order of training{self._listed}")

    def require_store(self, name: object, given: Encoding, trained: Encoding | None) -> None:
        """A store must keep the layers that the run reads, and be of the encoder of the `trained` one."""
        if trained:
            message = f"{name} is from another encoder than the run was trained on"
            given.require_encoder(trained.encoder, trained.fingerprint, message)
        if given.layers < self.layers:
            raise InputError(
                f"{name} keeps {given.layers} layers, and the run reads {self.layers}; "
                f"extract a store with --layers {self.layers}"
            )

    def require_shape(self, videos: VideoFeatures, place: str) -> None:
        """The widths and layers that the weights need; the number of tokens may differ."""
        given = FeatureKind.of(videos)
        if (list(given.widths), given.layers) != (list(self.widths), self.layers):
            raise InputError(f"{place}: it was trained on features of {self._shape}, not {given._shape}")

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
            _refuse(
                f"--features: by their values, the streams are not in the order of training{self._listed}",
                trust,
            )
            return
        for index, (source, pair) in enumerate(zip(videos.sources, pairs, strict=True)):
            if not (source.encoding and self.encodings[index]):  # two stores' fingerprints have settled it
                require_alike(source.name, *pair, trust)

    @property
    def _shape(self) -> str:
        return f"{' + '.join(map(str, self.widths))} channels" + f" in {self.layers} layers" * bool(self.grid)

    @property
    def _listed(self) -> str:
        return f" ({' '.join(self.names)})" if self.names else ""


@dataclasses.dataclass(frozen=True)
class TextKind:
    """The "text" of run.json."""

    kind: Kind
    width: PositiveInt
    encoder: str | None = None
    pooled: bool | None = None  # earlier releases did not record it

    def compare_pooling(self, name: str, pooled: bool) -> None:
        """A pooled vector is as wide as a token's and has like values, so no other check sees it."""
        if pooled != bool(self.pooled):
            kinds = {True: "one pooled vector for each query", False: "a vector for each token"}
            verb = "may have been" if self.pooled is None else "was"
            log.warning(
                "%s has %s, but the run %s trained on %s; the wrong kind gives poor predictions",
                name,
                kinds[pooled],
                verb,
                kinds[not pooled],
            )


@dataclasses.dataclass(frozen=True)
class Inputs:
    """What run.json says of the model's inputs."""

    features: FeatureKind
    text: TextKind


def require_alike(name: str, given: Signature, trained: Signature, trust: bool) -> None:
    """Refuse values whose statistics are unlike those of training; with `trust`, only warn."""
    if difference := trained.difference(given):
        # Zeros are given on purpose, to see what a model does with no video.
        unsure = min(given.count, trained.count) < FEWEST or not given.magnitude
        _refuse(
            f"{name}: not the kind of features that the run was trained on: {difference}", trust or unsure
        )


def _refuse(message: str, only_warn: bool) -> None:
    if not only_warn:
        raise InputError(f"{message}; if they are right, give --trust-features")
    log.warning("%s", message)
