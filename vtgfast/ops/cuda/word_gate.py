"""The gate applies w_g to the N words instead of the T contexts, in one product with w_q."""

from typing import Any

import torch
from torch import Tensor

from vtgfast.ops.cuda.launch import launcher
from vtgfast.ops.cuda.wide import floats, wide_product
from vtgfast.ops.fused import Tensors


def allocate(inputs: Any, training: bool) -> tuple[list[Tensor], list[Tensor]]:
    return [inputs[0].new_empty(inputs[0].shape)], _workspace(inputs) if training else []


def _workspace(inputs: Any) -> list[Tensor]:
    frames, words, *_, frame_mask, _ = inputs
    batch, length, width = frames.shape
    _, count, word_width = words.shape
    tensors = [
        words.new_empty((batch * count, word_width)),  # clean_words
        words.new_empty((2 * width, word_width)),  # word_weights
        floats(frames, batch * length, width),  # frame_terms
        floats(frames, batch * count, 2 * width),  # word_terms
        floats(frames, batch * length, count),  # attention
    ]
    if frame_mask is not None:
        tensors.append(frames.new_empty((batch * length, width)))  # clean_frames
    return tensors


def forward(inputs: Any, outputs: list[Tensor], saved: list[Tensor]) -> None:
    frames, words, w_v, w_q, b, p, w_g, b_g, frame_mask, word_mask = inputs
    clean_words, word_weights, frame_terms, word_terms, attention, *rest = saved or _workspace(inputs)
    batch, length, width = frames.shape
    _, count, word_width = words.shape
    shape = batch, length, count, width, frame_mask, word_mask
    clean_frames = rest[0] if rest else None
    rows = rest[0] if rest else frames.view(-1, width)

    launch = launcher(frames)
    launch(
        "word_gate_prepare",
        *shape,
        word_width,
        frames,
        words,
        w_q,
        w_g,
        clean_frames,
        clean_words,
        word_weights,
    )
    wide_product(clean_words, word_weights.t(), word_terms)
    wide_product(rows, w_v.t(), frame_terms)
    launch("word_gate_forward", *shape, rows, frame_terms, word_terms, b, p, b_g, attention, outputs[0])


def backward(inputs: Any, saved: list[Tensor], grads: Tensors, needs: list[bool]) -> Tensors:
    frames, words, w_v, _, b, p, _, b_g, frame_mask, word_mask = inputs
    clean_words, word_weights, frame_terms, word_terms, attention, *rest = saved
    batch, length, width = frames.shape
    count = words.shape[1]
    shape = batch, length, count, width, frame_mask, word_mask
    rows = rest[0] if rest else frames.view(-1, width)

    scratch = (
        torch.empty_like(frame_terms),
        torch.empty_like(attention),
        floats(b, 2 * batch * count + 3, width),
    )
    d_frames, d_frame_terms = torch.empty_like(frames), torch.empty_like(rows)
    d_rows, d_word_terms = d_frames.view(-1, width), words.new_empty(word_terms.shape)
    d_b, d_p, d_b_g = torch.empty_like(b), torch.empty_like(b), torch.empty_like(b)
    read = rows, frame_terms, word_terms, b, p, b_g, attention, grads[0]
    written = d_rows, d_frame_terms, d_word_terms, d_b, d_p, d_b_g
    launcher(frames)("word_gate_backward", *shape, *read, *scratch, *written)

    if needs[0]:
        d_rows.addmm_(d_frame_terms, w_v)
    d_w_v = torch.mm(d_frame_terms.t(), rows) if needs[2] else None
    d_words = torch.mm(d_word_terms, word_weights).view(words.shape) if needs[1] else None
    by_channel = d_word_terms.t()
    d_w_q = torch.mm(by_channel[:width], clean_words) if needs[3] else None
    d_w_g = torch.mm(by_channel[width:], clean_words) if needs[6] else None
    return d_frames, d_words, d_w_v, d_w_q, d_b, d_p, d_w_g, d_b_g, None, None
