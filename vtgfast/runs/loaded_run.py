"""A trained run, ready to answer queries. `predict`, `audit` and `find --run` all go through it."""

import dataclasses
import functools
import logging
import os
from collections.abc import Sequence
from pathlib import Path

import torch

from vtgfast.data.dataset import Dataset
from vtgfast.data.features.arrays import Features, Source
from vtgfast.data.features.signature import Signature
from vtgfast.data.features.store import Encoding
from vtgfast.data.features.videos import VideoFeatures, open_features
from vtgfast.data.held import plain_queries
from vtgfast.data.labels.queries import read_queries
from vtgfast.data.labels.query import Query
from vtgfast.data.sources import Sources
from vtgfast.data.text.interface import GivenText, Kind, NoText, Text, kind_of, text_source
from vtgfast.data.text.loading import load_tokens, store_encoder
from vtgfast.data.text.words import Vocabulary, tokenize
from vtgfast.metrics.protocols import PROTOCOLS
from vtgfast.models import Model
from vtgfast.nn import freeze
from vtgfast.runs.domains import of_domain, require_known
from vtgfast.runs.folder import Run
from vtgfast.runs.inference import WINDOWS, Answer, answer
from vtgfast.runs.inputs import FeatureKind, Inputs, require_alike
from vtgfast.utils import devices
from vtgfast.utils.errors import InputError
from vtgfast.utils.paths import PathLike

log = logging.getLogger(__name__)


