"""Install PyTorch, taking a CPU build where there is no GPU: the default one brings gigabytes of CUDA."""

import importlib.util
import re
import shutil
import subprocess
import sys

PIP = [sys.executable, "-m", "pip"]
OLDEST = (2, 11)
REQUIREMENT = f"torch>={OLDEST[0]}.{OLDEST[1]}"
CPU_INDEX = "https://download.pytorch.org/whl/cpu"


def has_gpu() -> bool:
    return bool(shutil.which("nvidia-smi")) and not subprocess.run(["nvidia-smi", "-L"]).returncode


def offered_cpu_build() -> str | None:
    """The newest CPU build on the indexes that pip is set up with."""
    listing = subprocess.run([*PIP, "index", "versions", "torch"], capture_output=True, text=True).stdout
    for build in re.finditer(r"\b(\d+)\.(\d+)\.\d+\+cpu\b", listing):
        if (int(build[1]), int(build[2])) >= OLDEST:
            return build[0]
    return None


def choices() -> list[list[str]]:
    if sys.platform != "linux" or has_gpu():
        return [[REQUIREMENT]]
    build = offered_cpu_build()
    cpu = [f"torch=={build}"] if build else [REQUIREMENT, "--index-url", CPU_INDEX, "--retries", "1"]
    return [cpu, [REQUIREMENT]]


def main() -> int:
    if importlib.util.find_spec("torch"):
        return 0
    for arguments in choices():
        print("Installing", *arguments, flush=True)
        if not subprocess.run([*PIP, "install", "--quiet", *arguments]).returncode:
            return 0
    return 1


if __name__ == "__main__":
    sys.exit(main())
