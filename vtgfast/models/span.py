"""The span model of arXiv 2207.14698: BiLSTMs, word gates, and a start and an end logit for each frame.

The defaults are that paper's baseline. The other options are for small data sets.
"""

import dataclasses
from collections.abc import Iterable
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from vtgfast.data.batch import Batch
from vtgfast.models.consensus import consensus
from vtgfast.models.early_match import EarlyMatch
from vtgfast.models.interface import Model, ModelOptions, Moments
from vtgfast.nn import BiLSTM, WordGate
from vtgfast.ops.span_topk import span_topk

# Stands for minus infinity, whose gradient through logcumsumexp is NaN.
_NEVER = -1e9


@dataclasses.dataclass(frozen=True)
class SpanOptions(ModelOptions):
    family: str = "span"
    hidden_size: int = dataclasses.field(default=256, metadata={"min": 1})
    lstm_layers: int = dataclasses.field(default=2, metadata={"min": 1})
    blocks: int = dataclasses.field(default=2, metadata={"min": 1})
    dropout: float = dataclasses.field(default=0.5, metadata={"below": 1})
    gate_bias: bool = True
    boundaries: Literal["floor", "round", "edges"] = "floor"
    match_size: int = 0
    match_dropout: float = dataclasses.field(default=0.3, metadata={"below": 1})
    match_weight: float = 1.0
    joint: bool = False
    smoothing: float = 0.0
    voters: int = dataclasses.field(default=0, metadata={"below": 1025})

    def build(self, feature_size: int, word_size: int, grid: tuple[int, ...] = ()) -> "SpanModel":
        return SpanModel(feature_size, word_size, self)


class Logits(NamedTuple):
    """Float32, [B, T]. A span scores `start[s] + end[e]`."""

    start: Tensor
    end: Tensor
    match: Tensor | None


