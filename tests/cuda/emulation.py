"""Builds the CUDA back end against the shim, and runs `cases.py` on it under a sanitizer."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
CSRC = ROOT / "csrc"
OPS = ("span_argmax", "word_gate", "codebook_assign", "soft_assign", "conv_pyramid")

SANITIZERS = {
    "address": ("libasan.so", ["-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all"]),
    "thread": ("libtsan.so", ["-fsanitize=thread"]),
}
# A grid of three blocks makes every kernel stride, as it does past the real cap.
_FLAGS = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-DVTGFAST_MOST_BLOCKS=3"]
_OPTIONS = {
    "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0:symbolize=0",
    "TSAN_OPTIONS": "halt_on_error=1:ignore_noninstrumented_modules=1:symbolize=0",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
}


def _compiler(*arguments):
    done = subprocess.run(["g++", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def _preload(sanitizer):
    # Python is not linked to libstdc++, which the sanitizer must find as it starts.
    return [_compiler(f"-print-file-name={name}") for name in (SANITIZERS[sanitizer][0], "libstdc++.so")]


def _python(sanitizer, *arguments):
    # Older thread sanitizers cannot place their memory among randomised addresses.
    fixed = ["setarch", platform.machine(), "-R"]
    usable = shutil.which("setarch") and subprocess.run([*fixed, "true"], capture_output=True).returncode == 0
    libraries = ":".join(_preload(sanitizer))
    command = [
        *(fixed if usable else []),
        "env",
        f"LD_PRELOAD={libraries}",
        sys.executable,
        *map(str, arguments),
    ]
    return subprocess.run(
        command,
        cwd=ROOT,
        env=os.environ | _OPTIONS,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def why_unavailable(sanitizer):
    if sys.platform != "linux" or not shutil.which("g++"):
        return "needs g++ on Linux"
    if int(_compiler("-dumpversion").split(".")[0]) < (12 if platform.machine() == "x86_64" else 13):
        return "needs a g++ with _Float16"
    if not all(Path(library).is_absolute() for library in _preload(sanitizer)):
        return f"needs g++'s {sanitizer} sanitizer"
    if _python(sanitizer, "-c", "pass").returncode:
        return f"the {sanitizer} sanitizer cannot start on this system"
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
    _compiler(*_FLAGS, *headers, "-DVTGFAST_CUDA_ON_HOST", "-c", *joined, "-o", bindings)
    _compiler(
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
    _compiler(*_FLAGS, *SANITIZERS[sanitizer][1], f"-I{HERE / 'shim'}", f"-I{csrc}", *source, "-o", target)
    return target


def build_with_fault(folder, sanitizer, op, right, wrong):
    """`build_op`, with the one occurrence of `right` in the op's kernels replaced."""
    csrc = folder / "csrc"
    shutil.copytree(CSRC / "cuda", csrc / "cuda")
    header = csrc / f"cuda/{op}.cuh"
    source = header.read_text()
    assert source.count(right) == 1, f"{header.name} no longer has one {right!r}"
    header.write_text(source.replace(right, wrong))
    return build_op(folder, sanitizer, op, csrc)


def link(folder, sanitizer, objects):
    _compiler("-shared", *SANITIZERS[sanitizer][1], *objects, "-o", folder / "_C.so")
    return folder / "_C.so"


def run(sanitizer, jobs, level):
    """The output of each (module, op) job. They share a process, since PyTorch is slow to load in one."""
    done = _python(sanitizer, "-u", "-m", "tests.cuda.cases", level, *(part for job in jobs for part in job))
    preamble, *logs = done.stdout.split("== job\n")
    assert logs, preamble
    return logs + ["not run: an earlier job ended the process"] * (len(jobs) - len(logs))
