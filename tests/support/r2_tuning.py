"""R2-Tuning's weights under its checkpoints' names, and its forward pass for one sample, step by step."""

import math

import torch
from torch.nn import functional as F


def random_checkpoint(video=10, text=6, width=16, layers=2, moments=True):
    """With `video` 770, `text` 512 and `width` 256, it has the released models' shapes."""
    generator, d = torch.Generator().manual_seed(0), width
    modules = {"adapter.v_map": (d, d), "adapter.q_map": (d, d)}
    for name, size in (("video_map", video), ("query_map", text)):
        modules |= {
            f"adapter.{name}.{i}": s for i, s in ((0, (size,)), (2, (d, size)), (4, (d,)), (6, (d, d)))
        }
    modules |= {f"adapter.tem.{a}.{part}": (d, d) for a in ("cross_att", "self_att") for part in "qkvm"}
    modules |= {f"adapter.tem.{name}_norm": (d,) for name in ("cross_att", "self_att", "ffn")}
    modules |= {"adapter.tem.ffn.mapping.0": (4 * d, d), "adapter.tem.ffn.mapping.2": (d, 4 * d)}
    modules |= {"class_head.module.1": (d, d, 3), "class_head.module.3": (1, d, 3)}
    if moments:
        modules |= {"coord_head.module.1": (d, d, 3), "coord_head.module.3": (2, d, 3)}
        modules |= {f"pyramid.blocks.{i}": (d, d, 2) for i in ("1.1", "2.1", "2.6", "3.1", "3.6", "3.11")}
        modules |= {f"pyramid.blocks.{i}": (d,) for i in ("1.3", "2.3", "2.8", "3.3", "3.8", "3.13")}
    shapes = {f"{name}.weight": shape for name, shape in modules.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in modules.items()}
    shapes |= {"adapter.scale": (layers,), "pooling.att.weight": (1, d), "coef": (4 if moments else 1,)}
    shapes |= {"adapter.gate": (layers - 1,)} if layers > 1 else {}
    state = {k: torch.randn(s, generator=generator) / math.prod(s[1:]) ** 0.5 for k, s in shapes.items()}
    return state | {"coef": state["coef"].abs() + 0.5}


def forward(state, video, text, heads):
    """Logits and distances by level, and cosines, of video [T, layers, tokens, C] and text [L, layers, E]."""

    def weights(name):
        return state[f"{name}.weight"], state[f"{name}.bias"]

    def linear(name, x):
        return F.linear(x, *weights(name))

    def norm(name, x):
        return F.layer_norm(x, x.shape[-1:], *weights(name))

    def conv(name, x, **options):
        return F.conv1d(x.T, *weights(name), **options).T

    def mapped(name, x):
        return linear(f"{name}.6", norm(f"{name}.4", linear(f"{name}.2", norm(f"{name}.0", x)).relu()))

    def attend(name, *inputs):
        q, k, v = (
            linear(f"{name}.{p}", x).unflatten(1, (heads, -1)) for p, x in zip("qkv", inputs, strict=True)
        )
        shares = (torch.einsum("thd,shd->hts", q, k) / q.shape[2] ** 0.5).softmax(2)
        return linear(f"{name}.m", torch.einsum("hts,shd->thd", shares, v).flatten(1))

    def head(name, x):
        return conv(f"{name}.module.3", conv(f"{name}.module.1", x, padding=1).relu(), padding=1)

    (frames, layers, tokens, _), d = video.shape, state["pooling.att.weight"].shape[1]
    times = torch.tensor([[t / frames, (t + 1) / frames] for t in range(frames)])
    video = torch.cat([video, times[:, None, None].expand(-1, layers, tokens, -1)], 3)
    pe = torch.empty(frames, d)
    for t in range(frames):
        for j in range(d // 2):
            angle = 2 * math.pi * (t + 1) / (frames + 1e-6) / 10000 ** (2 * j / d)
            pe[t, 2 * j], pe[t, 2 * j + 1] = math.sin(angle), math.cos(angle)
    h = None
    for i in reversed(range(layers)):
        v, q = mapped("adapter.video_map", video[:, i]), mapped("adapter.query_map", text[:, i])
        a = (linear("adapter.q_map", q) @ linear("adapter.v_map", v).mT / d**0.5).softmax(2)
        x = v[:, 0] + state["adapter.scale"][i].tanh() * (a @ v + q).amax(1)
        if h is not None:
            g = state["adapter.gate"][i].sigmoid()
            x = g * x + (1 - g) * h
        x = norm("adapter.tem.cross_att_norm", x + attend("adapter.tem.cross_att", x + pe, q, q))
        x = norm("adapter.tem.self_att_norm", x + attend("adapter.tem.self_att", x + pe, x + pe, x))
        hidden = linear("adapter.tem.ffn.mapping.0", x).relu()
        h = norm("adapter.tem.ffn_norm", x + linear("adapter.tem.ffn.mapping.2", hidden))

    logits, distances = [], []
    for level in range(min(4, frames.bit_length())):
        x, block = h.relu(), f"pyramid.blocks.{level}"
        for first in (1, 6, 11)[:level]:
            x = norm(f"{block}.{first + 2}", conv(f"{block}.{first}", x, stride=2)).relu()
        logits.append(head("class_head", x)[:, 0])
        distances.append(head("coord_head", x).exp() * state["coef"][level])
    sentence = ((q @ state["pooling.att.weight"].T).softmax(0) * q).sum(0)
    return logits, distances, F.cosine_similarity(h.relu(), sentence[None])
