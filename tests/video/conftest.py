import json

import pytest

from vtgfast.cli import main


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VTGFAST_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    """A tiny CLIP model that knows "a red screen" and the other colours."""
    from tests.support.videos import save_model

    return save_model(tmp_path_factory.mktemp("clip"), taught=True)


@pytest.fixture(scope="session")
def siglip(tmp_path_factory):
    """A tiny SigLIP model that knows nothing."""
    from tests.support.videos import save_model

    return save_model(tmp_path_factory.mktemp("siglip"), "siglip")


@pytest.fixture
def call(capsys):
    """Run a command with --json, and give its value and its stderr."""

    def run(*arguments, status=0):
        capsys.readouterr()
        returned = main([*map(str, arguments), "--json"])
        out, errors = capsys.readouterr()
        assert returned == status, errors
        return json.loads(out) if status != 2 else out, errors

    return run
