"""What tells one encoder from another, wherever it is kept.

Stores and runs hold the result, so it is part of their formats: no change here may alter it.
"""

import hashlib
from typing import Any

from vtgfast.video.preprocessing import Preprocessing


def fingerprint(model: Any, preprocessing: Preprocessing) -> str:
    """Of some values from every weight, and of the settings that the weights do not show.

    The weights' names and order are left out, as transformers may change them. A setting counts by its
    effect, however its file spells it.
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
