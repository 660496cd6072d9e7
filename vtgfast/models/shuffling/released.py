"""The names that the checkpoints of arXiv 2207.14698 give to this model's weights."""

import re

_BLOCK = r"video_encoder.blocks.\1."
_PREFIXES = {
    r"word_projection\.": ["sentence_encoder.word_embed."],
    r"query_lstm\.": ["sentence_encoder.rnn_cell.lstm."],
    r"video_lstms\.(\d+)\.": [_BLOCK + "rnn_cell.lstm."],
    r"gates\.(\d+)\.frame\.": [_BLOCK + "attention.W_a."],
    r"gates\.(\d+)\.word\.": [_BLOCK + "attention.W_s."],
    r"gates\.(\d+)\.score\.": [_BLOCK + "attention.w."],
    r"gates\.(\d+)\.gate\.": [_BLOCK + "sent_linear."],
    r"norm\.": ["video_encoder.norm."],
    r"heads\.hidden\.": [f"span_predictor.predictor.{end}_mlp_1." for end in ("start", "end")],
    r"heads\.output\.": [f"span_predictor.predictor.{end}_mlp_2." for end in ("start", "end")],
    r"matching\.hidden\.": ["csmm.predict.predict.0."],
    r"matching\.output\.": ["csmm.predict.predict.2."],
    r"discriminator\.hidden\.": ["tod.foreback_context.0."],
    r"discriminator\.output\.": ["tod.fc_classifier_domain_video.0."],
}


def checkpoint_keys(name: str) -> list[str]:
    """The checkpoint's tensors which, joined on the first axis, are a span model's `name`."""
    name = name.removeprefix("backbone.")
    for ours, theirs in _PREFIXES.items():
        if found := re.match(ours, name):
            return [found.expand(prefix) + name[found.end() :] for prefix in theirs]
    return [name]
