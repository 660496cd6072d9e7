from typing import ClassVar

from tests.support.ops.span_argmax import SpanOp


class SpanTopk(SpanOp):
    name = "span_topk"
    defaults: ClassVar = SpanOp.defaults | {"k": 5, "nms_iou": 0.5}
    gpu_variants: ClassVar = {
        "suppressed": {"mask": "holes"},
        "unsuppressed": {"mask": None, "nms_iou": None},
    }

    def recipes(self, target, pinned):
        return super().recipes(target, pinned).map(lambda recipe: _affordable(recipe, target))

    # Fractions that IoUs of short spans hit exactly, with their float32 values on either side of them.
    choices: ClassVar = SpanOp.choices | {
        "k": (5, 1, 2, 3, 10, 17, 40),
        "nms_iou": (0.5, None, None, 0.7, 0.3, 0.6, 1 / 3, 0.1, 0.9, 0.0, 1.0),
    }


def _affordable(recipe, target):
    if recipe["T"] > 257 or (target.interpreted and recipe["T"] > 33):
        return recipe | {"k": min(recipe["k"], 5)}
    return recipe


OP = SpanTopk()