class LoadedRun:
    """A run folder, read once, that answers any number of queries.

    A run over several `domains` has no model of its own: `split` gives its parts, and `answer` uses them.

    Args:
        folder: The run.
        checkpoint: "best" or "last". The weights are read when they are first needed.
        device: By default the GPU, if there is one.
        trust_features: Warn, and do not raise, where values look unlike those of training.
    """

    def __init__(
        self,
        folder: PathLike,
        *,
        checkpoint: str = "best",
        device: str | torch.device | None = None,
        trust_features: bool = False,
    ) -> None:
        if checkpoint not in ("best", "last"):
            raise InputError(f"checkpoint must be 'best' or 'last', not {checkpoint!r}")
        self.device, self.checkpoint = devices.pick_device(device), checkpoint
        self._files = Run(folder)
        self.folder, self.manifest = self._files.folder, self._files.manifest()
        self.recipe = self._files.recipe
        self.protocol = PROTOCOLS[self.recipe.protocol]
        self.domains: list[str] = self.manifest.get("domains", [])
        self._trust = trust_features
        self._parts: dict[str, LoadedRun] = {}

    @functools.cached_property
    def features(self) -> FeatureKind:
        """What the run was trained on: widths, rate, grid and more."""
        return self._inputs.features

    @property
    def encoding(self) -> Encoding | None:
        """How the store that the run was trained on was made, if it was one."""
        return next(filter(None, self.features.encodings), None)

    @property
    def video_encoder(self) -> str | None:
        return self.encoding.encoder if self.encoding else None

    @property
    def text_kind(self) -> Kind:
        return self._inputs.text.kind

    @property
    def text_encoder(self) -> str | None:
        return self._inputs.text.encoder

    @property
    def sources(self) -> Sources | None:
        """Where the data was when the run was trained."""
        return self._files.sources(self.manifest)

    @functools.cached_property
    def model(self) -> Model:
        return self._read_model()

    @property
    def inference_model(self) -> Model:
        """The model that answers: a frozen one, or `model` once a caller has that and may change it."""
        return self.model if "model" in vars(self) else self._frozen

    @functools.cached_property
    def _frozen(self) -> Model:
        with devices.working_on(self.device):
            return freeze(self._read_model())

    def _read_model(self) -> Model:
        self._files.of_domain("")  # refuses a run with several models
        kind, weights = self.features, self._files.load(self.checkpoint)[0]
        with devices.working_on(self.device):
            model = self.recipe.model.build(sum(kind.widths), self._inputs.text.width, tuple(kind.grid))
        try:
            model.load_state_dict(weights)
        except RuntimeError:
            raise InputError(
                f"{self.folder}: {self.checkpoint}.safetensors is not of the model in recipe.toml"
            ) from None
        return model.to(self.device).eval()

    def read_queries(
        self,
        path: PathLike,
        *,
        labelled: bool = False,
        durations: PathLike | Sequence[PathLike] | None = None,
    ) -> list[Query]:
        """The queries of the file `path`, as `vtgfast.data.read_queries` gives them for this protocol."""
        return read_queries(path, labelled=labelled, ratings=self.protocol.ratings, durations=durations)

    def training_queries(self) -> list[Query]:
        """The labelled queries that the run was trained on."""
        if self.domains:
            return [query for name in self.domains for query in self._part(name).training_queries()]
        if (split := self.folder / "train.jsonl").is_file():
            return self.read_queries(split, labelled=True)
        if (sources := self.sources) is None:
            raise InputError(f"{self.folder}: the run does not say what it was trained on")
        queries = self.read_queries(sources.train, labelled=True, durations=sources.durations)
        return of_domain(queries, self.recipe.domain, sources.train)

    def require_sentence(self, sentence: str, text: PathLike | None = None) -> None:
        """Refuse a free sentence that the run has no way to encode."""
        if not self.recipe.model.reads_text:
            raise InputError(f"{self.folder}: its model reads no text, so it cannot search for a sentence")
        source = None if text is None else os.fspath(text)
        if self.text_kind == "words":
            vocabulary = self._any_part._words([Query(0, "", sentence)], source)
            if set(tokenize(sentence, self.recipe.text.punctuation)).isdisjoint(vocabulary.words):
                advice = "; give its GloVe file as --text" if vocabulary.from_glove and not source else ""
                raise InputError(f"{self.folder}: the run knows no word of {sentence!r}{advice}")
        elif kind_of(source or self.text_encoder) != "encoder":
            raise InputError(
                f"{self.folder}: the run cannot encode a new sentence; give the Hugging Face model that "
                "made its queries' features as --text"
            )

    def split(self, queries: Sequence[Query]) -> list[tuple["LoadedRun", list[Query]]]:
        """Each domain's run with its queries; or this run with all of them."""
        if not self.domains:
            return [(self, list(queries))]
        require_known(queries, self.domains, "run")
        names = dict.fromkeys(str(query.domain) for query in queries)
        return [(self._part(name), [query for query in queries if query.domain == name]) for name in names]

    def dataset(
        self,
        queries: Sequence[Query],
        features: Features | Sequence[Features],
        text: GivenText | None = None,
        *,
        fps: float | None = None,
        whole_videos: bool = False,
    ) -> Dataset:
        """Check the inputs against what the run was trained on, and prepare them for `infer`.

        Args:
            queries, features, text, fps: As for `answer`.
            whole_videos: Keep every frame, even if the recipe cuts long videos.

        Returns:
            The queries with their videos and words.
        """
        self._files.of_domain("")  # refuses a run with several models
        kind, options = self.features, self.recipe.features
        if whole_videos:
            options = dataclasses.replace(options, long_videos="windows")
        streams = open_features(features, layered=bool(kind.grid))
        kind.require_streams(streams)
        untimed = options.follows_durations or not self.protocol.windows
        rate = kind.rate(streams, fps, any_will_do=untimed or options.resample > 0)
        assumed = fps is None and not any(stream.encoding for stream in streams)
        strict = assumed and kind.fits_durations and not untimed
        videos = VideoFeatures(streams, queries, options, rate, kind.widths, kind.grid, strict_rate=strict)
        if trained := self._signatures[0]:
            kind.require_values(videos, trained, self._trust)
        return Dataset(queries, videos, self._text(queries, text_source(text), videos), self.recipe.text)

    def infer(self, dataset: Dataset, count: int = WINDOWS) -> list[Answer]:
        """An `Answer` of up to `count` windows for each query of `dataset`, in their order."""
        with devices.working_on(self.device):
            return answer(self.inference_model, dataset, self.recipe, self.device, count)

    def answer(
        self,
        queries: Sequence[Query],
        features: Features | Sequence[Features],
        text: GivenText | None = None,
        *,
        fps: float | None = None,
        count: int = WINDOWS,
    ) -> list[Answer]:
        """Find each query's moments, with the model of its domain.

        Args:
            queries: They need no labels.
            features: One stream or several: paths, or dicts of arrays or tensors by video.
            text: A GloVe file for new words, the queries' features (a path, or a dict by qid), or the
                encoder's new place.
            fps: The features' rate, where it is not a store's or that of training.
            count: The most windows to give for a query.

        Returns:
            An `Answer` for each query, in their order.
        """
        found: dict[int, Answer] = {}
        queries = plain_queries(queries, "queries")
        for part, group in self.split(queries) if queries else ():
            answers = part.infer(part.dataset(group, features, text, fps=fps), count)
            found.update(zip(map(id, group), answers, strict=True))
        return [found[id(query)] for query in queries]

    @property
    def _inputs(self) -> Inputs:
        return self._any_part._files.inputs

    @property
    def _any_part(self) -> "LoadedRun":
        return self._part(self.domains[0]) if self.domains else self

    def _part(self, name: str) -> "LoadedRun":
        if name not in self._parts:
            self._parts[name] = LoadedRun(
                self.folder / name, checkpoint=self.checkpoint, device=self.device, trust_features=self._trust
            )
        return self._parts[name]

    @functools.cached_property
    def _signatures(self) -> tuple[list[Signature], Signature | None]:
        return self._files.signatures()

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        return self._files.vocabulary()

    def _words(self, queries: Sequence[Query], source: str | Source | None) -> Vocabulary:
        if kind_of(source) != "words":
            raise InputError(f"--text {source}: the run was trained on word vectors, so give a GloVe file")
        if source is None and not self._vocabulary.words:
            raise InputError(
                f"{self.folder}: an imported run holds no word vectors; give a GloVe file as --text"
            )
        return self._vocabulary if source is None else self._vocabulary.extended(queries, str(source))

    def _text(self, queries: Sequence[Query], source: str | Source | None, videos: VideoFeatures) -> Text:
        if not self.recipe.model.reads_text:
            return NoText()
        if self.text_kind == "words":
            return self._words(queries, source)
        encoder, width = self.text_encoder, self._inputs.text.width
        if source is None and encoder and kind_of(encoder) != "encoder":
            # A store of the same weights may know a newer place for them.
            source = encoder = store_encoder(videos.sources) if encoder == self.video_encoder else None
            if source is None:
                raise InputError(
                    f"the run's encoder is no longer in {self.text_encoder}; give its place as --text"
                )
        if (source := source or encoder) is None or kind_of(source) == "words":
            wanted = f"the encoder {encoder}" if encoder else "a folder with each query's features"
            given = f", not {source}" if source else ""
            raise InputError(f"--text must be {wanted}, as in training{given}")
        if encoder and Path(str(source)).resolve() != Path(encoder).resolve():
            log.warning(
                "the run was trained on the encoder %s; %s must give the same vectors", encoder, source
            )
        tokens = load_tokens(source, queries, videos, self.device)
        if tokens.width != width:
            raise InputError(f"{source}: {tokens.width} channels, but the run was trained on {width}")
        self._inputs.text.compare_pooling(f"--text {source}", tokens.pooled)
        if trained := self._signatures[1]:
            require_alike(f"--text {source}", tokens.signature, trained, self._trust)
        return tokens
