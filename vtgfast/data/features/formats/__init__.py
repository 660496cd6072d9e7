"""The arrays in one file: NumPy, PyTorch, safetensors or HDF5. Values are read only when asked for."""

from pathlib import Path

from vtgfast.data.features.formats.array_file import ArrayFile as ArrayFile
from vtgfast.data.features.formats.array_file import Stored as Stored
from vtgfast.data.features.formats.hdf5_file import HDF5File
from vtgfast.data.features.formats.numpy_file import NumPyFile
from vtgfast.data.features.formats.safetensors_file import SafetensorsFile
from vtgfast.data.features.formats.torch_file import TorchFile
from vtgfast.utils.errors import InputError

# Where one id has several files, the first of these wins.
_FORMATS: dict[str, type[ArrayFile]] = {
    ".npz": NumPyFile,
    ".npy": NumPyFile,
    ".safetensors": SafetensorsFile,
    ".pt": TorchFile,
    ".pth": TorchFile,
    ".h5": HDF5File,
    ".hdf5": HDF5File,
    ".hdf": HDF5File,
}
SUFFIXES = tuple(_FORMATS)


def open_arrays(path: Path) -> ArrayFile:
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"{path}: features must be a folder, or a file ending in {', '.join(SUFFIXES)}")
    return _FORMATS[path.suffix.lower()](path)
