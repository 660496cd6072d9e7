"""Follows a page as a reader would: block after block, in one folder, on stand-ins and for one epoch."""

import contextlib
import glob
import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

from tests.docs import not_run
from tests.docs.pages import blocks, blocks_under, commands_of
from tests.docs.stand_ins import provide
from vtgfast.cli import main
from vtgfast.data import read_queries
from vtgfast.training import load_recipe, recipe_names
from vtgfast.video.encoders import DEFAULT_ENCODER

_OURS = re.compile(r"(vtgfast|python -m (vtgfast|vtgfast\.train|timeit)|cd|cp|mv)( |$)")


def can_run(command):
    return bool(_OURS.match(str(command)))


def follow(page, folder, heading=None):
    """Run every example of `page`, or of one section, that can run here. Returns how many there were."""
    names, count = {"__name__": "example"}, 0
    with _inside(folder):
        for block in blocks_under(page, heading) if heading else blocks(page):
            if block.language in _READERS:
                _READERS[block.language](block)
                count += 1
            elif block.language == "python" and not not_run.reason_for_python(block):
                _provide_for_code(block.text)
                exec(block.compiled(), names)
                count += 1
            written = set()
            for command in commands_of(block):
                if not not_run.excuse_for(command):
                    assert can_run(command), f"{block}: {command}: {not_run.ADVICE}"
                    assert _run(command, written) == 0, f"{block}: {command}"
                    count += 1
    return count


@contextlib.contextmanager
def _inside(folder):
    places = {name: str(folder / name.lower()) for name in ("HOME", "VTGFAST_DATA", "VTGFAST_CACHE")}
    previous = Path.cwd()
    with mock.patch.dict(os.environ, places, HF_HUB_OFFLINE="1"):
        os.chdir(folder)
        try:
            yield
        finally:
            os.chdir(previous)


def _run(command, written):
    """The exit status. `written` has what this block's earlier commands wrote, which needs no stand-in."""
    assert not any(word.startswith(("/", "../")) for word in command.words), f"{command}: use relative paths"
    words = [os.path.expanduser(os.path.expandvars(word)) for word in command.words]
    if words[0] == "cd":
        os.makedirs(words[1], exist_ok=True)
        os.chdir(words[1])
        return 0
    if words[0] in ("cp", "mv"):
        provide(words[-2])
        return subprocess.run(words).returncode

    module, arguments = (words[2], words[3:]) if words[0] == "python" else (None, words[1:])
    if module == "timeit":
        _provide_for_code(" ".join(words).replace('"', " "))
    else:
        action = "train" if module == "vtgfast.train" else arguments[0]
        _provide_for_command(action, arguments, written)
        arguments = [found for word in arguments for found in sorted(glob.glob(word)) or [word]]
        arguments = _cut_down(action, arguments)
    with mock.patch.dict(os.environ, command.variables), mock.patch.object(sys, "argv", ["", *arguments]):
        try:
            if module is None:
                return main(arguments)
            runpy.run_module(module, run_name="__main__")
        except SystemExit as stop:
            return stop.code or 0
    return 0


def _provide_for_command(action, arguments, written):
    recipes = set(arguments) & set(recipe_names())
    protocol = load_recipe(min(recipes)).protocol if recipes else "standard"
    if "--out" in arguments and "--resume" not in arguments:
        written.add(arguments[arguments.index("--out") + 1])
    if action in ("find", "extract"):
        provide(DEFAULT_ENCODER)
    for word in arguments:
        if word not in written and word not in recipes:
            provide(word.removesuffix("/*"), protocol)


def _provide_for_code(text):
    if "vtgfast.video" in text:
        provide(DEFAULT_ENCODER)
    for keyword, name in re.findall(r"""(\w+=)?["']([\w./-]+)["']""", text):
        if keyword != "out=" and name not in recipe_names():
            provide(name)


def _cut_down(action, arguments):
    """A resumed run gets a second epoch, where the page asks for more than it had."""
    if "--resume" in arguments:
        return [re.sub(r"^epochs=\d+$", "epochs=2", word) for word in arguments]
    settings = {"train": ["epochs=1"], "profile": ["batch_size=2"]}.get(action, [])
    if settings and "--train" not in arguments:
        settings.append("synthetic.videos=5")
    return [*arguments, *(word for setting in settings for word in ("--set", setting))]


def _train_recipe(block):
    (path := Path(f"line{block.line}.toml")).write_text(block.text, encoding="utf-8")
    small = ["--set", "synthetic.feature_size=16", "--set", "synthetic.word_size=16"]
    assert main(_cut_down("train", ["train", str(path), *small])) == 0, block


def _read_labels(block):
    (path := Path(f"line{block.line}.csv")).write_text(block.text, encoding="utf-8")
    assert read_queries(path), block


_READERS = {"toml": _train_recipe, "csv": _read_labels, "json": lambda block: json.loads(block.text)}
