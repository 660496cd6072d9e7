import os
import sys

import pytest
from filelock import FileLock

from tests.install.environments import Environment, build_wheel, copy_source, litter, run


def _once(tmp_path_factory, name, pattern, build):
    """The file that `build(folder)` makes, shared by all of xdist's workers."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / name
    with FileLock(f"{folder}.lock"):
        if not list(folder.glob(pattern)):
            folder.mkdir(exist_ok=True)
            build(folder)
    (built,) = folder.glob(pattern)
    return built


@pytest.fixture(scope="session")
def sdist(tmp_path_factory):
    def build(folder):
        script = "import sys; from setuptools import build_meta; build_meta.build_sdist(sys.argv[1])"
        run(sys.executable, "-I", "-c", script, folder, cwd=litter(copy_source(folder / "source")))

    return _once(tmp_path_factory, "sdist", "*.tar.gz", build)


@pytest.fixture(scope="session")
def wheel(request, tmp_path_factory, sdist):
    """Built from the sdist, under pip's isolation. Without `--full`, it has only the baseline kernels."""

    def build(folder):
        settings = folder / "settings.cmake"
        settings.write_text(
            "" if request.config.getoption("--full") else "set(CMAKE_SYSTEM_PROCESSOR generic)"
        )
        build_wheel(sdist, folder, CMAKE_ARGS=f"-DCMAKE_PROJECT_INCLUDE={settings}")

    return _once(tmp_path_factory, "wheel", "*.whl", build)


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path)
