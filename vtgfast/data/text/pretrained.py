"""Loading Hugging Face models, and preparing text for them. They need the `text` extra."""

import contextlib
import importlib
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vtgfast.utils.errors import InputError

log = logging.getLogger(__name__)

_VOCABULARIES = ("tokenizer.json", "vocab.txt", "merges.txt", "spiece.model")


def tokenize(
    tokenizer: Any, config: Any, texts: Sequence[str], device: torch.device
) -> tuple[dict[str, Tensor], Tensor]:
    """A text model's arguments, and which of the positions are real."""
    limit = min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", 512))
    # SigLIP learned from lower-case text, padded to its full length and with the padding in view.
    siglip = config.model_type.startswith("siglip")
    texts = [text.encode(errors="replace").decode() for text in texts]  # tokenizers refuse lone surrogates
    given = tokenizer(
        [text.lower() for text in texts] if siglip else texts,
        padding="max_length" if siglip else True,
        truncation=True,
        max_length=limit,
        return_attention_mask=True,
        return_tensors="pt",
    )
    mask = given["attention_mask"].bool()
    if full := int((mask.sum(1) == limit).sum()):
        log.warning("the encoder reads only the first %d tokens of a query; %d reach that", limit, full)
    names = ("input_ids",) if siglip else ("input_ids", "attention_mask")
    return {name: given[name].to(device) for name in names}, mask


def unshadow_kernels() -> None:
    """Import the `kernels` package that transformers uses, which a checkout's kernels/ would hide."""
    checkout, path = Path(__file__).resolve().parents[3], sys.path[:]
    if (checkout / "csrc").is_dir():
        sys.path[:] = [entry for entry in path if Path(entry).resolve() != checkout]
        try:
            with contextlib.suppress(ImportError):
                importlib.import_module("kernels")
        finally:
            sys.path[:] = path


def local_file(name: str, file: str) -> Path | None:
    """A model's file, if its folder or the hub's cache has it. This makes no request."""
    if Path(name).is_dir():
        return path if (path := Path(name, file)).is_file() else None
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(ValueError):  # a name that the hub does not allow, which loading will report
        if isinstance(found := try_to_load_from_cache(name, file), str):
            return Path(found)
    return None


def cache_first(load: Callable[..., Any], name: str, **options: Any) -> Any:
    """What one of transformers' loaders gives, with no request to the hub if the cache has its files."""
    try:
        return load(name, local_files_only=True, **options)
    except OSError:
        return load(name, **options)


def load_pretrained(name: str, option: str) -> tuple[Any, Any, list[str]]:
    """The tokenizer, the float32 model, and the weights that its files lack. `option` is for messages."""
    with loading(name, option) as transformers, torch.random.fork_rng([]):  # missing weights are drawn
        model, report = cache_first(
            transformers.AutoModel.from_pretrained,
            name,
            use_safetensors=True,
            trust_remote_code=False,
            dtype=torch.float32,
            output_loading_info=True,
        )
        # With only some of its files in the cache, a tokenizer can load with an empty vocabulary.
        configured = bool(local_file(name, "tokenizer_config.json"))
        cached = configured and any(local_file(name, file) for file in _VOCABULARIES)
        options = {"padding_side": "right", "trust_remote_code": False, "local_files_only": cached}
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
        except ImportError:  # SigLIP's own class needs sentencepiece, and tokenizer.json does not
            options["local_files_only"] = configured and bool(local_file(name, "tokenizer.json"))
            tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name, **options)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer, model.eval(), sorted(report["missing_keys"])


@contextlib.contextmanager
def loading(name: str, option: str) -> Iterator[Any]:
    """The transformers package, kept quiet, with whatever it raises turned into one message."""
    unshadow_kernels()
    try:
        import transformers
    except ImportError:
        raise InputError(
            f"{option} {name}: no such file; for a Hugging Face model, run in a clone of vtgfast: "
            'pip install ".[text]"'
        ) from None
    output = transformers.utils.logging
    verbosity, hide_bars = (
        output.get_verbosity(),
        output.is_progress_bar_enabled() and not sys.stderr.isatty(),
    )
    # Its warnings about a text model's weights matter; those about SigLIP's unused token ids do not.
    noise = output.get_logger("transformers.configuration_utils")
    noise.setLevel(max(verbosity, logging.ERROR))
    if hide_bars:
        output.disable_progress_bar()
    try:
        yield transformers
    except Exception as error:  # the hub's and the loaders' errors share no other base
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{option} {name}: no such file, nor a Hugging Face model that loads ({reason})"
        ) from None
    finally:
        noise.setLevel(logging.NOTSET)
        if hide_bars:
            output.enable_progress_bar()
