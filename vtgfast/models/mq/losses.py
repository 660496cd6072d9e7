"""The losses. Masks weight the terms and never index them, so nothing waits for a GPU."""

import torch
from torch import Tensor
from torch.nn import functional as F

TEMPERATURE = 0.07


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, values, 0).sum() / mask.sum().clamp(min=1)


def focal_loss(logits: Tensor, positive: Tensor, mask: Tensor, alpha: float) -> Tensor:
    """With gamma 2. An `alpha` of 0 weights both classes by 1."""
    wrong = torch.where(positive, -logits, logits)
    terms = wrong.sigmoid().square() * F.softplus(wrong)
    return masked_mean(terms * torch.where(positive, alpha, 1 - alpha) if alpha else terms, mask)


def boundary_loss(distances: Tensor, targets: Tensor, positive: Tensor, form: str) -> Tensor:
    """The mean absolute error of the two distances, or of the centre and width that they give."""
    before, after = (distances - targets).unbind(2)
    first, second = (before, after) if form == "distances" else ((after - before) / 2, before + after)
    return masked_mean((first.abs() + second.abs()) / 2, positive)


def draw_frame(eligible: Tensor, mask: Tensor) -> Tensor:
    """One eligible frame of each sample, [B]; any real frame if none is."""
    return (torch.rand(mask.shape, device=mask.device) + 2 * mask * (1 + eligible)).argmax(1)


def saliency_loss(
    cosines: Tensor, labels: Tensor, mask: Tensor, chosen: Tensor, *, ties: bool, across_batch: bool
) -> Tensor:
    """Contrasts each sample's `chosen` frame with its frames of a lower label, or with `ties` no higher."""
    own = torch.arange(mask.shape[1], device=mask.device) == chosen[:, None]
    level = labels.gather(1, chosen[:, None])
    rivals = mask & (labels <= level if ties else labels < level)
    logits = (cosines / TEMPERATURE).masked_fill(~(rivals | own), -torch.inf)
    loss = -logits.log_softmax(1).gather(1, chosen[:, None]).mean()
    if across_batch:
        loss = loss - logits.gather(1, chosen.expand(len(chosen), -1)).log_softmax(0).diagonal().mean()
    return loss


def alignment_loss(frames: Tensor, sentences: Tensor) -> Tensor:
    """InfoNCE in both directions within each group of pairs; both inputs are [groups, pairs, D]."""
    logits = F.normalize(frames, dim=2) @ F.normalize(sentences, dim=2).mT / TEMPERATURE
    return -(logits.log_softmax(1) + logits.log_softmax(2)).diagonal(dim1=1, dim2=2).mean() / 2
