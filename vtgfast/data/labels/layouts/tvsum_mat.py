"""TVSum's MATLAB 7.3 file, which is HDF5: a struct whose fields hold a reference for each video."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from vtgfast.data.labels.layouts.label_file import LabelFile
from vtgfast.data.labels.layouts.tvsum_frames import rated_query
from vtgfast.data.labels.query import Query
from vtgfast.utils import limits
from vtgfast.utils.errors import InputError

_TEXTS = ("video", "title", "category")
_MOST_VIDEOS = 100_000


def fits(source: LabelFile) -> bool:
    if not os.path.isfile(source.path):  # a pipe can be read only once
        return False
    with open(source.path, "rb") as file:
        head = file.read(128)
    return head.startswith(b"MATLAB ") and b"MAT-file" in head


def read(source: LabelFile) -> Iterator[Query]:
    try:
        import h5py
    except ImportError:
        raise InputError(
            f'{source.path}: a .mat file needs h5py; in a clone, pip install ".[formats]"'
        ) from None
    try:
        with h5py.File(source.path, "r") as file:
            if not isinstance(file.get("tvsum50", getlink=True), h5py.HardLink):
                raise KeyError("it has no struct tvsum50")
            struct, references = file["tvsum50"], {}
            for name in (*_TEXTS, "length", "user_anno"):
                if not isinstance(struct.get(name, getlink=True), h5py.HardLink):
                    raise KeyError(f"it has no field {name}")
                references[name] = _load(struct[name], _MOST_VIDEOS).ravel()
            for count, row in enumerate(zip(*references.values(), strict=True), 1):
                *texts, length, scores = (file[reference] for reference in row)
                vid, title, domain = (
                    _load(text, limits.QUERY_CHARACTERS)
                    .astype("<u2")
                    .tobytes()
                    .decode("utf-16-le", "replace")
                    for text in texts
                )
                frames = np.atleast_2d(_load(scores, limits.FRAME_SCORES)).astype(np.float64)
                where = f"{source.path}, video {count}"
                yield rated_query(vid, title, domain, frames, float(_load(length, 1).item()), where, source)
    except InputError:
        raise
    except (OSError, KeyError, ValueError, TypeError, AttributeError, IndexError, RuntimeError) as error:
        raise InputError(f"{source.path}: not TVSum's MATLAB 7.3 file, or damaged ({error})") from None


def _load(dataset: Any, most: int) -> np.ndarray:
    if dataset.external or dataset.is_virtual:
        raise ValueError("an array is stored in another file")
    if dataset.size > most or dataset.dtype.itemsize > 8:
        raise ValueError(f"an array of {dataset.dtype} {dataset.shape} is over the limit of {most:,} numbers")
    return np.asarray(dataset[()])
