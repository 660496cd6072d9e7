"""Timing, graph capture and profiling on a GPU, and a stand-in that walks the same steps on the CPU."""

import collections
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

Call = Callable[[], Any]

_PROFILED_CALLS = 3
_CALLS_IN_A_ROW = 4  # as in a training loop; a lone call mostly measures threads waking up


class Gpu:
    name = "cuda"

    def __init__(self) -> None:
        # The default stream cannot be captured, and autograd remembers streams: do everything on one other.
        self._stream = torch.cuda.Stream()
        torch.cuda.set_stream(self._stream)
        self._start, self._end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._eviction: torch.Tensor | None = None

    def wait(self) -> None:
        """Also raises if a kernel has faulted."""
        torch.cuda.synchronize()

    def release(self) -> None:
        self._eviction = None
        torch.cuda.empty_cache()

    def capture(self, call: Call) -> Call:
        """A call that replays `call` as a CUDA graph and returns its results."""
        call()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream):
            results = call()

        def replay() -> Any:
            graph.replay()
            return results

        return replay

    def microseconds(self, call: Call, from_idle: bool) -> float:
        """After clearing L2, one replay; or from an idle GPU the mean of a few calls, launches included."""
        if self._eviction is None:
            self._eviction = torch.empty(64 << 20, dtype=torch.int32, device="cuda")
        self._eviction.zero_()
        calls = _CALLS_IN_A_ROW if from_idle else 1
        if from_idle:
            self.wait()
        self._start.record(self._stream)
        for _ in range(calls):
            call()
        self._end.record(self._stream)
        self._end.synchronize()
        return self._start.elapsed_time(self._end) * 1e3 / calls

    def peak_bytes(self, call: Call) -> int:
        """Beyond the inputs."""
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before

    def kernels(self, call: Call) -> list[dict[str, Any]]:
        return _profile(self, call, ProfilerActivity.CUDA, torch.autograd.DeviceType.CUDA)

    def describe(self) -> dict[str, Any]:
        """The card, and its measured ceilings."""
        source = torch.randn(1 << 27, device="cuda")
        target = torch.empty_like(source)
        a, b = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.float16)
        copy, product = (
            statistics.median(self.microseconds(call, from_idle=False) for _ in range(11))
            for call in (lambda: target.copy_(source), lambda: a @ b)
        )
        return {
            "gpu": torch.cuda.get_device_name(),
            "copy_gb_per_s": 2 * source.nbytes / copy / 1e3,
            "fp16_tflop_per_s": 2 * 8192**3 / product / 1e6,
        }


class Rehearsal:
    """Its figures only exercise the code that reads them, and are never reported."""

    name = "cpu"

    def wait(self) -> None:
        pass

    def release(self) -> None:
        pass

    def capture(self, call: Call) -> Call:
        return call

    def microseconds(self, call: Call, from_idle: bool) -> float:
        start = time.perf_counter()
        call()
        return (time.perf_counter() - start) * 1e6

    def peak_bytes(self, call: Call) -> int:
        return 0

    def kernels(self, call: Call) -> list[dict[str, Any]]:
        return _profile(self, call, ProfilerActivity.CPU, torch.autograd.DeviceType.CPU)

    def describe(self) -> dict[str, Any]:
        return {}


def _profile(device: Gpu | Rehearsal, call: Call, activity: ProfilerActivity, kind: Any) -> list[Any]:
    """Each kernel's launches and microseconds in one call, longest first."""
    with profile(activities=[activity]) as trace:
        for _ in range(_PROFILED_CALLS):
            call()
        device.wait()
    times = collections.defaultdict(list)
    for event in trace.events():
        if event.device_type == kind:
            times[event.name].append(event.time_range.elapsed_us())
    kernels = [
        {"name": name, "launches": len(each) / _PROFILED_CALLS, "us": sum(each) / _PROFILED_CALLS}
        for name, each in times.items()
    ]
    return sorted(kernels, key=lambda kernel: -kernel["us"])
