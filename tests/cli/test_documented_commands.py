import re
import shlex
from pathlib import Path

import pytest

from vtgfast.cli import entry

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("page", ["benchmarks", "labels", "metrics", "commands", "your-videos"])
def test_each_command_parses_and_names_a_real_recipe(page, monkeypatch):
    text = (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8").replace("\\\n", "")
    parsed = []
    for module in entry.COMMANDS.values():
        monkeypatch.setattr(module, "run", parsed.append)
    for line in re.findall(r"^vtgfast (.*)", "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)), re.M):
        entry.main(shlex.split(line, comments=True))
    assert parsed
    named = {getattr(arguments, "recipe", None) for arguments in parsed} - {None}
    named |= set(re.findall(r"`((?:mq|span|shuffle)-[a-z0-9-]+)`", text))
    assert named <= {path.stem for path in (ROOT / "vtgfast/training/recipes").glob("*.toml")}
