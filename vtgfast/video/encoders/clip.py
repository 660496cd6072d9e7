"""CLIP and SigLIP, through transformers."""

import hashlib
import inspect
import os
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from vtgfast.data.features.store import Encoding
from vtgfast.data.text.interface import is_hub_name
from vtgfast.data.text.pretrained import load_pretrained, loading, tokenize
from vtgfast.utils.errors import InputError
from vtgfast.utils.phrases import some
from vtgfast.video.encoders.interface import Encoder
from vtgfast.video.encoders.preprocessing import Preprocessing

_FAMILIES = ("clip", "siglip", "siglip2")
_HALF_MAX = torch.finfo(torch.float16).max


class ClipEncoder(Encoder):
    """A model on the Hugging Face hub or in a folder. Only safetensors are loaded, and no code."""

    @classmethod
    def accepts(cls, name: str, device: torch.device) -> bool:
        return os.path.isdir(name) or is_hub_name(name)

    def __init__(self, name: str, device: torch.device) -> None:
        super().__init__(name, device)
        self._tokenizer, model, missing = load_pretrained(name, "--encoder")
        self._family, self._config = model.config.model_type, model.config
        if self._family not in _FAMILIES:
            raise InputError(f"--encoder {name}: a {self._family} model, not CLIP or SigLIP with both towers")
        if missing:
            raise InputError(f"--encoder {name}: its files lack the weights {some(missing, 2)}")
        with loading(name, "--encoder") as transformers:
            settings = transformers.ImageProcessingMixin.get_image_processor_dict(name)[0]
            preprocessing = Preprocessing.of(model.config, settings)
        self.fingerprint, self.framing = _fingerprint(model, preprocessing), preprocessing.framing
        self._model = model.requires_grad_(False).to(device)
        self.batch_size = 64 if device.type == "cuda" else 8
        self._gain, self._offset = torch.tensor(
            [preprocessing.gain, preprocessing.offset], dtype=torch.float32, device=device
        )

    def encoding(self, fps: float, layers: int) -> Encoding:
        vision = self._config.vision_config
        if layers > (depth := min(vision.num_hidden_layers, self._config.text_config.num_hidden_layers)):
            raise InputError(f"--layers {layers}: {self.name} has {depth}")
        width = self._config.projection_dim if self._family == "clip" else vision.hidden_size
        grid = (layers, 1 + (self.framing.side // vision.patch_size) ** 2, vision.hidden_size)
        return Encoding(self.name, self.fingerprint, float(fps), width, *(grid if layers else ()))

    @torch.inference_mode()
    def pictures(self, pictures: np.ndarray, layers: int = 0) -> dict[str, np.ndarray]:
        pixels = torch.from_numpy(pictures).to(self.device) * self._gain + self._offset
        if self.device.type == "cuda":
            with torch.autocast("cuda", torch.float16):
                arrays = self._encode(pixels, layers)
            if all(array.isfinite().all() for array in arrays.values()):
                return {kind: array.cpu().numpy() for kind, array in arrays.items()}
        arrays = self._encode(pixels, layers)
        if not all(array.isfinite().all() for array in arrays.values()):
            raise InputError(f"--encoder {self.name}: it gives NaN or infinity")
        return {kind: array.cpu().numpy() for kind, array in arrays.items()}

    @torch.inference_mode()
    def sentence(self, text: str) -> Tensor:
        inputs, mask = tokenize(self._tokenizer, self._config.text_config, [text], self.device)
        if set(inputs["input_ids"].cpu()[mask].tolist()) <= set(self._tokenizer.all_special_ids):
            raise InputError(f"{self.name} knows no word of the query {text!r}")
        vector = self._model.text_model(**inputs).pooler_output
        if self._family == "clip":
            vector = self._model.text_projection(vector)
        return normalize(vector[0], dim=0).cpu()

    def _encode(self, pixels: Tensor, layers: int) -> dict[str, Tensor]:
        vision, kept = self._model.vision_model, []
        blocks = vision.encoder.layers[-layers:] if layers else []
        # Hooks keep only the layers asked for, where output_hidden_states would keep them all.
        hooks = [
            block.register_forward_hook(
                lambda _, __, out: kept.append(out if torch.is_tensor(out) else out[0])
            )
            for block in blocks
        ]
        try:
            pooled = vision(**self._vision_inputs(pixels)).pooler_output
        finally:
            for hook in hooks:
                hook.remove()
        if self._family == "clip":
            pooled = self._model.visual_projection(pooled)
        arrays = {"pooled": normalize(pooled.float(), dim=-1).half()}
        if layers:
            tokens = torch.stack(kept, 1).float()
            if self._family != "clip":  # which alone has a class token
                tokens = torch.cat([tokens.mean(2, keepdim=True), tokens], 2)
            if tokens.isfinite().all() and tokens.abs().max() > _HALF_MAX:
                raise InputError(f"--layers: the tokens of {self.name} are too large for float16")
            arrays["tokens"] = tokens.half()
        return arrays

    def _vision_inputs(self, pixels: Tensor) -> dict[str, Tensor]:
        if self._family != "siglip2":
            return {"pixel_values": pixels.permute(0, 3, 1, 2).contiguous()}
        size = self._config.vision_config.patch_size
        B, across = len(pixels), self.framing.side // size
        patches = pixels.view(B, across, size, across, size, 3).transpose(2, 3).reshape(B, across**2, -1)
        mask = torch.ones(B, across**2, dtype=torch.int32, device=self.device)
        # transformers 4 calls it attention_mask.
        named = inspect.signature(self._model.vision_model.forward).parameters
        mask_name = "pixel_attention_mask" if "pixel_attention_mask" in named else "attention_mask"
        return {"pixel_values": patches, mask_name: mask, "spatial_shapes": torch.full((B, 2), across)}


def _fingerprint(model: Any, preprocessing: Preprocessing) -> str:
    """Of some values from every weight, and of the settings that the weights do not show.

    Stores and runs hold it, so no change may alter it. The weights' names and order are left out, as
    transformers may change them. A setting counts by its effect, however its file spells it.
    """
    samples = []
    for weight in model.parameters():
        values = weight.detach().flatten()
        samples.append(values[:: max(1, len(values) // 16)].numpy().astype("<f4").tobytes())
    framing, towers = preprocessing.framing, (model.config.vision_config, model.config.text_config)
    settings = [
        f"{framing.side} {framing.shortest or 0}",
        *(f"{value + 0.0:.5e}" for value in (*preprocessing.gain, *preprocessing.offset)),  # -0.0 is 0.0
        *(f"{tower.hidden_act} {tower.num_attention_heads}" for tower in towers),
    ]
    return hashlib.sha256(b"".join(sorted(samples)) + " ".join(settings).encode()).hexdigest()[:20]
