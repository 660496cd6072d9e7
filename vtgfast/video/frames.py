"""Decoded frames as upright RGB pictures."""

import io
import struct

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image


class FrameConverter:
    """Turns, mirrors and scales one video's frames as a player would."""

    def __init__(self, pixel_aspect: float) -> None:
        self._pixel_aspect = pixel_aspect
        self._reformatter = VideoReformatter()

    def shape(self, frame: av.VideoFrame) -> tuple[float, float]:
        """Height and width on screen."""
        height, width = frame.height, frame.width * self._pixel_aspect
        return (width, height) if orientation(frame)[0] else (height, width)

    def bounded_size(self, frame: av.VideoFrame, longest: float) -> tuple[int, int]:
        """An even height and width in the frame's proportions, neither above `longest`."""
        height, width = self.shape(frame)
        scale = min(1, longest / max(height, width))
        return max(2, round(height * scale) // 2 * 2), max(2, round(width * scale) // 2 * 2)

    def to_rgb(self, frame: av.VideoFrame, height: int, width: int) -> np.ndarray:
        """uint8 [height, width, 3]."""
        transposed, rows, columns = orientation(frame)
        if transposed:
            height, width = width, height
        scaled = self._reformatter.reformat(frame, width, height, "rgb24", interpolation="BICUBIC")
        picture = scaled.to_ndarray()
        return np.array((picture.swapaxes(0, 1) if transposed else picture)[::rows, ::columns], order="C")

    def jpeg(self, frame: av.VideoFrame, longest: int) -> bytes:
        file = io.BytesIO()
        Image.fromarray(self.to_rgb(frame, *self.bounded_size(frame, longest))).save(file, "JPEG", quality=80)
        return file.getvalue()


def orientation(frame: av.VideoFrame) -> tuple[bool, int, int]:
    """Whether to swap rows and columns, and then the direction of each, from the display matrix."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, 1, 1
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))  # (x, y) is shown at (ax + cy, bx + dy)
    transposed = abs(b) > abs(a)
    down, across = (b, c) if transposed else (d, a)
    return transposed, -1 if down < 0 else 1, -1 if across < 0 else 1
