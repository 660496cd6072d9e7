"""Starting Python so that it can load a module built with one of GCC's sanitizers."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support import processes

_RUNTIMES = {"address": "libasan.so", "thread": "libtsan.so"}


def gcc(*arguments):
    done = subprocess.run(["g++", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def _preload(sanitizer):
    # Python is not linked to libstdc++, which the sanitizer must find as it starts.
    return [gcc(f"-print-file-name={name}") for name in (_RUNTIMES[sanitizer], "libstdc++.so")]


def python(sanitizer, *arguments, environment=None, seconds=3600):
    # Older sanitizers cannot place their memory among randomised addresses.
    fixed = ["setarch", platform.machine(), "-R"]
    usable = shutil.which("setarch") and subprocess.run([*fixed, "true"], capture_output=True).returncode == 0
    preloading = ["env", f"LD_PRELOAD={':'.join(_preload(sanitizer))}"]
    command = [*(fixed if usable else []), *preloading, sys.executable, *arguments]
    return processes.run(command, seconds, environment)


def why_unavailable(sanitizer):
    if sys.platform != "linux" or not shutil.which("g++"):
        return "needs g++ on Linux"
    if not all(Path(library).is_absolute() for library in _preload(sanitizer)):
        return f"needs g++'s {sanitizer} sanitizer"
    if python(sanitizer, "-c", "pass", environment={"ASAN_OPTIONS": "detect_leaks=0"}).returncode:
        return f"the {sanitizer} sanitizer cannot start on this system"
    return None


def plant(file, right, wrong):
    """Replace the one occurrence of `right` in a copy of a source file."""
    source = file.read_text()
    assert source.count(right) == 1, f"{file.name} no longer has one {right!r}"
    file.write_text(source.replace(right, wrong))
