"""Query tokens from a frozen Hugging Face model."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from tqdm import trange

from vtgfast.data.labels.query import Query
from vtgfast.data.text.pretrained import load_pretrained, tokenize
from vtgfast.data.text.tokens import Tokens
from vtgfast.utils.errors import InputError

BATCH_SIZE = 64


@torch.no_grad()
def encode_tokens(name: str, queries: Sequence[Query], layers: int, device: torch.device) -> Tokens:
    """The last hidden state of the model `name`, or the raw outputs of its last `layers` blocks."""
    tokenizer, model, _ = load_pretrained(name, "--text")
    if model.config.is_encoder_decoder:
        model = model.get_encoder()
    model = getattr(model, "text_model", model).to(device)
    distinct = sorted({query.text: query for query in queries}.values(), key=lambda q: (len(q.text), q.text))

    def arrays() -> Iterator[np.ndarray]:
        for at in trange(
            0, len(distinct), BATCH_SIZE, desc="encoding text", leave=False, disable=None, delay=1
        ):
            texts = [query.text for query in distinct[at : at + BATCH_SIZE]]
            inputs, mask = tokenize(tokenizer, model.config, texts, device)
            out = model(**inputs, output_hidden_states=layers > 0)
            if layers and layers >= (depth := len(out.hidden_states)):
                raise InputError(f"{name}: {depth - 1} layers, but features.layers is {layers}")
            states = torch.stack(out.hidden_states[-layers:], 2) if layers else out.last_hidden_state
            yield from (row[real].numpy() for row, real in zip(states.float().cpu(), mask, strict=True))

    return Tokens(distinct, arrays())
