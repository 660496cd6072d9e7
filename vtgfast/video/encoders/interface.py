"""All that extraction and search know about an encoder."""

import abc
import os

import numpy as np
import torch
from torch import Tensor

from vtgfast.data.features.store import Encoding
from vtgfast.video.encoders.preprocessing import Framing


class Encoder(abc.ABC):
    """A model that puts pictures and sentences in one space."""

    priority = 0  # of the classes that accept a name, the highest is taken

    name: str  # as stores record it: a hub name, or a folder's absolute path
    fingerprint: str  # equal for encoders whose vectors may share a store
    framing: Framing
    batch_size: int

    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self.device = os.path.abspath(name) if os.path.isdir(name) else name, device

    @classmethod
    @abc.abstractmethod
    def accepts(cls, name: str, device: torch.device) -> bool:
        """Whether this class can run the encoder that `--encoder` calls `name` on `device`."""

    @abc.abstractmethod
    def encoding(self, fps: float, layers: int) -> Encoding:
        """What a store records, if it samples at `fps` and keeps the tokens of the last `layers`."""

    @abc.abstractmethod
    def pictures(self, pictures: np.ndarray, layers: int = 0) -> dict[str, np.ndarray]:
        """From uint8 [B, side, side, 3], float16 rows: "pooled", of unit length, and any "tokens"."""

    @abc.abstractmethod
    def sentence(self, text: str) -> Tensor:
        """float32 [width], of unit length, on the CPU."""

    def require_made(self, encoding: Encoding, store: object) -> None:
        """Refuse the features of `store` unless they are this encoder's."""
        encoding.require_encoder(self.name, self.fingerprint, f"{store} is from another encoder")