class SpanModel(Model):
    def __init__(self, feature_size: int, word_size: int = 300, options: SpanOptions | None = None) -> None:
        super().__init__()
        self.options = options = options or SpanOptions()
        hidden, width = options.hidden_size, 2 * options.hidden_size
        dropout = options.dropout if options.lstm_layers > 1 else 0.0
        self.match = None
        if options.match_size:
            self.match = EarlyMatch(feature_size, word_size, options.match_size, options.match_dropout)
            feature_size = self.match.output_size
        self.word_projection = torch.nn.Linear(word_size, word_size)
        self.query_lstm = BiLSTM(word_size, hidden, options.lstm_layers, dropout)
        sizes = [feature_size] + [width] * (options.blocks - 1)
        self.video_lstms = torch.nn.ModuleList(BiLSTM(n, hidden, options.lstm_layers, dropout) for n in sizes)
        self.gates = torch.nn.ModuleList(WordGate(width, gate_bias=options.gate_bias) for _ in sizes)
        self.norm = torch.nn.LayerNorm(width)
        self.heads = _Heads(width, hidden, 3 if options.joint else 2)

    def calibrate(self, batches: Iterable[Batch]) -> None:
        if self.match is not None:
            self.match.calibrate(batches)

    def forward(self, batch: Batch) -> Logits:
        words, (last_states, _) = self.query_lstm(self.word_projection(batch.words), batch.word_lengths)
        sentence = torch.cat([last_states[-2], last_states[-1]], 1)
        frames, match = (batch.frames, None) if self.match is None else self.match(batch)
        for lstm, gate in zip(self.video_lstms, self.gates, strict=True):
            frames = gate(lstm(frames, batch.frame_lengths)[0], words, batch.frame_mask, batch.word_mask)
        start, end, *inside = self.heads(self.norm(frames), sentence)
        if inside:
            # The sum of a third logit over s..e splits into a part for s and a part for e.
            total = inside[0].cumsum(1)
            start, end = start - total + inside[0], end + total
        padding = ~batch.frame_mask
        match = None if match is None else match.masked_fill(padding, _NEVER)
        return Logits(start.masked_fill(padding, _NEVER), end.masked_fill(padding, _NEVER), match)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        start, end, match = self(batch)
        first, last = self._frames_of(batch)
        time = torch.arange(start.shape[1], device=start.device)
        # Each end's target is a bell around its frame; at the least spread it is exactly one-hot.
        spread = (self.options.smoothing * (last - first + 1)).clamp(min=0.01)
        distance = (time - torch.stack([first, last])) / spread
        targets = (-0.5 * distance.square()).masked_fill(~batch.frame_mask, _NEVER).softmax(2)
        true_score = (targets * torch.stack([start, end])).sum((0, 2))
        losses = {"span": (self._log_partition(start, end) - true_score).mean()}
        if match is not None:
            inside = (time >= first) & (time <= last)
            pull = -(match.log_softmax(1) * inside).sum(1) / inside.sum(1)
            losses["match"] = self.options.match_weight * pull.mean()
        return losses

    def decode(self, batch: Batch, count: int, nms_iou: float) -> Moments:
        start, end, _ = self(batch)
        evidence, edges = self._log_partition(start, end), self.options.boundaries == "edges"

        def best(k: int, iou: float | None) -> tuple[Tensor, Tensor]:
            spans = span_topk(start, end, k, mask=batch.frame_mask, strict=not edges, nms_iou=iou)
            probabilities = (spans.score - evidence[:, None]).exp().masked_fill(spans.score.isneginf(), -1)
            return torch.stack([spans.start, spans.end + int(edges)], 2).float(), probabilities

        if voters := self.options.voters:
            # The voters may all overlap, so spans that lie apart stand by to fill the count.
            pool = zip(best(voters, None), best(3 * count, nms_iou), strict=True)
            spans, probabilities = (torch.cat(parts, 1) for parts in pool)
            windows, scores = consensus(spans, probabilities, voters, count, nms_iou)
        else:
            windows, scores = best(count, nms_iou)
        # One frame has no start before an end, so the answer is the whole video.
        single = batch.frame_mask.sum(1) == 1
        whole = torch.arange(2.0, device=start.device)
        windows[:, 0] = torch.where(single[:, None], whole, windows[:, 0])
        scores[:, 0] = scores[:, 0].masked_fill(single, 1)
        return Moments(windows, scores, evidence)

    def _frames_of(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The first and the last frame of each true moment, [B, 1]."""
        if batch.moments is None:
            raise ValueError("batch has no moments to compute a loss from")
        rule = self.options.boundaries
        frames = (batch.moments if rule == "floor" else batch.moments + 0.5).floor()
        final = batch.frame_mask.sum(1, keepdim=True) - 1
        first, last = frames[:, :1].minimum(final), (frames[:, 1:] - int(rule == "edges")).minimum(final)
        return first, last.maximum(first)

    def _log_partition(self, start: Tensor, end: Tensor) -> Tensor:
        """Over the pairs s <= e if `joint`; else over all pairs, which makes two separate softmaxes."""
        if self.options.joint:
            return (start.logcumsumexp(1) + end).logsumexp(1)
        return start.logsumexp(1) + end.logsumexp(1)


class _Heads(torch.nn.Module):
    """`count` MLPs on [frame ; sentence], side by side, each giving one logit a frame."""

    def __init__(self, width: int, hidden: int, count: int) -> None:
        super().__init__()
        self.hidden = torch.nn.Linear(2 * width, count * hidden)
        self.output = torch.nn.Linear(hidden, count)  # one row for each MLP

    def forward(self, frames: Tensor, sentence: Tensor) -> tuple[Tensor, ...]:
        # The sentence is the same for every frame, so its half of the product is done once.
        for_frames, for_sentence = self.hidden.weight.chunk(2, 1)
        hidden = F.linear(frames, for_frames) + F.linear(sentence, for_sentence, self.hidden.bias)[:, None]
        # Float32 from here: logits in half precision would tie.
        hidden = hidden.tanh().unflatten(2, self.output.weight.shape)
        return ((hidden * self.output.weight).sum(3) + self.output.bias).unbind(2)
