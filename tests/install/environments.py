"""Copies of the source, and new virtual environments to install them in."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
BINARY = f"_C{sysconfig.get_config_var('EXT_SUFFIX')}"
# What would let the checkout, or the settings of whoever runs the tests, into a build or a run.
_LEAKS = ("PYTHON", "PYTEST_", "VTGFAST_", "TRITON_", "GIT_", "CMAKE_ARGS")


def run(*command, cwd, check=True, **variables):
    """Keywords in capitals are environment variables. The CUDA back end is left out unless they ask."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_LEAKS)}
    environment = inherited | {"VTGFAST_CUDA_ARCHS": "none"} | {k: str(v) for k, v in variables.items()}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert not (check and done.returncode), f"{command}\n{done.stdout[-6000:]}\n{done.stderr[-6000:]}"
    return done


def source_files():
    """Those that a commit of the working tree would hold."""
    listing = ("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    if not shutil.which("git") or not (ROOT / ".git").exists():
        pytest.skip("needs git, and a clone")
    return [name for name in run(*listing, cwd=ROOT).stdout.split("\0") if (ROOT / name).is_file()]


def copy_source(folder, only=("",)):
    for name in source_files():
        if name.startswith(only):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    return folder


def litter(source):
    """Leave in `source` what earlier builds and runs would."""
    version = sys.implementation.cache_tag
    built = [f"build/{name}/vtgfast" for name in ("lib", f"lib.{sysconfig.get_platform()}-{version}")]
    names = [f"{folder}/{name}" for folder in built for name in (BINARY, "deleted.py")]
    names += [f"vtgfast/{BINARY}", "vtgfast/build_note.txt", "csrc/cpu/gemm.o", "runs/a/recipe.toml"]
    for name in names:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text("stale")
    return source


def build_wheel(source, folder, *options, **variables):
    command = (sys.executable, "-I", "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", *options)
    run(*command, "--wheel-dir", folder, source, cwd=folder, **variables)
    (wheel,) = folder.glob("*.whl")
    return wheel


class Environment:
    """A new virtual environment, whose commands run in an empty folder."""

    def __init__(self, folder):
        self.prefix, self.cwd = folder / "venv", folder / "work"
        self.cwd.mkdir(parents=True)
        venv.create(self.prefix, symlinks=True)
        self.executable = self.prefix / "bin" / "python"
        self.packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": str(self.prefix)}))

    def python(self, *arguments, **options):
        return run(self.executable, *arguments, cwd=self.cwd, **options)

    def pip(self, *arguments, **options):
        command = (sys.executable, "-I", "-m", "pip", "--python", self.executable)
        return run(*command, *arguments, cwd=self.cwd, **options)

    def borrow(self, *requirements):
        """Link to these packages of the running environment, and what they require, to save downloads."""
        for requirement in map(Requirement, requirements):
            package = importlib.metadata.distribution(requirement.name)
            for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                if not name.endswith(".pth") and not (self.packages / name).exists():
                    (self.packages / name).symlink_to(package.locate_file(name))
            self.borrow(*_needed(package, requirement.extras))

    def install(self, target, **variables):
        """Install vtgfast, beside only the packages that it declares."""
        # pip must not resolve: it could change the borrowed packages through their links.
        self.pip("install", "--no-deps", "--no-cache-dir", target, **variables)
        (package,) = importlib.metadata.distributions(name="vtgfast", path=[str(self.packages)])
        self.borrow(*_needed(package))

    def train(self, *launcher):
        """A short run of the demo. Returns the back ends that the run records, and what it warned of."""
        settings = ("epochs=2", "synthetic.videos=24", "model.hidden_size=8", "model.blocks=1")
        command = [self.executable, "-m", "vtgfast.train", "--device", "cpu", "--json"]
        done = run(*launcher, *command, *(f"--set={setting}" for setting in settings), cwd=self.cwd)
        folder = self.cwd / json.loads(done.stdout)["run"]
        assert (folder / "best.safetensors").exists()
        return set(json.loads((folder / "run.json").read_text())["backends"].values()), done.stderr


def _needed(package, extras=()):
    def applies(marker):
        return marker is None or any(marker.evaluate({"extra": extra}) for extra in ("", *extras))

    return [line for line in package.requires or () if applies(Requirement(line).marker)]
