"""Tuned tiles on disk, a file for each choice. Whatever goes wrong here only costs another tuning."""

import contextlib
import functools
import hashlib
import json
import os
import uuid
from pathlib import Path

import triton

from .tiles import Candidates, Tiles


def load(key: str, candidates: Candidates) -> Tiles | None:
    """What was stored under `key`, if it is one of the `candidates` for every kernel."""
    try:
        stored = json.loads(_path(key).read_bytes())
        return {name: tiles[tiles.index(tuple(stored[name]))] for name, tiles in candidates.items()}
    except (OSError, RuntimeError, ValueError, LookupError, TypeError):
        return None


def store(key: str, tiles: Tiles) -> None:
    with contextlib.suppress(OSError, RuntimeError):  # the second, where there is no home folder
        path = _path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        # Under a name of its own until it is whole, since other processes may read or write at once.
        partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
        try:
            partial.write_text(json.dumps({"key": key, **tiles}), encoding="utf-8")
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def _path(key: str) -> Path:
    folder = os.environ.get("VTGFAST_CACHE")
    root = (
        Path(folder)
        if folder
        else Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "vtgfast")
    )
    digest = hashlib.sha256(f"{key} {triton.__version__} {_source_digest()}".encode())
    return root / "tiles" / f"{digest.hexdigest()[:32]}.json"


@functools.cache
def _source_digest(folder: Path = Path(__file__).parent) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))).hexdigest()
