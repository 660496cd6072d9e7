"""Builds `vtgfast._C` through CMake and ninja. With no C++ compiler, the package installs without it."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


def missing_prerequisite() -> str | None:
    if sys.platform == "win32":
        return "the kernels need GCC or Clang on Linux or macOS"
    compilers = shlex.split(os.environ.get("CXX", ""))[:1] or ["c++", "g++", "clang++"]
    if not any(shutil.which(compiler) for compiler in compilers):
        return f"no C++ compiler was found (tried {', '.join(compilers)})"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers are not installed"
    return None


def find_tool(name: str) -> str:
    # A virtual environment need not be activated, so look beside its Python too.
    folders = [os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")]
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return found
    raise RuntimeError(f"building vtgfast needs {name}: pip install cmake ninja pybind11")


class CMakeBuild(build_ext):
    def run(self) -> None:
        if reason := missing_prerequisite():
            self.warn(f"{reason}, so vtgfast will run on its slower PyTorch references")
        else:
            super().run()

    def build_extension(self, extension: Extension) -> None:
        import pybind11

        # Kept between builds, so that only what changed is compiled again.
        folder = ROOT / "build" / f"cmake-{sysconfig.get_config_var('SOABI')}"
        cmake = find_tool("cmake")
        configure = [
            cmake,
            f"-S{ROOT}",
            f"-B{folder}",
            "-GNinja",
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_MAKE_PROGRAM={find_tool('ninja')}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        if subprocess.run(configure).returncode:
            # The cache may come from another path or compiler.
            subprocess.run([*configure, "--fresh"], check=True)
        subprocess.run([cmake, "--build", folder], check=True)

        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        self.copy_file(folder / "_C.so", target)

    def copy_file(self, source, target, *args, **kwargs):
        """Replace by renaming, so that no running process sees half a library."""
        partial = f"{target}.{os.getpid()}.so"
        shutil.copy(source, partial)
        os.replace(partial, target)
        return target, True


setup(
    packages=[*find_packages(include=["vtgfast", "vtgfast.*"]), "vtgfast.kernels"],
    package_dir={"vtgfast.kernels": "kernels"},
    package_data={"": ["py.typed", "*.toml", "*.pyi"]},
    ext_modules=[Extension("vtgfast._C", sources=[], optional=True)],
    cmdclass={"build_ext": CMakeBuild},
)
