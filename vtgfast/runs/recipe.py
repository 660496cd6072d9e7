"""Recipes: everything about a training run but its data."""

import dataclasses
import functools
import json
import os
import re
import sys
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli_w
from msgspec import Meta

from vtgfast.data.features.videos import FeatureOptions
from vtgfast.data.synthetic import SyntheticOptions
from vtgfast.data.text.words import TextOptions
from vtgfast.metrics.protocols import PROTOCOLS
from vtgfast.models import ModelOptions, SpanOptions
from vtgfast.models.families import find_family, register_family
from vtgfast.runs import options
from vtgfast.utils.bounds import BelowOne, Count, NonNegativeFloat, PositiveFloat, PositiveInt
from vtgfast.utils.errors import InputError, located
from vtgfast.utils.paths import PathLike
from vtgfast.utils.phrases import brief, suggest
from vtgfast.utils.stored import DamagedError, require_version
from vtgfast.utils.text import read_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT = 1
DOMAIN_NAME = re.compile(r"[\w-]+([ &'+]+[\w-]+)*")  # it names a folder inside the run
Entries = dict[str, tuple[Any, str]]  # each dotted key's value, and where it came from
Table = tuple[str, Mapping[str, Any]]  # where some keys came from, and the keys
_SURROGATE_PAIR = re.compile(r"(\\\\)|\\ud[89ab]\w\w\\ud[c-f]\w\w")
_BUILT_IN = Path(__file__).with_name("recipes")
# What the released code of arXiv 2207.14698 does outside its model, or by keys that exist anyway.
_RELEASED = {
    "drop_after": 15,
    "model.boundaries": "floor",
    "model.gate_bias": True,
    "model.word_projection": True,
    "model.shuffle.discriminator": "pairs",
    "features.fit_duration": False,
    "features.long_videos": "cut",
    "features.pad": True,
    "text.pad": True,
}


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Everything about a training run but its data. docs/training.md describes each key."""

    epochs: PositiveInt = 30
    batch_size: PositiveInt = 32
    accumulate: PositiveInt = 1
    passes: PositiveInt = 1
    sort_batches: bool = True
    min_duration: NonNegativeFloat = 0.0
    domain: str = ""
    seed: Count = 0
    precision: Literal["auto", "fp16", "bf16", "fp32"] = "auto"
    optimizer: Literal["adam", "adamw"] = "adam"
    learning_rate: PositiveFloat = 1e-3
    epsilon: PositiveFloat = 1e-6
    weight_decay: NonNegativeFloat = 1e-4
    warmup_steps: Count = 0
    drop_after: Count = 0
    clip_norm: NonNegativeFloat = 0.0
    average_epochs: NonNegativeFloat = 0.0
    protocol: str = "standard"
    metric: str = "mIoU"
    nms_iou: Annotated[float, Meta(gt=0, lt=1)] = 0.5
    model: ModelOptions = dataclasses.field(default_factory=SpanOptions)
    features: FeatureOptions = dataclasses.field(default_factory=FeatureOptions)
    text: TextOptions = dataclasses.field(default_factory=TextOptions)
    synthetic: SyntheticOptions = dataclasses.field(default_factory=SyntheticOptions)
    # The keys that each domain changes. With any here, and no `domain`, all are trained in turn.
    domains: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict, hash=False)
    cuda_graphs: bool = True
    compile: bool = False
    resident_share: BelowOne = 0.3
    schedule: Literal["constant", "cosine"] = "constant"
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    decay_vectors: bool = True
    each_domain: bool = False

    def without_domains(self) -> "Recipe":
        """The same recipe, for one model on all the queries."""
        return dataclasses.replace(self, domains={})

    def to_toml(self) -> str:
        """A recipe file's text. It has every key, so it means the same whatever the defaults become."""
        tables = options.nest(recipe_keys(self))
        tables["synthetic"] = tables.pop("synthetic")  # last, for `load_stored_recipe`
        return tomli_w.dumps({"format": FORMAT, **tables})


