"""The README and the pages under docs/, cut into prose, code blocks and shell commands."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

_FENCE = re.compile(r"^( *)```(.*)\n((?s:.*?))^ *``` *$", re.MULTILINE)


class Block(NamedTuple):
    page: Path
    line: int  # of the opening fence
    language: str
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    def compiled(self):
        """Python, with the page's own line numbers."""
        return compile("\n" * self.line + self.text, self.page, "exec")


class Command(NamedTuple):
    variables: dict
    words: list

    def __str__(self):
        return shlex.join(self.words)


def blocks(page):
    text = page.read_text(encoding="utf-8")
    for match in _FENCE.finditer(text):
        indent, language, body = match.groups()
        body = re.sub(f"(?m)^{indent}", "", body)
        yield Block(page, text.count("\n", 0, match.start()) + 1, language.strip(), body)


def blocks_under(page, heading):
    """Those from `heading`, a whole line, to the next heading of its level or above."""
    text = _FENCE.sub(lambda match: "\n" * match[0].count("\n"), page.read_text(encoding="utf-8"))
    before, found, after = text.partition(f"\n{heading}\n")
    assert found, f"{page.name} has no {heading}"
    section = re.split(rf"(?m)^#{{1,{heading.index(' ')}}} ", after)[0]
    first, last = before.count("\n"), (before + found + section).count("\n")
    return [block for block in blocks(page) if first < block.line <= last]


def prose(page):
    return _FENCE.sub("", page.read_text(encoding="utf-8"))


def commands(text, prompted=False):
    """Each simple command of a script; if `prompted`, of its lines that start with `$ `."""
    lines = text.replace("\\\n", "").splitlines()
    for line in [line[2:] for line in lines if line.startswith("$ ")] if prompted else lines:
        lexer = shlex.shlex(line, posix=True, punctuation_chars=";&|")
        lexer.whitespace_split = True
        variables, words = {}, []
        for word in [*lexer, ";"]:
            if word in (";", "&&", "||", "|", "&"):
                if words or variables:
                    yield Command(variables, words)
                variables, words = {}, []
            elif not words and (setting := re.fullmatch(r"([A-Z_]+)=(.*)", word)):
                variables[setting[1]] = setting[2]
            else:
                words.append(word)


def commands_of(block):
    return (
        list(commands(block.text, block.language == "console")) if block.language in ("sh", "console") else []
    )
