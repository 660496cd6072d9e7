"""A tiny text encoder with random weights, saved as Hugging Face saves one."""

import pytest
import torch

from vtgfast.data.synthetic import FILLERS, NOUNS, VERBS
from vtgfast.data.text.pretrained import unshadow_kernels


def save_encoder(folder):
    unshadow_kernels()
    transformers = pytest.importorskip("transformers", reason="needs the text extra")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *FILLERS, *NOUNS, *VERBS]
    folder.mkdir(exist_ok=True)
    (folder / "vocab.txt").write_text("\n".join(words))
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
    torch.manual_seed(0)
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(folder)
    return str(folder)
