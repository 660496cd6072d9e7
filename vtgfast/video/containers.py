"""What a container's bytes say of its length, where FFmpeg does not pass it on."""

import os
import struct
import uuid
from collections.abc import Callable

_ASF_FILE_PROPERTIES = uuid.UUID("8cabdca1-a947-11cf-8ee4-00c00c205365").bytes_le
_ASF_HEADER_BYTES = 1 << 20
_SEGMENT = b"\x18\x53\x80\x67"
_HEAD_BYTES = 24


def asf_duration(path: str) -> float:
    """0 for a broadcast, which states none. FFmpeg drops it if the file is not of the stated size."""
    with open(path, "rb") as file:
        fields = file.read(_ASF_HEADER_BYTES).partition(_ASF_FILE_PROPERTIES)[2]
    played, preroll, flags = struct.unpack_from("<48xQ8xQI", fields.ljust(76, b"\0"))
    return 0 if flags & 1 else max(played / 1e7 - preroll / 1e3, 0)


def is_complete(path: str, container: str) -> bool:
    """Whether the file's parts, by the sizes that they state, fill it exactly."""
    if (read_part := _PART_READERS.get(container)) is None:
        return False
    size, place = os.path.getsize(path), 0
    with open(path, "rb") as file:
        while place < size:
            file.seek(place)
            length, step = read_part(file.read(_HEAD_BYTES).ljust(_HEAD_BYTES, b"\0"))
            if not step or place + length > size:
                return False
            place += step
    return True


# From a part's first bytes, each gives its length, and the way to the next part, which may lie inside it.
# The way is 0 where there is no part, as in the zeros of an unfinished download.


def _matroska(head: bytes) -> tuple[int, int]:
    name = 9 - head[0].bit_length()
    width = 9 - head[name].bit_length()
    if name > 4 or width > 8:
        return 0, 0
    header, unknown = name + width, (1 << 7 * width) - 1
    if (body := int.from_bytes(head[name:header], "big") & unknown) == unknown:  # written as a stream
        return header, header
    return header + body, header if head.startswith(_SEGMENT) else header + body


def _mov(head: bytes) -> tuple[int, int]:
    short, long = struct.unpack_from(">I4xQ", head)
    return (long, long) if short == 1 else (short, short)


def _avi(head: bytes) -> tuple[int, int]:
    name, body = struct.unpack_from("<4sI", head)
    return 8 + body, 12 if name in (b"RIFF", b"LIST") else 8 + body + body % 2 if any(name) else 0


def _flv(head: bytes) -> tuple[int, int]:
    length = 13 if head.startswith(b"FLV") else 15 + int.from_bytes(head[1:4], "big")
    return length, length if head[0] else 0


def _asf(head: bytes) -> tuple[int, int]:
    length = int.from_bytes(head[16:24], "little")
    return length, length


_PART_READERS: dict[str, Callable[[bytes], tuple[int, int]]] = {
    "matroska": _matroska,
    "mov": _mov,
    "avi": _avi,
    "flv": _flv,
    "asf": _asf,
}
