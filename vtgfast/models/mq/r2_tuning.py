"""The names that R2-Tuning's checkpoints (arXiv 2404.00801) give to this model's weights."""

import re

_PREFIXES = {
    "adapter.token_pool.query.": "adapter.q_map.",
    "adapter.token_pool.key.": "adapter.v_map.",
    "adapter.temporal.expand.": "adapter.tem.ffn.mapping.0.",
    "adapter.temporal.contract.": "adapter.tem.ffn.mapping.2.",
    "adapter.temporal.norms.0.": "adapter.tem.cross_att_norm.",
    "adapter.temporal.norms.1.": "adapter.tem.self_att_norm.",
    "adapter.temporal.norms.2.": "adapter.tem.ffn_norm.",
    **{
        f"adapter.temporal.{attention}.{part}.": f"adapter.tem.{their_attention}.{letter}."
        for attention, their_attention in (("to_words", "cross_att"), ("to_frames", "self_att"))
        for part, letter in (("query", "q"), ("key", "k"), ("value", "v"), ("output", "m"))
    },
    "pooling.": "pooling.att.",
    "score_head.hidden.": "class_head.module.1.",
    "score_head.output.": "class_head.module.3.",
    "boundary_head.hidden.": "coord_head.module.1.",
    "boundary_head.output.": "coord_head.module.3.",
    "level_scales": "coef",
}


def checkpoint_key(name: str) -> str:
    """The checkpoint's key for a key of `MQModel.state_dict()`."""
    if stage := re.fullmatch(r"pyramid\.levels\.(\d+)\.(\d+)\.(conv|norm)\.(\w+)", name):
        level, index, part, tensor = stage.groups()
        return f"pyramid.blocks.{level}.{5 * int(index) + (1 if part == 'conv' else 3)}.{tensor}"
    for ours, theirs in _PREFIXES.items():
        if name.startswith(ours):
            return theirs + name.removeprefix(ours)
    return name
