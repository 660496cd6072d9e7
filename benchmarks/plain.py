"""Each op in the fastest plain PyTorch that we could write."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

Form = Callable[..., Tensor]


def by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear` as a 1 x 1 convolution, which goes to oneDNN where `linear` goes to MKL."""
    image = x.reshape(1, 1, -1, x.shape[-1]).permute(0, 3, 1, 2)
    return F.conv2d(image, weight[:, :, None, None], bias).permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


def by_packed_onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear` at inference, for a weight that never changes."""
    packed = _packed(torch.ops.mkldnn._reorder_linear_weight, weight, x.numel() // x.shape[-1])
    return torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")


def by_packed_mkl(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear` at inference, for a weight that never changes."""
    rows = x.numel() // x.shape[-1]
    packed = _packed(torch.ops.mkl._mkl_reorder_linear_weight, weight, rows)
    return torch.ops.mkl._mkl_linear.default(x, packed, weight, bias, rows)


@functools.lru_cache(32)
def _packed(pack: Form, weight: Tensor, rows: int) -> Tensor:
    return pack(weight, rows)


def all_pairs(frame_terms: Tensor, word_terms: Tensor, p: Tensor) -> Tensor:
    return (torch.tanh(frame_terms[:, :, None] + word_terms[:, None]) * p).sum(-1)


def all_pairs_by_product(frame_terms: Tensor, word_terms: Tensor, p: Tensor) -> Tensor:
    return (frame_terms[:, :, None] + word_terms[:, None]).tanh_() @ p


def word_by_word(frame_terms: Tensor, word_terms: Tensor, p: Tensor) -> Tensor:
    return torch.stack([(frame_terms + word[:, None]).tanh_() @ p for word in word_terms.unbind(1)], -1)


def word_gate(
    score: Form,
    frames: Tensor,
    words: Tensor,
    *weights: Tensor,
    frame_mask: Tensor | None,
    word_mask: Tensor | None,
    linear: Form = F.linear,
) -> Tensor:
    w_v, w_q, b, p, w_g, b_g = weights
    scores = score(linear(frames, w_v), linear(words, w_q, b), p)
    if word_mask is not None:
        scores = scores.masked_fill(~word_mask[:, None], -torch.inf)
    gated = frames * torch.sigmoid(scores.softmax(-1) @ linear(words, w_g, b_g))
    return gated if frame_mask is None else gated * frame_mask[..., None]


def packed_lstm(lstm: torch.nn.LSTM, x: Tensor, lengths: Tensor) -> Tensor:
    output, _ = lstm(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
    return pad_packed_sequence(output, batch_first=True)[0]


def two_one_way_lstms(weights: Sequence[Tensor], x: Tensor, lengths: Tensor) -> Tensor:
    """One layer. Reversing each sample's real frames keeps the padding at the end, where it harms nothing."""
    batch, frames, _ = x.shape
    time, start = torch.arange(frames), [x.new_zeros(1, batch, weights[1].shape[1])] * 2
    real = time < lengths[:, None]
    mirror = torch.where(real, lengths[:, None] - 1 - time, time) + frames * torch.arange(batch)[:, None]

    def mirrored(rows: Tensor) -> Tensor:
        return rows.flatten(0, 1).index_select(0, mirror.view(-1)).view(batch, frames, -1)

    def one_way(rows: Tensor, own: Sequence[Tensor]) -> Tensor:
        return torch.lstm(rows, start, list(own), True, 1, 0.0, torch.is_grad_enabled(), False, True)[0]

    both = one_way(x, weights[:4]), mirrored(one_way(mirrored(x), weights[4:]))
    return torch.cat(both, -1) * real[..., None]


def prepacked_lstm(lstm: torch.nn.LSTM, example: Tensor) -> Form:
    """One layer at inference, with no padding, on weights that oneDNN has packed for this shape."""
    weights, hidden = [weight.detach() for weight in lstm.parameters()], lstm.hidden_size
    start, size = example.new_zeros(len(example), hidden), example.transpose(0, 1).shape
    pack = torch.ops.mkldnn._reorder_mkldnn_rnn_layer_weight
    ways = [
        (*pack(*own[:2], hidden, reverse, True, False, size), *own[2:], start, start, reverse)
        for own, reverse in ((weights[:4], False), (weights[4:], True))
    ]

    def run(x: Tensor) -> Tensor:
        x, options = x.transpose(0, 1).contiguous(), ([], 2, hidden, 1, True, True, False, False)
        return torch.cat([torch.mkldnn_rnn_layer(x, *way, *options)[0] for way in ways], 2).transpose(0, 1)

    return run


def codebook_assign(
    linear: Form, z: Tensor, codebook: Tensor, weight: Tensor, bias: Tensor, mask: Tensor | None
) -> tuple[Tensor, ...]:
    codes, frames = F.linear(codebook, weight, bias), z.flatten(0, 1)
    with torch.no_grad():
        nearest = linear(frames, -2 * codes, codes.square().sum(1)).min(1).indices
    return gather_codes(z, codes, nearest, mask)


