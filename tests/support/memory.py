"""Whether a call builds a tensor that a fused back end must do without."""

import torch

from tests.support.running import arguments, gradients, upstream_gradients


def assert_never_builds(op, target, shape, **recipe):
    """Assert that no float32 tensor of `shape`, such as "BTK", or even of half that size, is allocated.

    The reference does build one, which shows that the measurement would notice.
    """
    case = op.case(**recipe)
    forbidden = 4 * torch.Size(case.recipe[axis] for axis in shape).numel()
    function, tensors = op.bind(op.public, case), arguments(case, target.device)

    def both_passes():
        outputs = function(tensors)
        gradients(case, tensors, outputs, upstream_gradients(case, outputs))

    used = _peak_gpu_bytes(both_passes) if target.on_gpu else _largest_cpu_allocation(both_passes)
    if target.fused:
        assert 0 < used < forbidden / 2, f"{used} bytes, where [{shape}] takes {forbidden}"
    else:
        assert used >= forbidden


def _peak_gpu_bytes(work):
    work()  # cuBLAS allocates its workspace on first use
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


def _largest_cpu_allocation(work):
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        work()
    return max(event.nbytes() for event in profile.kineto_results.events() if event.name() == "[memory]")
