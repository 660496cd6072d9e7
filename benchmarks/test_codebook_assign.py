from functools import partial

import pytest
import torch
from torch.nn import functional as F

import vtgfast
from benchmarks import libraries, plain
from benchmarks.codebook_inputs import SHAPES, describe, inputs_of
from benchmarks.contest import Job, as_call, compiled


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("shape", SHAPES)
def test_codebook_assign(contest, shape, backward):
    leaves, mask, frames = inputs_of(shape)
    upstream = [torch.randn_like(leaves[0]), torch.tensor(1.0), torch.tensor(0.25)] if backward else None

    def call(assign, *first):
        return as_call(partial(assign, *first, *leaves, mask=mask), leaves, upstream)

    rivals = {
        "`addmm`": call(plain.assign_sparingly, F.linear),
        "`addmm`, compiled": call(compiled(plain.codebook_assign), F.linear),
        "oneDNN": call(plain.assign_sparingly, plain.by_onednn),
    }
    if not backward:
        constants = [x.detach() for x in leaves[1:]]
        rivals["faiss"] = call(libraries.faiss_assign)
        rivals["ONNX Runtime"] = libraries.onnx_runtime(
            lambda z: plain.codebook_assign(F.linear, z, *constants, mask), leaves[0]
        )
    if not backward and mask is None:
        rivals["vector-quantize-pytorch"] = as_call(libraries.sim_vq(*leaves), [], None)
    K, D = leaves[1].shape
    used = int(vtgfast.codebook_assign(*leaves, mask=mask).counts.count_nonzero())
    operations = 2 * K * D * (frames + D) + backward * 4 * used * D * D
    headline = "codebook_assign" * (shape == "paper")
    job = Job("`codebook_assign`", describe(shape), backward, operations, headline=headline)
    contest(job, call(vtgfast.codebook_assign), rivals)