def assign_sparingly(
    linear: Form, z: Tensor, codebook: Tensor, weight: Tensor, bias: Tensor, mask: Tensor | None
) -> tuple[Tensor, ...]:
    """Searches for real frames only, and differentiates only the codes in use. Such sizes do not compile."""
    with torch.no_grad():
        codes, frames = F.linear(codebook, weight, bias), z.flatten(0, 1) if mask is None else z[mask]
        nearest = linear(frames, -2 * codes, codes.square().sum(1)).min(1).indices
        if mask is not None:
            nearest = nearest[:1].expand(mask.numel()).masked_scatter(mask.flatten(), nearest)
    if not torch.is_grad_enabled():
        return gather_codes(z, codes, nearest, mask)
    used, places = nearest.unique(return_inverse=True)
    found, *middle, counts = gather_codes(
        z, F.linear(codebook.index_select(0, used), weight, bias), places, mask
    )
    indices = torch.where(found < 0, found, nearest.view_as(found))
    return indices, *middle, counts.new_zeros(len(codebook)).index_copy_(0, used, counts)


def gather_codes(z: Tensor, codes: Tensor, nearest: Tensor, mask: Tensor | None) -> tuple[Tensor, ...]:
    """All that `codebook_assign` does after its search."""
    frames, quantized, real = z.flatten(0, 1), codes.index_select(0, nearest), torch.ones_like(nearest)
    share: Tensor | float = 1.0
    if mask is not None:
        real, share = mask.flatten().long(), mask.numel() / mask.sum()
        quantized, frames = quantized * mask.view(-1, 1), frames * mask.view(-1, 1)
    counts = nearest.new_zeros(len(codes)).scatter_add_(0, nearest, real)
    codebook_loss = commitment_loss = F.mse_loss(quantized, frames.detach()) * share
    if torch.is_grad_enabled():
        commitment_loss = F.mse_loss(frames, quantized.detach()) * share
    indices = torch.where(real > 0, nearest, -1).view(z.shape[:2])
    return indices, quantized.view(z.shape), codebook_loss, commitment_loss, counts


def by_softmax(frames: Tensor, codes: Tensor, temperature: float, linear: Form = F.linear) -> Tensor:
    logits = linear(frames, codes * (2 / temperature), codes.square().sum(1) / -temperature)
    return linear(logits.softmax(1), codes.T)


def by_attention(frames: Tensor, codes: Tensor, temperature: float) -> Tensor:
    offsets, keys = codes.square().sum(1)[None] / -temperature, codes[None, None]
    return F.scaled_dot_product_attention(frames[None, None], keys, keys, offsets, scale=2 / temperature)


def soft_assign(mix: Form, z: Tensor, *projection: Tensor, temperature: float, rows: Tensor | None) -> Tensor:
    """`rows` lists the real frames, if there is padding."""
    frames, codes = z.flatten(0, 1), F.linear(*projection)
    if rows is None:
        return mix(frames, codes, temperature).reshape(z.shape)
    mixed = mix(frames.index_select(0, rows), codes, temperature).reshape(len(rows), -1)
    return torch.zeros_like(frames).index_copy(0, rows, mixed).view(z.shape)


def by_conv1d(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.conv1d(x.mT, weight, bias, stride=2).mT


def by_product(x: Tensor, weight: Tensor, bias: Tensor, linear: Form = F.linear) -> Tensor:
    return linear(in_pairs(x), weight.transpose(1, 2).flatten(1), bias)


def in_pairs(x: Tensor) -> Tensor:
    return x[:, : x.shape[1] // 2 * 2].reshape(len(x), x.shape[1] // 2, 2 * x.shape[2])


def pyramid_mask(frames: int, depths: Sequence[int], lengths: Tensor) -> Tensor:
    return torch.cat(
        [
            torch.arange(frames >> depth, device=lengths.device) < lengths[:, None] // 2**depth
            for depth in depths
        ],
        1,
    )


def conv_pyramid(
    convolve: Form, x: Tensor, levels: Sequence[Sequence[Sequence[Tensor]]], lengths: Tensor | None
) -> Tensor:
    features = []
    for stages in levels:
        level = x if stages else x.relu()
        for weight, bias, gain, shift in stages:
            level = F.layer_norm(convolve(level, weight, bias), gain.shape, gain, shift).relu_()
        features.append(level)
    if lengths is None:
        return torch.cat(features, 1)
    return torch.cat(features, 1) * pyramid_mask(x.shape[1], [len(s) for s in levels], lengths)[..., None]


def normed_linear(
    x: Tensor, *weights: Tensor, extra: Tensor | None, keep: Tensor | None, dropout: float
) -> Tensor:
    """`keep` is boolean. The dropout's scale is folded into the norm's weights."""
    gain, shift, weight, bias = weights
    x = x.to(torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32)
    if extra is not None:
        x = torch.cat([x, extra[:, :, None].to(x.dtype).expand(-1, -1, x.shape[2], -1)], 3)
    x = F.layer_norm(x, gain.shape, gain / (1 - dropout), shift / (1 - dropout))
    return F.linear(x if keep is None else torch.where(keep, x, 0), weight, bias)
