"""Builds the C++ with the address and undefined-behaviour sanitizers, and runs tests on that build.

The sources are copied, so the checkout and its binary are left alone.
"""

import importlib.util
import json
import os
import shutil
import sys
import sysconfig

from tests.support import processes, sanitizers

_FLAGS = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS"
_OPTIONS = {
    # Fresh memory is filled with NaN, so that a result which depends on it is wrong.
    "ASAN_OPTIONS": "detect_leaks=0:malloc_fill_byte=255:max_malloc_fill_size=16777216:malloc_context_size=0",
    "UBSAN_OPTIONS": "print_stacktrace=1",
}
# With no x86 sets, and pybind11 compiled once and not optimised.
_QUICK = """
set(CMAKE_SYSTEM_PROCESSOR generic)
cmake_language(DEFER CALL set_target_properties _C PROPERTIES UNITY_BUILD ON)
cmake_language(DEFER CALL target_compile_options _C PRIVATE -O0)
"""
_NEXT_JOB = "== job\n"


class Build:
    def __init__(self, folder, thorough):
        """A `thorough` build is optimised and has every instruction set; a quick one only the baseline."""
        import pybind11

        self.source, self.binary = folder / "source", folder / "build"
        shutil.copytree(processes.ROOT / "csrc", self.source / "csrc")
        shutil.copy(processes.ROOT / "CMakeLists.txt", self.source)
        settings = folder / "settings.cmake"
        settings.write_text("" if thorough else _QUICK)
        _cmake(
            *(f"-S{self.source}", f"-B{self.binary}", "-GNinja", f"-DCMAKE_MAKE_PROGRAM={_tool('ninja')}"),
            *(f"-DPython_EXECUTABLE={sys.executable}", f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"),
            *(
                "-DCMAKE_CXX_COMPILER=g++",
                "-DVTGFAST_EMULATE_AVX512=ON",
                f"-DCMAKE_PROJECT_INCLUDE={settings}",
            ),
            f"-DCMAKE_CXX_FLAGS={_FLAGS} {'-O1 -g1' if thorough else '-O0'}",
        )

    def module(self, name):
        """Compile what has changed, and keep the result under `name`."""
        _cmake("--build", self.binary, "--parallel", "1")
        return shutil.copy(self.binary / "_C.so", self.binary / f"{name}.so")


def _tool(name):
    return shutil.which(name, path=os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]))


def _cmake(*arguments):
    done = processes.run([_tool("cmake"), *arguments], 3600, {"VTGFAST_CUDA_ARCHS": "none"})
    assert done.returncode == 0, done.stdout


def run(jobs):
    """The output of each job, which is a module and pytest's arguments. It ends with the exit status."""
    done = sanitizers.python(
        "address", "-u", "-m", __name__, json.dumps(jobs, default=str), environment=_OPTIONS
    )
    _, *logs = done.stdout.split(_NEXT_JOB)
    assert len(logs) == len(jobs), done.stdout
    return [log.strip() for log in logs]


def _run_job(path, arguments):
    import pytest

    spec = importlib.util.spec_from_file_location("vtgfast._C", path)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    from vtgfast.ops import native

    assert native.module().__file__ == path
    # A sanitizer ends the process, which would lose a report that pytest had captured.
    return pytest.main(["-q", "--capture=sys", "-p", "no:cacheprovider", *arguments])


def _main(jobs):
    # Slow to load under a sanitizer, so each job is forked from here.
    for name in ("torch", "hypothesis", "pytest"):
        importlib.import_module(name)
    for job in jobs:
        print(end=_NEXT_JOB)
        if (child := os.fork()) == 0:
            os._exit(_run_job(*job))
        print("\nexit status", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


if __name__ == "__main__":
    _main(json.loads(sys.argv[1]))
