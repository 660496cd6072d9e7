"""Synthetic videos whose pictures tell the time, and tiny CLIP and SigLIP models with random weights."""

import json
from fractions import Fraction

import numpy as np
import pytest
import torch

from vtgfast.data.text.pretrained import unshadow_kernels

av = pytest.importorskip("av", reason="needs the video extra")

COLOURS = {
    "red": (220, 30, 30),
    "green": (30, 200, 30),
    "blue": (30, 30, 220),
    "yellow": (230, 230, 30),
    "white": (240, 240, 240),
    "grey": (110, 110, 110),
}
WORDS = ["a", "the", "screen", "turns", *COLOURS]
_BITS = 12


def write_video(path, pictures, times=None, *, rate=10, codec="libx264", **settings):
    """`times` are the pictures' timestamps, in seconds. `sound` is (start, end, when a tone begins)."""
    times = np.arange(len(pictures)) / rate if times is None else times
    base = Fraction(1, rate if path.suffix in (".avi", ".h264") else 1000)
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(f"file:{path}", "w", settings.get("format"), options=settings.get("muxer", {})) as container:
        options = {"g": str(settings.get("gop", 10)), "sc_threshold": "0", **settings.get("options", {})}
        stream = container.add_stream(codec, rate=rate, options=options)
        stream.height, stream.width = pictures[0].shape[:2]
        stream.pix_fmt = settings.get("pix_fmt", "yuv420p")
        stream.codec_context.time_base, stream.codec_context.thread_count = base, 1
        if "pixel_aspect" in settings:
            stream.codec_context.sample_aspect_ratio = settings["pixel_aspect"]
        if "rotation" in settings:
            if not hasattr(stream, "set_display_rotation"):
                pytest.skip("this PyAV cannot write a rotated video")
            stream.set_display_rotation(settings["rotation"], hflip=settings.get("mirror", False))
        audio = container.add_stream("aac", rate=8000, layout="mono") if "sound" in settings else None
        for picture, time in zip(pictures, times, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), "rgb24")
            frame.pts, frame.time_base = round(time / base), base
            _mux(container, stream.encode(frame), rate)
        _mux(container, stream.encode(), rate)
        if audio:
            start, end, tone = settings["sound"]
            clock = np.arange(start * 8000, end * 8000) / 8000
            wave = (0.5 * np.sin(2 * np.pi * 440 * clock) * (clock >= tone)).astype(np.float32)
            frame = av.AudioFrame.from_ndarray(wave[None], "fltp", "mono")
            frame.sample_rate, frame.pts, frame.time_base = 8000, round(start * 8000), Fraction(1, 8000)
            container.mux(audio.encode(frame) + audio.encode())
    return path


def _mux(container, packets, rate):
    for packet in packets:
        packet.duration = round(1 / (rate * packet.time_base))
        container.mux(packet)


def numbered(count):
    """Pictures that show their own index, as bars."""
    bits = (np.arange(count)[:, None] >> np.arange(_BITS)) & 1
    rows = (255 * bits).astype(np.uint8).repeat(8, 1)
    return np.broadcast_to(rows[:, None, :, None], (count, 32, 8 * _BITS, 3))


def number_of(frame):
    row = frame.to_ndarray(format="gray", width=8 * _BITS, height=32)[16, 4::8]
    return int(((row > 127) << np.arange(_BITS)).sum())


def write_colours(path, *stretches, rate=2, **settings):
    """From (colour, seconds) pairs."""
    colours = [COLOURS[name] for name, seconds in stretches for _ in range(round(seconds * rate))]
    pictures = np.broadcast_to(np.array(colours, np.uint8)[:, None, None], (len(colours), 32, 48, 3))
    return write_video(path, pictures, rate=rate, **settings)


def save_model(folder, family="clip", seed=0, taught=False):
    """If `taught`, its projections are fitted so that "a red screen" matches a red picture, and so on."""
    unshadow_kernels()
    transformers = pytest.importorskip("transformers", reason="needs the video extra")
    tokenizers = pytest.importorskip("tokenizers")
    vocabulary = {word: index for index, word in enumerate(["<s>", "</s>", "<unk>", *WORDS])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "<s> $A </s>" if family == "clip" else "$A </s>"
    core.post_processor = tokenizers.processors.TemplateProcessing(template, None, [("<s>", 0), ("</s>", 1)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "unk_token": "<unk>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)
    tokenizer.save_pretrained(folder)

    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 16}
    ids = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1, "vocab_size": len(vocabulary)}
    picture = {"num_patches": 4} if family == "siglip2" else {"image_size": 16}
    config = transformers.AutoConfig.for_model(
        family,
        text_config={**sizes, **ids, "max_position_embeddings": 12},
        vision_config={**sizes, **picture, "patch_size": 8},
        **({"projection_dim": 12} if family == "clip" else {}),
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        model = transformers.AutoModel.from_config(config).eval()
    if taught:
        _teach(model, tokenizer)
    model.save_pretrained(folder)
    size = {"shortest_edge": 16} if family == "clip" else {"height": 16, "width": 16}
    settings = {"size": size, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return str(folder)


@torch.no_grad()
def _teach(model, tokenizer):
    pixels = (torch.tensor(list(COLOURS.values())) / 127.5 - 1)[:, :, None, None].expand(-1, -1, 16, 16)
    ids = tokenizer([f"a {name} screen" for name in COLOURS], return_tensors="pt")["input_ids"]
    for projection, pooled in (
        (model.visual_projection, model.vision_model(pixel_values=pixels).pooler_output),
        (model.text_projection, model.text_model(input_ids=ids).pooler_output),
    ):  # each colour gets an axis of its own
        projection.weight.zero_()[: len(COLOURS)] = torch.linalg.pinv(pooled.double()).T
