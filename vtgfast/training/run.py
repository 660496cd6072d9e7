"""A run folder: all that prediction needs, and what training needs to resume."""

import contextlib
import functools
import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from vtgfast._version import __version__
from vtgfast.data.errors import InputError
from vtgfast.data.files import PathLike, field, read_records, replacing
from vtgfast.data.signature import Signature
from vtgfast.data.sources import Sources
from vtgfast.data.text import Text
from vtgfast.data.tokens import Tokens
from vtgfast.data.words import Vocabulary
from vtgfast.training.recipe import Recipe, load_recipe

FORMAT = 1


class Run:
    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder)

    @classmethod
    def new(cls, folder: PathLike | None, name: str) -> "Run":
        """Make `folder`, which must be absent or empty; by default the first free runs/NAME-N."""
        if folder is not None:
            cls.require_free(folder)
            Path(folder).mkdir(parents=True, exist_ok=True)
            return cls(folder)
        Path("runs").mkdir(exist_ok=True)
        paths = (Path("runs", f"{name}-{number}") for number in itertools.count(1))
        while True:
            with contextlib.suppress(FileExistsError):
                (path := next(paths)).mkdir()
                return cls(path)

    @staticmethod
    def require_free(folder: PathLike) -> None:
        path = Path(folder)
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise InputError(f"{path} exists and is never overwritten; give another --out, or --resume")

    def describe(self, recipe: Recipe, text: Text | None, manifest: Mapping[str, Any]) -> None:
        """Write everything but the weights. run.json comes last, and makes the folder a run."""
        with replacing(self.folder / "recipe.toml") as path:
            path.write_text(recipe.to_toml(), encoding="utf-8")
        if isinstance(text, Vocabulary):
            notes = {"words": text.words, "from_glove": text.from_glove}
            self.save("vocabulary", {"vectors": torch.from_numpy(text.vectors)}, notes)
        with replacing(self.folder / "run.json") as path:
            content = {"format": FORMAT, "vtgfast": __version__, **manifest}
            path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    def manifest(self) -> dict[str, Any]:
        path = self.folder / "run.json"
        if not path.is_file():
            raise InputError(f"{self.folder}: not a run folder, as it has no run.json")
        manifest = read_records(path)[0][1]
        _require_format(path, manifest.get("format"))
        if "domains" in manifest:
            if not set(map(str, field(manifest, "domains", list, str(path)))) <= self.recipe.domains.keys():
                raise InputError(f"{path}: 'domains' must be among those of recipe.toml")
            return manifest
        text = field(manifest, "text", dict, str(path))
        field(text, "kind", str, str(path))
        field(text, "width", int, str(path))
        field(manifest, "features", dict, str(path))
        return manifest

    def sources(self, manifest: Mapping[str, Any]) -> Sources | None:
        """Where `manifest` says that the data is."""
        try:
            return Sources(**manifest["sources"]) if manifest.get("sources") else None
        except TypeError:
            raise InputError(f"{self.folder}: run.json does not say where the data is") from None

    @functools.cached_property
    def recipe(self) -> Recipe:
        return load_recipe(self.folder / "recipe.toml")

    def vocabulary(self) -> Vocabulary:
        tensors, notes = self.load("vocabulary")
        return Vocabulary(notes["words"], tensors["vectors"].numpy(), notes["from_glove"], self.recipe.text)

    def save_signatures(self, streams: Sequence[Signature], text: Text) -> None:
        named = {str(index): signature for index, signature in enumerate(streams)}
        named |= {"text": text.signature} if isinstance(text, Tokens) else {}
        numbers = {name: {k: v for k, v in vars(one).items() if k != "sums"} for name, one in named.items()}
        self.save("signatures", {name: torch.from_numpy(one.sums) for name, one in named.items()}, numbers)

    def signatures(self) -> tuple[list[Signature], Signature | None]:
        """Of each stream, and of the queries' features. An imported run has none."""
        tensors, notes = self.load("signatures") if self.has("signatures") else ({}, {})
        named = {name: Signature(sums.numpy(), **notes[name]) for name, sums in tensors.items()}
        text = named.pop("text", None)
        return [named[name] for name in sorted(named, key=int)], text

    def own_files(self) -> list[Path]:
        """What no command's output may replace."""
        return [path for name in ("run.json", "*.toml", "*.safetensors") for path in self.folder.rglob(name)]

    def has(self, name: str) -> bool:
        return (self.folder / f"{name}.safetensors").is_file()

    def save(self, name: str, tensors: Mapping[str, Tensor], notes: Mapping[str, Any]) -> None:
        # Copies, because cuDNN keeps an LSTM's weights in one buffer and safetensors refuses shared memory.
        copies = {key: value.detach().to("cpu", copy=True).contiguous() for key, value in tensors.items()}
        metadata = {"vtgfast": json.dumps({"format": FORMAT, **notes})}
        with replacing(self.folder / f"{name}.safetensors") as path:
            path.write_bytes(safetensors.torch.save(copies, metadata))

    def load(self, name: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
        path = self.folder / f"{name}.safetensors"
        if not self.has(name):
            raise InputError(f"{path}: no such file; did the run finish an epoch?")
        try:
            with safetensors.safe_open(path, "pt") as file:
                notes = json.loads((file.metadata() or {}).get("vtgfast", "{}"))
                tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        except (safetensors.SafetensorError, ValueError) as error:
            raise InputError(f"{path}: the file is damaged ({error})") from None
        _require_format(path, notes.get("format"))
        return tensors, notes


def _require_format(path: Path, version: object) -> None:
    if version != FORMAT:
        raise InputError(f"{path}: it has format {version!r}, but this vtgfast reads format {FORMAT}")
