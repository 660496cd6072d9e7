"""Tells this installation from others in torch.compile's cache on disk.

That cache knows a graph by its calls of the public ops, but stores what they came to: a back end's kernels,
with their arguments and buffers. So whatever decides those must show in the calls.
"""

import importlib.util
import zlib
from pathlib import Path


def _digest() -> str:
    package, kernels = Path(__file__).parents[1], importlib.util.find_spec("vtgfast.kernels")
    folders = [package / "ops", package / "reference"]
    folders += map(Path, kernels.submodule_search_locations or ()) if kernels else ()
    digest = sum(binary.stat().st_size for binary in package.glob("_C.*")) % 2**32
    for path in (path for folder in folders for path in sorted(folder.rglob("*.py"))):
        digest = zlib.crc32(path.read_bytes(), digest)
    return f"{digest:08x}"


BUILD_ID = _digest()
