"""HDF5 files, which need the `formats` extra."""

import math

from vtgfast.data.features.formats.array_file import MAX_INFLATION, ArrayFile, Found, require_size
from vtgfast.utils.errors import FeatureError, InputError


class HDF5File(ArrayFile):
    kind = "HDF5"

    def _list(self) -> list[str]:
        try:
            import h5py
        except ImportError:
            raise InputError(
                f'{self.path}: HDF5 needs h5py; from a clone, pip install ".[formats]"'
            ) from None
        self._file = self._open.enter_context(h5py.File(self.path, "r", locking=False))
        links: list[tuple[bytes, int]] = []
        self._file.id.links.visit(lambda name, link: links.append((name, link.type)), info=True)
        self._links = {name.decode() for name, kind in links if kind != h5py.h5l.TYPE_HARD}
        return [
            name.decode()
            for name, kind in links
            if kind != h5py.h5l.TYPE_HARD
            or h5py.h5o.get_info(self._file.id, name).type == h5py.h5o.TYPE_DATASET
        ]

    def _get(self, key: str) -> Found:
        if key in self._links or (array := self._file[key]).is_virtual or array.external:
            raise FeatureError(f"{self.path}::{key}: it is a link to data elsewhere, which is not followed")
        shape = array.shape or ()
        size = math.prod(shape) * array.dtype.itemsize if shape else 0
        require_size(shape, size, array.id.get_storage_size() * (MAX_INFLATION if array.compression else 1))
        return Found(shape, array.dtype.name, lambda start, stop: array[start:stop])
