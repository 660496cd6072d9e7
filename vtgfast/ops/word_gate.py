from typing import Any

from torch import Tensor

from vtgfast import reference
from vtgfast.ops import backends, checks
from vtgfast.ops.fused import FusedOp, public_op


def word_gate(
    frames: Tensor,
    words: Tensor,
    w_v: Tensor,
    w_q: Tensor,
    b: Tensor,
    p: Tensor,
    w_g: Tensor,
    b_g: Tensor | None = None,
    *,
    frame_mask: Tensor | None = None,
    word_mask: Tensor | None = None,
) -> Tensor:
    """`frames * sigmoid(w_g c + b_g)`, where c is the words that a frame attends to.

    The attention is the softmax over words of `p . tanh(w_v frame + w_q word + b)`. With no real word,
    c is 0.

    Shapes: frames and the result [B, T, D]; words [B, N, Dq]; w_v [D, D]; w_q, w_g [D, Dq];
    b, p, b_g [D]; frame_mask [B, T] and word_mask [B, N], true on real positions.
    """
    frames = checks.features("frames", frames, ("B", "T", "D"))
    batch, _, width = frames.shape
    words = checks.features("words", words, (batch, "N", "Dq"), frames)
    word_width = words.shape[2]
    return _word_gate(
        frames,
        words,
        checks.features("w_v", w_v, (width, width), frames),
        checks.features("w_q", w_q, (width, word_width), frames),
        checks.features("b", b, (width,), frames),
        checks.features("p", p, (width,), frames),
        checks.features("w_g", w_g, (width, word_width), frames),
        checks.optional_features("b_g", b_g, (width,), frames),
        checks.mask("frame_mask", frame_mask, frames),
        checks.mask("word_mask", word_mask, words),
        backends.requested(),
    )


def _reference(*inputs: Any) -> tuple[Tensor]:
    *tensors, frame_mask, word_mask = inputs
    return (reference.word_gate(*tensors, frame_mask=frame_mask, word_mask=word_mask),)


_FUSED = FusedOp("word_gate", _reference)


@public_op(
    "word_gate(Tensor frames, Tensor words, Tensor w_v, Tensor w_q, Tensor b, Tensor p, Tensor w_g, "
    "Tensor? b_g, Tensor? frame_mask, Tensor? word_mask, str? backend) -> Tensor"
)
def _word_gate(*arguments: Any) -> Tensor:
    *inputs, backend = arguments
    return _FUSED(backend, inputs)[0]
