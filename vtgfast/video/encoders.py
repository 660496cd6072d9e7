"""CLIP and SigLIP models: pictures and sentences to vectors in one space."""

import inspect
import os
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from vtgfast.data.errors import InputError, some
from vtgfast.data.files import PathLike
from vtgfast.data.pretrained import load_pretrained, loading, tokenize
from vtgfast.data.store import Encoding, is_gone
from vtgfast.data.text import is_hub_name
from vtgfast.video.fingerprint import fingerprint
from vtgfast.video.preprocessing import Preprocessing

DEFAULT_ENCODER = "google/siglip-base-patch16-224"

_FAMILIES = ("clip", "siglip", "siglip2")
_HALF_MAX = torch.finfo(torch.float16).max


class Encoder:
    """A model on the Hugging Face hub or in a folder. Only safetensors are loaded, and no code."""

    def __init__(self, name: PathLike, device: torch.device) -> None:
        name = os.fspath(name)
        if not os.path.isdir(name) and not is_hub_name(name):
            raise InputError(f"--encoder {name}: no such folder, nor an OWNER/NAME on the Hugging Face hub")
        self.name, self.device = os.path.abspath(name) if os.path.isdir(name) else name, device
        self._tokenizer, model, missing = load_pretrained(name, "--encoder")
        self._family, self._config = model.config.model_type, model.config
        if self._family not in _FAMILIES:
            raise InputError(f"--encoder {name}: a {self._family} model, not CLIP or SigLIP with both towers")
        if missing:
            raise InputError(f"--encoder {name}: its files lack the weights {some(missing, 2)}")
        with loading(name, "--encoder") as transformers:
            settings = transformers.ImageProcessingMixin.get_image_processor_dict(name)[0]
            preprocessing = Preprocessing.of(model.config, settings)
        self.fingerprint, self.framing = fingerprint(model, preprocessing), preprocessing.framing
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

    def require_made(self, encoding: Encoding, store: object) -> None:
        if encoding.fingerprint != self.fingerprint:
            if encoding.encoder == self.name:
                raise InputError(
                    f"the weights or settings of {self.name} have changed since {store} was made"
                )
            raise InputError(f"{store} is from another encoder: {encoding.encoder}, not {self.name}")

    @torch.inference_mode()
    def pictures(self, pictures: np.ndarray, layers: int = 0) -> dict[str, np.ndarray]:
        """From uint8 [B, side, side, 3]: the store's "pooled" rows and, with `layers`, its "tokens"."""
        pixels = torch.from_numpy(pictures).to(self.device) * self._gain + self._offset
        if self.device.type == "cuda":
            with torch.autocast("cuda", torch.float16):
                arrays = self._look(pixels, layers)
            if all(array.isfinite().all() for array in arrays.values()):
                return {kind: array.cpu().numpy() for kind, array in arrays.items()}
        arrays = self._look(pixels, layers)
        if not all(array.isfinite().all() for array in arrays.values()):
            raise InputError(f"--encoder {self.name}: it gives NaN or infinity")
        return {kind: array.cpu().numpy() for kind, array in arrays.items()}

    @torch.inference_mode()
    def sentence(self, text: str) -> Tensor:
        """float32 [width], of unit length, on the CPU."""
        inputs, mask = tokenize(self._tokenizer, self._config.text_config, [text], self.device)
        if set(inputs["input_ids"].cpu()[mask].tolist()) <= set(self._tokenizer.all_special_ids):
            raise InputError(f"{self.name} knows no word of the query {text!r}")
        vector = self._model.text_model(**inputs).pooler_output
        if self._family == "clip":
            vector = self._model.text_projection(vector)
        return normalize(vector[0], dim=0).cpu()

    def _look(self, pixels: Tensor, layers: int) -> dict[str, Tensor]:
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


def recorded_encoder(encodings: Sequence[Encoding]) -> str:
    """The first name that still leads to the encoder that they share."""
    for encoding in encodings:
        if not is_gone(encoding.encoder):
            return encoding.encoder
    raise InputError(f"the encoder is no longer in {encodings[0].encoder}; give its place as --encoder")
