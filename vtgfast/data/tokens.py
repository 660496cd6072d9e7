"""Token vectors that belong to whole queries: read from files, or made by an encoder."""

import logging
from collections.abc import Sequence

import numpy as np
from tqdm import tqdm

from vtgfast.data.arrays import ArrayFolder, as_floats
from vtgfast.data.errors import InputError
from vtgfast.data.files import PathLike
from vtgfast.data.queries import Query

log = logging.getLogger(__name__)

_USUAL_KEYS = ("last_hidden_state", "token")


class Tokens:
    """Each query's vectors, [tokens, width] or [tokens, layers, width]."""

    def __init__(self, queries: Sequence[Query], arrays: Sequence[np.ndarray]) -> None:
        self._arrays = {(str(q.qid), q.text): array for q, array in zip(queries, arrays, strict=True)}
        self.width = arrays[0].shape[-1]

    def sentences(self, queries: Sequence[Query], max_words: int) -> list[np.ndarray]:
        arrays = [self._arrays[str(query.qid), query.text] for query in queries]
        if long := [query for query, array in zip(queries, arrays, strict=True) if len(array) > max_words]:
            log.warning("queries cut to %d tokens: %d (first: %s)", max_words, len(long), long[0].where)
        return [array[:max_words] for array in arrays]


def read_tokens(source: PathLike, queries: Sequence[Query], layers: int) -> Tokens:
    """From a folder of `<qid>.npz` or `qid<qid>.npz` files, or `.npy`.

    Of files with several layers, the last `layers` are kept; with 0, the last one alone and no such axis.
    """
    folder, arrays = ArrayFolder(source, _USUAL_KEYS), []
    seen: dict[str, Query] = {}
    depths: set[int] = set()
    for query in tqdm(queries, "reading text features", leave=False, disable=None, delay=1):
        if (earlier := seen.setdefault(str(query.qid), query)).text != query.text:
            raise InputError(
                f"{query.where}: qid {query.qid!r} is another sentence in {earlier.where}, and "
                f"{folder.folder} can hold only one of them"
            )
        try:
            arrays.append(_read(folder, str(query.qid), layers, depths))
        except InputError as error:
            raise InputError(f"{query.where}: {error}") from None
        if arrays[-1].shape[1:] != arrays[0].shape[1:]:
            raise InputError(
                f"{query.where}: its tokens in {folder.folder} have shape {list(arrays[-1].shape[1:])}, but "
                f"those of qid {queries[0].qid!r} have {list(arrays[0].shape[1:])}"
            )
    return Tokens(queries, arrays)


def _read(folder: ArrayFolder, qid: str, layers: int, depths: set[int]) -> np.ndarray:
    """`depths` collects how many layers the files have, which is how [1, tokens, channels] shows."""
    prefixed = not folder.find(qid) and folder.find(f"qid{qid}")  # as Moment-DETR names them
    path, array = folder.load(f"qid{qid}" if prefixed else qid)
    if not 1 <= array.ndim <= 3 or array.size == 0 or array.dtype.kind not in "fiu":
        expected = "numbers, [tokens, channels] or [tokens, layers, channels]"
        raise InputError(f"{path}: expected {expected}, not {array.dtype} {array.shape}")
    if array.ndim == 3:
        if array.shape[1] < layers:
            raise InputError(f"{path}: {array.shape[1]} layers, but features.layers is {layers}")
        depths.add(array.shape[1])
        if len(array) == 1 and (len(depths) > 1 if layers else array.shape[1] > 1):
            raise InputError(f"{path}: its shape is {array.shape}; save it without the leading batch axis")
        array = array[:, -layers:] if layers else array[:, -1]
    return as_floats(np.atleast_2d(array), path, "token", keep_half=True)
