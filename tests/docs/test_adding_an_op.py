"""Follows docs/adding-an-op.md in a copy of the source."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.docs.pages import ROOT, blocks, commands_of

BLOCKS = list(blocks(ROOT / "docs/adding-an-op.md"))


@pytest.fixture
def copy(tmp_path):
    for name in ("vtgfast", "csrc", "kernels", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    for name in ("setup.py", "pyproject.toml", "CMakeLists.txt", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    for block in BLOCKS:
        if block.language == "diff":
            for name, hunks in re.findall(r"(?ms)^\+\+\+ (\S+)\n(.*?)(?=^\+\+\+ |\Z)", block.text):
                patch(tmp_path / name, hunks.split("@@\n"))
        elif block.language != "sh":
            first, _, source = block.text.partition("\n")
            (tmp_path / first.split()[1]).write_text(source, encoding="utf-8")
    return tmp_path


def patch(path, hunks):
    text = path.read_text(encoding="utf-8")
    for lines in (hunk.splitlines(keepends=True) for hunk in hunks):
        before = "".join(line[1:] for line in lines if not line.startswith("+"))
        assert text.count(before) == 1, f"{path.name} has {text.count(before)} places like {before!r}"
        text = text.replace(before, "".join(line[1:] for line in lines))
    path.write_text(text, encoding="utf-8")


def python(folder, arguments):
    environment = os.environ | {"VTGFAST_CUDA_ARCHS": "none", "CMAKE_BUILD_PARALLEL_LEVEL": "1"}
    environment["CMAKE_ARGS"] = "-DCMAKE_CXX_FLAGS_RELEASE=-O0"  # only to compile sooner
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-3000:]
    return done.stdout


def test_the_diffs_fit_and_the_op_runs_on_its_reference(copy):
    script = """if True:
        import torch, vtgfast, vtgfast.ops.cpu.swish, tests.ops.test_swish
        x = torch.randn(2, 3, 4)
        with vtgfast.use_backend("reference"):
            torch.testing.assert_close(vtgfast.swish(x), torch.nn.functional.silu(x))
    """
    python(copy, ["-c", script])


@pytest.mark.full
def test_the_kernel_builds_and_passes_the_contract(copy):
    *_, report = (python(copy, command.words[1:]) for block in BLOCKS for command in commands_of(block))
    assert int(re.search(r"(\d+) passed", report)[1]) > 50
