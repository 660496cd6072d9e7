"""Every example in the README and under docs/ runs, or is listed in not_run.py with the reason."""

import importlib
import re

import pytest

from tests.docs import not_run
from tests.docs.pages import PAGES, ROOT, blocks, commands, commands_of, prose
from tests.docs.running import can_run, follow

QUICK = ("README.md", "ops.md", "patching.md", "data.md", "backends.md")
QUICK_SECTIONS = {"evaluating.md": "## Metrics", "performance.md": "### Scoring"}  # of pages that are slow
RUN = ("python", "sh", "console", "toml", "csv", "json")
SHOWN = ("text", "cpp", "diff")  # output; and the parts of a new op, which test_adding_an_op.py builds


def check_without_running(page):
    for block in blocks(page):
        assert block.language in RUN + SHOWN, f"{block}: mark the block as one of {RUN + SHOWN}"
        if block.language == "python":
            block.compiled()
        for command in commands_of(block):
            excuse = not_run.excuse_for(command)
            assert excuse or can_run(command), f"{block}: {command}: {not_run.ADVICE}"
            if excuse and excuse.check:
                excuse.check(command.words)
            elif not excuse and {"vtgfast", "vtgfast.train"} & set(command.words[:3]):
                not_run.parse_vtgfast(command.words)
    # In running text, vtgfast's own commands are often mere names, or have placeholders.
    for text in prose(page).split("`")[1::2]:
        if re.match(r"make |pip |pytest |python -m benchmarks\.|torchrun .*vtgfast", text):
            for command in commands(text.replace("\n", " ")):
                if "..." not in text and (excuse := not_run.excuse_for(command)):
                    excuse.check(command.words)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_example_parses_and_is_run_or_excused(page):
    check_without_running(page)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[] if page.name in QUICK else pytest.mark.full)
        for page in PAGES
    ],
)
def test_the_examples_run(page, tmp_path):
    ran = follow(page, tmp_path)
    assert ran or page.name not in QUICK


@pytest.mark.parametrize("name", QUICK_SECTIONS)
def test_the_quick_section_of_a_slow_page_runs(name, tmp_path):
    assert follow(ROOT / "docs" / name, tmp_path, QUICK_SECTIONS[name])


@pytest.mark.parametrize("path", sorted(ROOT.glob("benchmarks/test_*.py")), ids=lambda path: path.stem)
def test_what_make_bench_runs_imports(path):
    importlib.import_module(f"benchmarks.{path.stem}")


def test_no_excuse_outlives_its_python_block():
    found = [block for page in PAGES for block in blocks(page)]
    assert {not_run.reason_for_python(block) for block in found} >= set(not_run.PYTHON.values())


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("", "vtgfast info"),
        ("python", "def"),
        ("sh", "vtgfast info && unheard-of"),
        ("sh", "vtgfast train spam"),
        ("sh", "A_B=1 torchrun --nproc-per-node 2 -m vtgfast.train --epochs 3"),
        ("sh", "python -m benchmarks.gpu.check --minutes 3"),
        ("sh", "pytest tests/gone"),
        ("sh", 'pip install ".[audio]"'),
        ("console", "$ make tea"),
    ],
)
def test_a_planted_fault_is_found_without_running(tmp_path, language, text):
    (page := tmp_path / "page.md").write_text(f"```{language}\n{text}\n```\n")
    with pytest.raises((AssertionError, SyntaxError, SystemExit)):
        check_without_running(page)


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("python", "assert 1 + 1 == 3"),
        ("sh", "vtgfast evaluate --predictions unheard-of.jsonl --truth test.jsonl"),
        ("sh", "python -m vtgfast.train span --set epocs=3"),
        ("toml", "epocs = 3"),
    ],
)
def test_a_planted_fault_is_found_by_running(tmp_path, language, text):
    (page := tmp_path / "page.md").write_text(f"```{language}\n{text}\n```\n")
    with pytest.raises(AssertionError):
        follow(page, tmp_path)
