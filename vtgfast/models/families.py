"""Which class of options a recipe's `model.family` names.

A name is only ever looked up among those that the program or an installed package has registered, so no
recipe or run folder can choose code to import.
"""

import importlib.metadata

from vtgfast.models.highlight import HighlightOptions
from vtgfast.models.interface import ModelOptions
from vtgfast.models.mq.model import MQOptions
from vtgfast.models.span import SpanOptions
from vtgfast.utils.errors import InputError
from vtgfast.utils.phrases import suggest

ENTRY_POINTS = "vtgfast.families"

FAMILIES: dict[str, type[ModelOptions]] = {
    "span": SpanOptions,
    "mq": MQOptions,
    "highlight": HighlightOptions,
}


def find_family(name: object, source: str) -> type[ModelOptions]:
    """The options class that is registered as `name`. `source` says where the name stood, for messages."""
    if isinstance(name, str) and name in FAMILIES:
        return FAMILIES[name]
    installed = {point.name: point for point in importlib.metadata.entry_points(group=ENTRY_POINTS)}
    if not isinstance(name, str) or name not in installed:
        raise InputError(
            f"{source}: model.family {name!r} is unknown; {suggest(str(name), [*FAMILIES, *installed])} "
            f"(your own must be in vtgfast.models.FAMILIES, or an entry point in the group {ENTRY_POINTS})"
        )
    place = f"{source}: model.family {name!r} is registered as {installed[name].value}"
    try:
        options = installed[name].load()
    except (ImportError, AttributeError) as error:
        raise InputError(f"{place}, which cannot be imported ({error})") from error
    if not (isinstance(options, type) and issubclass(options, ModelOptions)):
        raise InputError(f"{place}, which is not a subclass of vtgfast.models.ModelOptions")
    return FAMILIES.setdefault(name, options)


def register_family(options: ModelOptions) -> str:
    """Make the class of `options` known to this process, and give the name under which a run stores it.

    A subclass that only inherits its `family` goes by its class's name, so that its runs are never taken for
    those of its base.
    """
    kind, name = type(options), options.family
    if name in FAMILIES and issubclass(FAMILIES[name], kind):
        return name
    if name in ("span", "mq", "highlight") or any(
        getattr(base, "family", None) == name for base in kind.__mro__[1:]
    ):
        name = next((known for known, other in FAMILIES.items() if other is kind), kind.__name__)
    FAMILIES[name] = kind
    return name
