from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from vtgfast.data.batch import Batch
from vtgfast.models.early_match import EarlyMatch
from vtgfast.models.interface import Model, Moments
from vtgfast.models.mq import decoding, losses
from vtgfast.models.mq.adapter import Adapter
from vtgfast.models.mq.head import Head
from vtgfast.models.mq.options import MQOptions
from vtgfast.models.mq.points import Points, assign_targets, inside, make_points, widen
from vtgfast.models.mq.quantizer import Quantizer
from vtgfast.nn import Codebook, ConvPyramid
from vtgfast.reference.results import Assignment

PRIOR_FRAMES = 32768  # the most that k-means sees


class Outputs(NamedTuple):
    """Float32. M counts the points of all levels; the layers go from the deepest up."""

    logits: Tensor  # [B, M]
    distances: Tensor | None  # [B, M, 2]: to start and end, in strides
    mask: Tensor  # [B, M]
    points: Points
    cosines: Tensor  # [B, T]: of each frame with the sentence
    class_tokens: list[Tensor]  # [B, T, D] for each layer
    sentences: Tensor  # [B, layers, D]
    assignment: Assignment | None
    match: Tensor | None  # [B, T]


class MQModel(Model):
    """`grid` is (layers, tokens) for frames of shape [B, T, layers, tokens, C], and empty for [B, T, C]."""

    def __init__(
        self, feature_size: int, word_size: int, options: MQOptions | None = None, grid: tuple[int, ...] = ()
    ) -> None:
        super().__init__()
        self.options = options = options or MQOptions()
        moments, width = options.task == "moments", options.width
        if conflict := options.conflict(moments, bool(grid)):
            raise ValueError(conflict)
        self.match = None
        if options.match_size:
            self.match = EarlyMatch(feature_size, word_size, options.match_size, options.match_dropout)
            feature_size = self.match.output_size
        layers, tokens = grid or (1, 1)
        self.adapter = Adapter(feature_size, word_size, layers, tokens, options)
        self.pooling = torch.nn.Linear(width, 1, bias=False)
        self.pyramid = ConvPyramid(width, [2**level for level in range(options.levels if moments else 1)])
        self.score_head = Head(width, 1)
        self.boundary_head = Head(width, 2) if moments else None
        self.level_scales = torch.nn.Parameter(torch.ones(options.levels)) if moments else None
        # Last, so that one seed gives the same other weights with the codebook and without it.
        self.quantizer = Quantizer(width, options.codebook) if options.codebook.codes else None

    def calibrate(self, batches: Iterable[Batch]) -> None:
        if self.match is not None:
            self.match.calibrate(batches)
        if self.quantizer is not None and self.options.codebook.start == "prior":
            self._start_codes(self.quantizer.codebook, batches)

    def statistics(self) -> dict[str, float]:
        return {} if self.quantizer is None else {"codes_in_use": self.quantizer.take_usage()}

    def forward(self, batch: Batch) -> Outputs:
        video, match = self._video(batch)
        text = batch.words if batch.words.dim() == 4 else batch.words[:, :, None]
        text = text.expand(-1, -1, video.shape[2], -1)
        # A query with no known word counts as one word of zeros.
        word_mask = F.pad(batch.word_mask[:, 1:], (1, 0), value=True)
        assignment = None

        def quantize(position: str, x: Tensor, mask: Tensor) -> Tensor:
            nonlocal assignment
            if self.quantizer is not None and position == self.options.codebook.position:
                x, assignment = self.quantizer(x, mask)
            return x

        # Unless its output goes on, the codebook only feeds a loss.
        needed = self.training or torch.is_grad_enabled() or self.options.codebook.output != "soft"
        adapted = self.adapter(video, batch.frame_mask, text, word_mask, quantize if needed else _unchanged)
        frames = adapted.frames.relu() if self.options.rectify else adapted.frames
        features, mask, sizes = self.pyramid(frames, batch.frame_mask.sum(1))
        points = make_points(sizes, frames.device)

        with torch.autocast(frames.device.type, enabled=False):
            features = features.float()
            if not self.options.rectify:
                features = torch.cat([frames * batch.frame_mask[:, :, None], features[:, sizes[0] :]], 1)
            words = torch.stack(adapted.words, 1).float()
            weights = self.pooling(words).masked_fill(~word_mask[:, None, :, None], -torch.inf).softmax(2)
            sentences = (weights * words).sum(2)
            cosines = F.cosine_similarity(frames, sentences[:, -1:], dim=2)
            logits, distances = self.score_head(features, mask, points)[:, :, 0], None
            if self.boundary_head is not None and self.level_scales is not None:
                scales = torch.cat([x.expand(n) for x, n in zip(self.level_scales, sizes, strict=True)])
                distances = self.boundary_head(features, mask, points).exp() * scales[:, None]
        return Outputs(
            logits, distances, mask, points, cosines, adapted.class_tokens, sentences, assignment, match
        )

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        out, weights, mask = self(batch), self.options.loss, batch.frame_mask
        with torch.autocast(mask.device.type, enabled=False):
            terms, labels, salient = self._head_losses(out, batch)
            chosen = losses.draw_frame(salient, mask)
            if weights.saliency:
                variant = {"ties": weights.saliency_ties, "across_batch": weights.saliency_across_batch}
                terms["saliency"] = losses.saliency_loss(out.cosines, labels, mask, chosen, **variant)
            index = chosen[:, None, None].expand(-1, 1, self.options.width)
            frames = torch.cat([tokens.gather(1, index) for tokens in out.class_tokens], 1).float()
            if weights.video:
                terms["video"] = losses.alignment_loss(frames.transpose(0, 1), out.sentences.transpose(0, 1))
            if weights.layer and len(out.class_tokens) > 1:
                terms["layer"] = losses.alignment_loss(frames, out.sentences)
            if (found := out.assignment) is not None:
                terms["codebook"] = found.codebook_loss + weights.commitment * found.commitment_loss
            if out.match is not None:
                shares = labels / labels.sum(1, keepdim=True).clamp(min=1e-6)
                terms["match"] = -(out.match.masked_fill(~mask, -1e9).log_softmax(1) * shares).sum(1).mean()
        return {name: getattr(weights, name) * term for name, term in terms.items()}

    def decode(self, batch: Batch, count: int, nms_iou: float) -> Moments:
        out = self(batch)
        scores = out.logits.sigmoid().masked_fill(~out.mask, -1)
        saliency = decoding.frame_scores(scores, out.points, batch.frame_mask).masked_fill(
            ~batch.frame_mask, 0
        )
        if out.distances is None:
            return Moments(
                scores.new_zeros(len(scores), 0, 2), scores[:, :0], scores.new_zeros(len(scores)), saliency
            )
        found = decoding.rank_windows(scores, out.distances, out.points, batch, count, nms_iou, self.options)
        return found._replace(saliency=saliency * out.cosines)

    def _video(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """The adapter's input, [B, T, layers, tokens, C], and the early match's logits."""
        frames, match = (batch.frames, None) if self.match is None else self.match(batch)
        return frames if frames.dim() == 5 else frames[:, :, None, None], match

    def _head_losses(self, out: Outputs, batch: Batch) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        """Also each frame's saliency label, and whether it may be drawn as the positive one."""
        options = self.options.loss
        if out.distances is None:
            if batch.saliency is None or batch.salient is None:
                raise ValueError("batch has no saliency labels to compute a loss from")
            errors = F.binary_cross_entropy_with_logits(out.logits, batch.saliency, reduction="none")
            return {"score": losses.masked_mean(errors, out.mask)}, batch.saliency, batch.salient
        if batch.windows is None:
            raise ValueError("batch has no windows to compute a loss from")
        windows = widen(batch.windows, batch.frame_mask.sum(1))
        positive, targets = assign_targets(out.points, windows)
        terms = {
            "score": losses.focal_loss(out.logits, positive, out.mask, options.focal_alpha),
            "boundary": losses.boundary_loss(
                out.distances, targets, positive & out.mask, options.boundary_form
            ),
        }
        if batch.saliency is not None and batch.salient is not None:
            return terms, batch.saliency, batch.salient
        salient = inside(windows, batch.frame_mask.shape[1])
        return terms, salient.float(), salient

    @torch.no_grad()
    def _start_codes(self, codebook: Codebook, batches: Iterable[Batch]) -> None:
        """Cluster the deepest class tokens, passed through the untrained map and standardised."""
        was_training, sample = self.training, []
        self.eval()
        for batch in batches:
            mapped = self.adapter.map_video(self._video(batch)[0][:, :, -1, :1], batch.frame_mask)
            sample.append(mapped[:, :, 0][batch.frame_mask])
            if sum(map(len, sample)) >= PRIOR_FRAMES:
                break
        self.train(was_training)
        codebook.fit(F.layer_norm(torch.cat(sample)[:PRIOR_FRAMES], (self.options.width,)))


def _unchanged(position: str, x: Tensor, mask: Tensor) -> Tensor:
    return x
