import mmap

import numpy as np
import pytest
import torch

from vtgfast import training
from vtgfast.cli import main

TOO_MANY = 2**60  # bytes, more than any address space


def raising(error):
    def fail():
        raise error

    return fail


@pytest.mark.parametrize(
    ("fail", "place"),
    [
        (lambda: torch.empty(TOO_MANY, dtype=torch.uint8), "CPU"),
        (lambda: np.empty(TOO_MANY, np.uint8), "CPU"),
        (lambda: mmap.mmap(-1, TOO_MANY), "CPU"),
        (raising(torch.OutOfMemoryError()), "GPU"),
        (raising(RuntimeError("CUDA error: out of memory")), "GPU"),
        (raising(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate")), "GPU"),
        pytest.param(lambda: torch.empty(2**42, device="cuda"), "GPU", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize(
    ("command", "advice"),
    [("train", "model.hidden_size"), ("predict run --queries q --features f --out p", "run's recipe.toml")],
)
def test_it_is_one_message_that_names_the_keys(monkeypatch, capsys, fail, place, command, advice):
    monkeypatch.setattr(training, command.split()[0], lambda *_, **__: fail())
    assert main(command.split()) == 2
    [message] = capsys.readouterr().err.splitlines()
    assert f"error: out of memory on the {place}; lower batch_size" in message
    assert advice in message


def test_other_failures_keep_their_traceback(monkeypatch):
    monkeypatch.setattr(training, "train", lambda *_, **__: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="size"):
        main(["train"])
