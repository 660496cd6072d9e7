"""The checks themselves: each must reject an implementation with a planted fault."""

import pytest
import torch

import vtgfast
from tests.support.ops import codebook_assign, soft_assign, span_argmax, word_gate


@pytest.fixture(autouse=True)
def _no_kernels():
    with vtgfast.use_backend("reference"):
        yield


def slightly_off(**given):
    return vtgfast.word_gate(**given) * (1 + 3e-5)


def one_gradient_slightly_off(p, **given):
    return vtgfast.word_gate(p=p + 1e-4 * (p - p.detach()), **given)


def one_gradient_missing(b_g, **given):
    return vtgfast.word_gate(b_g=b_g.detach(), **given)


def multiplies_by_the_mask(frames, frame_mask, **given):
    return vtgfast.word_gate(frames * frame_mask[..., None], **given)


def leaves_padding_unwritten(frame_mask, **given):
    output = vtgfast.word_gate(frame_mask=frame_mask, **given)
    return torch.where(frame_mask[..., None], output, torch.empty_like(output))


def writes_to_an_input(frames, **given):
    frames.data.nan_to_num_()
    return vtgfast.word_gate(frames, **given)


def clamps(words, **given):
    return vtgfast.word_gate(words=words.clamp(-40, 40), **given)


def takes_the_last_identical_code(codebook, **given):
    result = vtgfast.codebook_assign(codebook=codebook.flip(0), **given)
    indices = torch.where(result.indices < 0, -1, len(codebook) - 1 - result.indices)
    return result._replace(indices=indices, counts=result.counts.flip(0))


def searches_too_few_codes(codebook, **given):
    return vtgfast.codebook_assign(codebook=codebook[:32], **given)


def rounds_to_half(z, **given):
    return vtgfast.soft_assign(z.half().float(), **given)


def takes_the_last_tie(start, end, mask, **options):
    last, first, score = vtgfast.span_argmax(end.flip(1), start.flip(1), mask=mask.flip(1), **options)
    first, last = (torch.where(x < 0, -1, mask.shape[1] - 1 - x) for x in (first, last))
    return vtgfast.Spans(first, last, score)


FAULTS = [
    (word_gate, slightly_off, {}, "output: RMS error"),
    (word_gate, slightly_off, {"B": 1, "T": 1, "D": 2, "frame_mask": None}, "output: RMS error"),
    (word_gate, one_gradient_slightly_off, {}, "gradient of p: RMS error"),
    (word_gate, one_gradient_missing, {"dtype": torch.bfloat16}, "gradient of b_g: RMS error"),
    (word_gate, multiplies_by_the_mask, {}, "padding is not 0"),
    (word_gate, leaves_padding_unwritten, {}, "padding is not 0"),
    (word_gate, writes_to_an_input, {}, "wrote to"),
    (word_gate, clamps, {"scale": 1e3, "cancelling": True}, "RMS error"),
    (codebook_assign, takes_the_last_identical_code, {"distinct": 5}, "not the lowest"),
    (codebook_assign, searches_too_few_codes, {"dtype": torch.bfloat16, "T": 64}, "too far"),
    (soft_assign, rounds_to_half, {}, "RMS error"),
    (span_argmax, takes_the_last_tie, {"values": "constant"}, "start of"),
]


@pytest.mark.parametrize(
    ("module", "faulty", "recipe", "message"), FAULTS, ids=[f[1].__name__ for f in FAULTS]
)
def test_planted_fault(module, faulty, recipe, message):
    op, case = module.OP, module.OP.case(**recipe)
    op.check(op.public, case, "cpu")
    with pytest.raises(AssertionError, match=message):
        op.check(faulty, case, "cpu")
