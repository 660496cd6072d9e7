"""The examples that the docs' tests do not run, why, and what is checked in place of running them."""

import argparse
import glob
import importlib
import importlib.util
import re
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest

from tests.docs.pages import ROOT
from vtgfast.cli import main
from vtgfast.training import recipe_names

ADVICE = "teach tests/docs/running.py to run this, or list it with a reason in tests/docs/not_run.py"
_PARSING = ("parse_args", "parse_intermixed_args")

# By page, and by a piece of the block's text. They are still compiled.
PYTHON = {
    ("backends.md", 'use_backend("cuda")'): "needs a GPU",
    ("ops.md", "CUDAGraph"): "needs a GPU; tests/gpu/test_own_step.py runs it on one",
    ("adding-an-op.md", "swish"): "is part of a new op, which test_adding_an_op.py builds",
}


class Excuse(NamedTuple):
    pattern: str  # for the start of the command
    reason: str
    check: Callable[[list], None] | None  # None where the command names nothing of ours


def reason_for_python(block):
    return next(
        (why for (page, text), why in PYTHON.items() if page == block.page.name and text in block.text), None
    )


def excuse_for(command):
    return next((excuse for excuse in COMMANDS if re.match(excuse.pattern, str(command))), None)


def _parsed(program):
    """The arguments that `program` parses. It gets no further."""

    class Parsed(BaseException):
        pass

    def stopping(parse):
        def stop(*arguments):
            raise Parsed(parse(*arguments))

        return stop

    methods = {name: stopping(getattr(argparse.ArgumentParser, name)) for name in _PARSING}
    with mock.patch.multiple(argparse.ArgumentParser, **methods), pytest.raises(Parsed) as stopped:
        program()
    return stopped.value.args[0]


def parse_vtgfast(words):
    """From where the command names vtgfast, which may be after a launcher and its options."""
    first = next((at for at, word in enumerate(words) if word in ("vtgfast", "vtgfast.train")), None)
    assert first is not None, "the command does not start vtgfast"
    arguments = words[first].split(".")[1:] + words[first + 1 :]
    if not {"--help", "--version"} & set(arguments):
        recipe = getattr(_parsed(lambda: main(arguments)), "recipe", None)
        assert recipe is None or recipe.endswith(".toml") or recipe in recipe_names(), f"no recipe {recipe}"


def _parse_script(words):
    found = importlib.util.find_spec(words[2])
    assert found, f"no module {words[2]}"
    # Only a script that is sure to be stopped is started.
    if not any(f".{name}(" in Path(found.origin).read_text(encoding="utf-8") for name in _PARSING):
        importlib.import_module(words[2])
        return
    with mock.patch.object(sys, "argv", words[2:]):
        _parsed(lambda: runpy.run_path(found.origin, run_name="__main__"))


def _find_module(words):
    assert importlib.util.find_spec(words[2]), f"no module {words[2]}"


def _find_targets(words):
    targets = re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text(encoding="utf-8"))
    assert {word for word in words[1:] if "=" not in word} <= set(targets)


def _find_paths(words):
    for path in (word for word in words if re.match(r"tests|benchmarks|scripts/|setup\.py", word)):
        assert "swish" in path or glob.glob(str(ROOT / path.partition("::")[0])), f"no file {path}"


def _find_extras(words):
    table = (ROOT / "pyproject.toml").read_text(encoding="utf-8").partition("optional-dependencies]")[2]
    offered = re.findall(r"(?m)^(\w+) = \[", table.partition("\n[")[0])
    for asked in re.findall(r"\[([\w,]+)\]", " ".join(words)):
        assert set(asked.split(",")) <= set(offered), f"no extra {asked}"


COMMANDS = [
    Excuse(r"(vtgfast|python -m vtgfast).* --device cuda", "needs a GPU", parse_vtgfast),
    Excuse(r"(nsys profile|ncu) ", "needs Nsight and a GPU", parse_vtgfast),
    Excuse(r"nsys stats ", "needs Nsight's trace", None),
    Excuse(
        r"torchrun ", "starts several processes; the tests of distributed training do that", parse_vtgfast
    ),
    Excuse(r"python -m benchmarks\.", "times things, or needs a GPU or a whole data set", _parse_script),
    Excuse(r"python -m tests\.kernels\.offline ", "tests/kernels runs it", _find_module),
    Excuse(r"(python -m )?pytest\b", "is the tests themselves", _find_paths),
    Excuse(r"python (setup\.py|scripts/)", "builds or downloads", _find_paths),
    Excuse(r"make ", "installs packages", _find_targets),
    Excuse(r"(python -m )?pip ", "downloads and builds", _find_extras),
    Excuse(r"tensorboard ", "starts a server", None),
]
