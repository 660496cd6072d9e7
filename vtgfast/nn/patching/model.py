from collections.abc import Iterable
from typing import NamedTuple

import torch

from vtgfast.nn.patching.gate import Gate
from vtgfast.nn.patching.lstm import BidirectionalLSTM
from vtgfast.nn.patching.maps import LinearLayer, NormDropoutLinear
from vtgfast.nn.patching.pyramid import Pyramid
from vtgfast.nn.patching.rule import PatchRule, alteration
from vtgfast.nn.patching.swapping import is_swapped, swap
from vtgfast.nn.patching.trial import LeftAloneError, try_swap

_RULES = (BidirectionalLSTM(), NormDropoutLinear(), LinearLayer(), Gate(), Pyramid(True), Pyramid(False))


class PatchReport(NamedTuple):
    """Both are by a part's name in `named_modules()`. A part that no rule knows is in neither."""

    swapped: dict[str, str]  # the op, or the rule's class, that now runs it
    left: dict[str, str]  # why

    def __str__(self) -> str:
        lines = [f"swapped {name or 'the model'}: {op}" for name, op in self.swapped.items()]
        lines += [f"left {name or 'the model'}: {why}" for name, why in self.left.items()]
        return "\n".join(lines) or "no rule knows any part of this model"


def patch(model: torch.nn.Module, *, rules: Iterable[PatchRule] = ()) -> PatchReport:
    """Move the parts of `model` that an op covers onto that op, in place.

    Parameters stay the same objects under the same keys. Each swap is first tried against the original.

    Args:
        model: Any module, with its weights on the CPU or a GPU.
        rules: Rules of your own, which come before the built-in ones.

    Returns:
        What was swapped, and what was left and why.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    own = list(rules) if isinstance(rules, Iterable) else None
    if own is None or not all(isinstance(rule, PatchRule) for rule in own):
        raise TypeError(f"rules must be a list of instances of vtgfast.PatchRule, not {rules!r}")
    report = PatchReport({}, {})
    # A part comes before those inside it, so that it is tried against code that is wholly its own.
    for name, part in model.named_modules():
        for rule in (rule for rule in (*own, *_RULES) if rule.matches(part)):
            try:
                _swap_if_equal(part, rule)
            except LeftAloneError as reason:
                report.left.setdefault(name, str(reason))
            else:
                report.left.pop(name, None)
                report.swapped[name] = rule.op or type(rule).__name__
                break
    return report


def _swap_if_equal(part: torch.nn.Module, rule: PatchRule) -> None:
    if is_swapped(part):
        raise LeftAloneError("it is already patched")
    if reason := alteration(part, [part], adapters=False) or rule.objection(part):
        raise LeftAloneError(reason)
    device = next(part.parameters(), torch.empty(0)).device
    if not rule.gains(device, torch.float32):
        raise LeftAloneError(
            f"{rule.op or 'the rule'} would not be faster on {device.type} tensors, with this back end"
        )
    swap(part, rule, try_swap(part, rule, device))
