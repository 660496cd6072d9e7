"""Compares each frame with the sentence before any LSTM, which lets a few thousand labels suffice."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional as F

from vtgfast.data.batch import Batch
from vtgfast.models.dropout import Dropout
from vtgfast.reference.common import zero_padding


class EarlyMatch(torch.nn.Module):
    """Gives what the LSTMs read in place of the features, [B, T, output_size], and match logits, [B, T].

    A frame reaches the LSTMs only through its product with the sentence, so they have little to recognise
    a training video by. Four cues go with it: the logit, the change into the frame and out of it, and its
    place in the video.
    """

    frame_scale: Tensor
    word_mean: Tensor
    word_scale: Tensor

    def __init__(self, feature_size: int, word_size: int, size: int, dropout: float) -> None:
        super().__init__()
        self.output_size = size + 4
        self.frame = torch.nn.Linear(feature_size, size, bias=False)
        self.sentence = torch.nn.Linear(word_size, size)
        self.dropout = Dropout(dropout)
        self.register_buffer("frame_scale", torch.ones(feature_size))
        self.register_buffer("word_mean", torch.zeros(word_size))
        self.register_buffer("word_scale", torch.ones(word_size))

    def reset_parameters(self) -> None:
        self.frame_scale.fill_(1)
        self.word_mean.zero_()
        self.word_scale.fill_(1)

    def calibrate(self, batches: Iterable[Batch]) -> None:
        """Measure what standardises the centred frames and the mean word vectors."""
        squares, frames, sentences = torch.zeros_like(self.frame_scale, dtype=torch.float64), 0, []
        for batch in batches:
            squares += centred(batch.frames, batch.frame_mask).double().square().sum((0, 1))
            frames += int(batch.frame_lengths.sum())
            sentences.append(_mean(batch.words, batch.word_mask))
        variance, mean = torch.var_mean(torch.cat(sentences), 0, correction=0)
        self.frame_scale.copy_(_inverse_deviation(squares / frames))
        self.word_scale.copy_(_inverse_deviation(variance))
        self.word_mean.copy_(mean)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        repeats = batch.repeats
        mask = repeats.drop(batch.frame_mask)
        frames = centred(repeats.drop(batch.frames), mask) * self.frame_scale
        # Not `diff`, whose one frame fewer would keep an export from taking two.
        before = frames.index_select(
            1, (torch.arange(frames.shape[1], device=frames.device) - 1).clamp(min=0)
        )
        change = torch.linalg.vector_norm(before.sub_(frames), dim=2) * frames.shape[2] ** -0.5
        change = repeats.restore(F.pad(change * mask, (0, 1)))
        position = repeats.restore((mask.cumsum(1) - 0.5) / mask.sum(1, keepdim=True))
        projected = repeats.restore(self.frame(self.dropout(frames)))

        sentence = (_mean(batch.words, batch.word_mask) - self.word_mean) * self.word_scale
        product = projected * batch.per_video(self.sentence(self.dropout(sentence)))[:, None]
        logits = product.sum(2, dtype=torch.float32) * product.shape[2] ** -0.5
        cues = torch.stack([logits, change[:, :-1], change[:, 1:], 4 * position - 2], 2)
        return torch.cat([self.dropout(product), cues.to(product.dtype)], 2), logits


def _mean(x: Tensor, mask: Tensor) -> Tensor:
    return zero_padding(x, mask).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)


def centred(frames: Tensor, mask: Tensor) -> Tensor:
    """What all of a video's frames share says nothing about when."""
    frames = zero_padding(frames, mask)
    mean = frames.sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
    return frames.addcmul(mask[:, :, None], mean[:, None], value=-1)


def _inverse_deviation(variance: Tensor) -> Tensor:
    # The floor keeps a channel that hardly varies in training from swamping the rest later.
    floored = variance + 0.01 * variance.mean()
    return torch.where(floored > 0, floored.rsqrt(), 1.0)
