"""Builds the CUDA back end against the shim, and runs `cases.py` on it under a sanitizer."""

import platform
import shutil
import sysconfig
from pathlib import Path

import pybind11

from tests.support import sanitizers
from tests.support.sanitizers import gcc

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
OPS = ("span_argmax", "word_gate", "codebook_assign", "soft_assign", "conv_pyramid")

SANITIZERS = {
    "address": ["-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all"],
    "thread": ["-fsanitize=thread"],
}
# A grid of three blocks makes every kernel stride, as it does past the real cap.
_FLAGS = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-DVTGFAST_MOST_BLOCKS=3"]
_OPTIONS = {
    "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0:symbolize=0",
    "TSAN_OPTIONS": "halt_on_error=1:ignore_noninstrumented_modules=1:symbolize=0",
}


def why_unavailable(sanitizer):
    if reason := sanitizers.why_unavailable(sanitizer):
        return reason
    if int(gcc("-dumpversion").split(".")[0]) < (12 if platform.machine() == "x86_64" else 13):
        return "needs a g++ with _Float16"
    return None


def build_host(folder):
    """The objects that need no sanitizer: the bindings and the scheduler."""
    bindings, threads = folder / "bindings.o", folder / "threads.o"
    headers = [f"-I{path}" for path in (CSRC, pybind11.get_include(), sysconfig.get_path("include"))]
    joined = [
        "-include",
        CSRC / "bindings/cuda.cpp",
        HERE / "module.cpp",
    ]  # pybind11 is slow to compile twice
    gcc(*_FLAGS, *headers, "-DVTGFAST_CUDA_ON_HOST", "-c", *joined, "-o", bindings)
    gcc(
        *_FLAGS,
        "-O1",
        "-fcf-protection=none",
        f"-I{HERE / 'shim'}",
        "-c",
        HERE / "shim/threads.cpp",
        "-o",
        threads,
    )
    return [bindings, threads]


def build_op(folder, sanitizer, op, csrc=CSRC):
    target = folder / f"{op}.o"
    source = ["-x", "c++", "-c", csrc / f"cuda/{op}.cu"]
    gcc(*_FLAGS, *SANITIZERS[sanitizer], f"-I{HERE / 'shim'}", f"-I{csrc}", *source, "-o", target)
    return target


def build_with_fault(folder, sanitizer, op, right, wrong):
    """`build_op`, with the one occurrence of `right` in the op's kernels replaced."""
    csrc = folder / "csrc"
    shutil.copytree(CSRC / "cuda", csrc / "cuda")
    sanitizers.plant(csrc / f"cuda/{op}.cuh", right, wrong)
    return build_op(folder, sanitizer, op, csrc)


def link(folder, sanitizer, objects):
    gcc("-shared", *SANITIZERS[sanitizer], *objects, "-o", folder / "_C.so")
    return folder / "_C.so"


def run(sanitizer, jobs, level):
    """The output of each (module, op) job. They share a process, since PyTorch is slow to load in one."""
    arguments = ["-u", "-m", "tests.cuda.cases", level, *(part for job in jobs for part in job)]
    done = sanitizers.python(sanitizer, *arguments, environment=_OPTIONS)
    preamble, *logs = done.stdout.split("== job\n")
    assert logs, preamble
    return logs + ["not run: an earlier job ended the process"] * (len(jobs) - len(logs))
