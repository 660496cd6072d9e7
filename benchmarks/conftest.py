"""`pytest benchmarks` times the CPU kernels beside PyTorch, on synthetic inputs, and ends with a table."""

import pytest
import torch

import vtgfast
from benchmarks.contest import Result, check_agreement, multiply_add_peak, race
from vtgfast.ops.cpu import instruction_set

RESULTS = pytest.StashKey[list[Result]]()
NOTES = pytest.StashKey[list[str]]()


@pytest.fixture
def contest(benchmark, request):
    """`contest(name, ours, rivals, operations)`: check, then time."""

    def run(name, ours, rivals, operations=None):
        check_agreement(ours, rivals)
        if benchmark.disabled:
            return
        result = Result(name, *race(benchmark, ours, rivals), operations, multiply_add_peak())
        benchmark.extra_info.update(rival_seconds=result.rivals, ratio=result.ratio)
        request.config.stash.setdefault(RESULTS, []).append(result)

    torch.manual_seed(0)
    torch.compiler.reset()
    with vtgfast.use_backend("cpu"):
        yield run


@pytest.fixture
def note(request):
    """`note(line)` prints a line under the table."""
    return request.config.stash.setdefault(NOTES, []).append


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    results, notes = config.stash.get(RESULTS, []), config.stash.get(NOTES, [])
    if results or notes:
        terminalreporter.section("vtgfast against the fastest PyTorch form")
    for line in [*(_table(results) if results else []), *notes]:
        terminalreporter.line(line)


def _table(results):
    # A peak measured in a busy moment would flatter every share, so take the highest of the whole run.
    peak = max(result.peak for result in results)
    rows = [("float32", "vtgfast ms", "rival ms", "ratio", "of peak", "fastest rival")]
    for result in results:
        share = f"{result.operations / result.seconds / peak:.0%}" if result.operations else ""
        times = (f"{1e3 * seconds:.3f}" for seconds in (result.seconds, result.rivals[result.best_rival]))
        rows.append((result.name, *times, f"{result.ratio:.2f}x", share, result.best_rival))
    width = max(len(row[0]) for row in rows)
    yield (
        f"threads: {torch.get_num_threads()}; vtgfast on {instruction_set()}; torch {torch.__version__} on "
        f"{torch.backends.cpu.get_cpu_capability()}; multiply-add peak {peak / 1e9:.0f} GFLOP/s"
    )
    for name, *figures, rival in rows:
        yield f"{name:<{width}}{''.join(f'{figure:>12}' for figure in figures)}  {rival}"
