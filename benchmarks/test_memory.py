"""Peak memory with backward, at shapes where the tensor that a fused op never builds would show."""

import sys

import pytest

from benchmarks.memory import added_megabytes


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("op", "shape", "never_built", "most"),
    [
        ("word_gate", "B 32, T 240, N 25, D 512", "[B, T, N, D] is 393 MB", 150),
        ("codebook_assign", "B 8, T 7200, D 256, K 8192", "[B, T, K] is 1.9 GB", 300),
        ("soft_assign", "B 8, T 7200, D 256, K 8192", "[B, T, K] is 1.9 GB", 300),
    ],
    ids=["word_gate", "codebook_assign", "soft_assign"],
)
def test_memory(note, op, shape, never_built, most):
    added = added_megabytes(op)
    note(f"{op} {shape}, with backward: adds {added:.0f} MB; {never_built}")
    assert 0 < added < most
