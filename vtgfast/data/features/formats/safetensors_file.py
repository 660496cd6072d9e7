"""safetensors files."""

import re

import safetensors

from vtgfast.data.features.formats.array_file import ArrayFile, Found
from vtgfast.data.features.formats.torch_file import as_numpy


class SafetensorsFile(ArrayFile):
    kind = "safetensors"

    def _list(self) -> list[str]:
        self._file = self._open.enter_context(safetensors.safe_open(self.path, "pt"))
        return list(self._file.keys())

    def _get(self, key: str) -> Found:
        part = self._file.get_slice(key)
        dtype = part.get_dtype()
        for short, name in (("BF", "bfloat"), ("F", "float"), ("I", "int"), ("U", "uint")):
            dtype = re.sub(rf"^{short}(?=\d)", name, dtype)
        return Found(tuple(part.get_shape()), dtype.lower(), lambda start, stop: as_numpy(part[start:stop]))