def recipe_keys(recipe: Recipe) -> dict[str, Any]:
    """Every dotted key with its value, as a file has it."""
    keys = {
        key: options.encode(value, f"recipe: {key}")
        for key, value, _ in options.walk(recipe)
        if key != "domains"
    }
    for name, changes in recipe.domains.items():
        keys |= {
            f"domains.{name}.{key}": options.encode(value, f"recipe: {key}") for key, value in changes.items()
        }
    return keys


def recipe_names() -> list[str]:
    """The names of the built-in recipes, sorted."""
    return sorted(path.stem for path in _BUILT_IN.glob("*.toml"))


def load_recipe(recipe: PathLike | Recipe, settings: Mapping[str, Any] | None = None) -> Recipe:
    """Read and check a recipe.

    Args:
        recipe: A built-in recipe's name, a TOML file, or a `Recipe`. The class of a `Recipe`'s model options
            is added to `vtgfast.models.FAMILIES`.
        settings: Values by dotted key, such as `{"model.blocks": 1}`, which override the recipe's.

    Returns:
        The recipe with every key resolved. If `domain` is set, that domain's keys are applied.
    """
    tables: list[Table]
    if isinstance(recipe, Recipe):
        tables = [("recipe", recipe_keys(recipe) | {"model.family": register_family(recipe.model)})]
        options.require_same_classes(recipe, _defaults(_from(*tables[0])))
    else:
        tables = _read(recipe)
    entries = _merge([*tables, ("--set", settings or {})])
    domains: dict[str, Entries] = {}
    for key in [key for key in entries if key.startswith("domains.")]:
        name, _, rest = key.removeprefix("domains.").partition(".")
        if not re.fullmatch(r"[\w-]+", name, re.ASCII) or rest in ("", "domain"):
            raise InputError(f"{entries[key][1]}: {key!r} must be domains.NAME.KEY, with a NAME of one word")
        domains.setdefault(name, {})[rest] = entries.pop(key)

    result = _resolve(entries)
    by_domain = {name: _resolve(_override(entries, changes)) for name, changes in domains.items()}
    if not domains or not result.domain:
        values = {
            name: {key: value for key, value, _ in options.walk(one)} for name, one in by_domain.items()
        }
        changed = {name: {key: values[name][key] for key in domains[name]} for name in domains}
        return dataclasses.replace(result, domains=changed)
    if result.domain not in domains:
        raise InputError(
            f"{entries['domain'][1]}: domain cannot be {result.domain!r}; choose from {', '.join(domains)}"
        )
    return by_domain[result.domain]


def load_stored_recipe(path: Path) -> Recipe:
    """A run's. Keys that are newer than the run take their defaults, but keys that were lost must not."""
    # Every release has written this key after all others, but for the domains' in the earliest.
    if "synthetic.tokens" not in _from(*_read(path)[-1]):
        raise DamagedError(
            f"{path}: the file is damaged (its last lines, down to synthetic.tokens, are missing); "
            "restore it from a copy"
        )
    return load_recipe(path)


def _merge(tables: Sequence[Table]) -> Entries:
    """The keys of all the tables, later ones over earlier ones."""
    flat: Entries = {}
    for source, table in tables:
        flat |= _from(source, table)
    # A field's own value may be a table, which only the family's fields tell from a table of keys.
    fields = [key for key, _, _ in options.walk(_defaults(flat)) if key != "domains"]
    domains = {key.split(".")[1] for key in flat if key.startswith("domains.")}
    leaves = {*fields, *(f"domains.{name}.{key}" for name in domains for key in fields)}
    return functools.reduce(_override, (_from(source, table, leaves) for source, table in tables), {})


