"""Where each video's or query's array is: a folder, a name pattern, one file for all, or a store."""

import os
import re
from collections.abc import Mapping
from typing import Any

from vtgfast.data.features.arrays.extracted import StoreSource
from vtgfast.data.features.arrays.folder import Folder
from vtgfast.data.features.arrays.one_file import OneFile
from vtgfast.data.features.arrays.source import PLACEHOLDER, VIDEOS, InMemory, Role
from vtgfast.data.features.arrays.source import Source as Source
from vtgfast.data.features.store import Store, is_store
from vtgfast.utils.errors import InputError
from vtgfast.utils.paths import PathLike

Features = PathLike | Store | Mapping[Any, Any] | Source


def open_source(source: Features, role: Role = VIDEOS, *, layered: bool = False) -> Source:
    """What one entry of --features names, or a --text of per-query features."""
    if isinstance(source, Source):
        return source
    if isinstance(source, Store):
        return StoreSource(source, layered)
    if isinstance(source, Mapping):
        return InMemory(source, role)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"features must be a path, or a dict of arrays by id, not {type(source).__name__}")
    path, _, key = os.fspath(source).partition("::")
    if is_store(path):
        if role is not VIDEOS:
            raise InputError(f"--text {path}: a store has no queries; leave --text out to use its encoder")
        if key:
            raise InputError(f"{source}: a store takes no key; features.layers chooses its arrays")
        return StoreSource(Store(path), layered)
    if os.path.isfile(path):
        return OneFile(path, key, role)
    if os.path.isdir(path) or PLACEHOLDER.search(path):
        if not os.path.isdir(path) and ("{qid}" if role is VIDEOS else "{vid}") in path:
            raise InputError(f"{path}: a pattern for each {role.noun} takes {role.placeholder}")
        return Folder(path, key, role)
    advice = f"; a pattern takes {role.placeholder}" if re.search(r"[{*]", path) else ""
    raise InputError(f"{path}: no such folder or file of features{advice}")
