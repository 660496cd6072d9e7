"""A frozen Hugging Face text encoder, which needs the `text` extra."""

import contextlib
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import trange

from vtgfast.data.errors import InputError
from vtgfast.data.queries import Query
from vtgfast.data.tokens import Tokens

BATCH_SIZE = 64


@torch.no_grad()
def encode_tokens(name: str, queries: Sequence[Query], layers: int, device: torch.device) -> Tokens:
    """The last hidden state of the model `name`, or the raw outputs of its last `layers` blocks."""
    with torch.random.fork_rng([]):  # loading draws any weights that the files lack
        tokenizer, model = _load(name)
    model = model.to(device).eval()
    limit = min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 512))
    texts = sorted({query.text for query in queries}, key=lambda text: (len(text), text))
    found: dict[str, np.ndarray] = {}
    for first in trange(0, len(texts), BATCH_SIZE, desc="encoding text", leave=False, disable=None, delay=1):
        group = texts[first : first + BATCH_SIZE]
        given = tokenizer(group, padding=True, truncation=True, max_length=limit, return_tensors="pt")
        mask = given["attention_mask"]
        out = model(
            input_ids=given["input_ids"].to(device),
            attention_mask=mask.to(device),
            output_hidden_states=layers > 0,
        )
        if layers and layers >= len(out.hidden_states):
            raise InputError(f"{name}: {len(out.hidden_states) - 1} layers, but features.layers is {layers}")
        states = torch.stack(out.hidden_states[-layers:], 2) if layers else out.last_hidden_state
        for text, row, real in zip(group, states.float().cpu(), mask.bool(), strict=True):
            found[text] = row[real].numpy()
    return Tokens(queries, [found[query.text] for query in queries])


def unshadow_kernels() -> None:
    """Import the `kernels` package that transformers uses, which a checkout's kernels/ would hide."""
    checkout, path = Path(__file__).resolve().parents[2], sys.path[:]
    if (checkout / "csrc").is_dir():
        sys.path[:] = [entry for entry in path if Path(entry).resolve() != checkout]
        try:
            with contextlib.suppress(ImportError):
                importlib.import_module("kernels")
        finally:
            sys.path[:] = path


def _load(name: str) -> tuple[Any, Any]:
    unshadow_kernels()
    try:
        from transformers import AutoModel, AutoTokenizer
    except ImportError:
        raise InputError(
            f"--text {name}: no such file; for a Hugging Face model, pip install 'vtgfast[text]'"
        ) from None
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right", trust_remote_code=False)
        model = AutoModel.from_pretrained(name, use_safetensors=True, trust_remote_code=False).float()
    except Exception as error:  # the hub's and the loaders' errors share no other base
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"--text {name}: no such file, nor a Hugging Face model that loads ({reason})"
        ) from None
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if model.config.is_encoder_decoder:
        model = model.get_encoder()
    return tokenizer, getattr(model, "text_model", model)