def _override(base: Entries, changes: Entries) -> Entries:
    """A changed key also changes in every domain that has a value of its own.

    Switching `model.released` on changes the keys that go with it, unless `changes` gives them too.
    """
    switch = "model.released"
    was_on, now_on = (switch in entries and entries[switch][0] is True for entries in (base, changes))
    if now_on and not was_on:
        # The switch goes first, so that it is the key named if the model has no such thing.
        changes = _from(changes[switch][1], {switch: True} | _RELEASED) | changes
    inner = {key: key.split(".", 2)[-1] for key in base if key.startswith("domains.")}
    return base | {key: changes[name] for key, name in inner.items() if name in changes} | changes


def _defaults(entries: Entries) -> Recipe:
    family, source = entries.get("model.family", ("span", ""))
    kind = find_family(family, source)
    try:
        return Recipe(model=kind(family=family))
    except TypeError as error:
        raise InputError(f"{source}: every field of {kind.__name__} needs a default ({error})") from None


def _resolve(entries: Entries) -> Recipe:
    defaults, values = _defaults(entries), {}
    known = {key: kind for key, _, kind in options.walk(defaults, tables=True) if key != "domains"}
    for key, (value, source) in entries.items():
        if key not in known:
            elsewhere = [k for k in known if k.rpartition(".")[2] == key.rpartition(".")[2]]
            hint = f"did you mean {elsewhere[0]!r}?" if elsewhere else suggest(key, known)
            raise InputError(f"{source}: {key!r} is not a recipe key; {hint}")
        # Through what the run's file will hold, so that it reads back as the same value.
        where = f"{source}: {key}"
        values[key] = options.decode(options.encode(value, where), known[key], where)
    result = options.replace(defaults, values)

    def require(key: str, value: str, choices: Sequence[str]) -> None:
        if value not in choices:
            source = entries.get(key, entries.get("protocol", ("", "recipe")))[1]
            raise InputError(f"{source}: {key} cannot be {value!r}; choose from {', '.join(choices)}")

    require("protocol", result.protocol, list(PROTOCOLS))
    protocol = PROTOCOLS[result.protocol]
    if conflict := result.model.conflict(protocol.windows, result.features.layers > 0):
        raise InputError(f"recipe: {conflict}")
    if result.features.pad and result.features.long_videos != "cut":
        raise InputError("recipe: features.pad needs features.long_videos=cut")
    require("metric", result.metric, protocol.metrics)
    return result


def parse_setting(setting: str) -> tuple[str, Any]:
    """KEY=VALUE, where the value is TOML, or else text that needs no quotes."""
    key, equals, value = setting.partition("=")
    if not equals:
        raise InputError(f"--set takes KEY=VALUE, not {setting!r}")
    try:
        return key.strip(), tomllib.loads(f"value = {value}")["value"]
    except (ValueError, RecursionError):
        return key.strip(), value.strip()


def _from(source: str, table: Mapping[str, Any], leaves: Container[str] = ()) -> Entries:
    with located(source):
        return {key: (value, source) for key, value in options.flatten(table, leaves)}


def _read(recipe: PathLike) -> list[Table]:
    """The file's keys, after those of its `base`."""
    name, names = os.fspath(recipe), recipe_names()
    path = _BUILT_IN / f"{name}.toml" if name in names else Path(name)
    if not path.exists():
        raise InputError(f"{name}: no such file or built-in recipe; {suggest(name, names)}")
    text = read_text(path)
    try:
        # Stored runs may spell an emoji as JSON does, in two escapes that TOML refuses.
        table = tomllib.loads(_SURROGATE_PAIR.sub(lambda pair: pair[1] or json.loads(f'"{pair[0]}"'), text))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name}: not valid TOML: {error}") from None
    if not table:
        raise InputError(f"{name}: the recipe is empty")
    require_version(name, {"format": table.pop("format", FORMAT)}, "format", FORMAT)
    base = table.pop("base", None)
    if base is not None and base not in names:
        raise InputError(f"{name}: base {brief(base)} is not a built-in recipe; {suggest(str(base), names)}")
    return [*([] if base is None else _read(base)), (name, table)]
