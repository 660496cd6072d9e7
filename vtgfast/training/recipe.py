"""Recipes: everything about a training run but its data."""

import dataclasses
import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from vtgfast.data.errors import InputError, suggest
from vtgfast.data.features import FeatureOptions
from vtgfast.data.files import PathLike, read_lines
from vtgfast.data.synthetic import SyntheticOptions
from vtgfast.data.words import TextOptions
from vtgfast.metrics.protocols import PROTOCOLS
from vtgfast.models import FAMILIES, ModelOptions, SpanOptions
from vtgfast.training import schema

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT = 1
Entries = dict[str, tuple[Any, str]]  # each dotted key's value, and where it came from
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
    epochs: int = dataclasses.field(default=30, metadata={"min": 1})
    batch_size: int = dataclasses.field(default=32, metadata={"min": 1})
    accumulate: int = dataclasses.field(default=1, metadata={"min": 1})
    passes: int = dataclasses.field(default=1, metadata={"min": 1})
    sort_batches: bool = True
    min_duration: float = 0.0
    domain: str = ""
    seed: int = 0
    precision: Literal["auto", "fp16", "bf16", "fp32"] = "auto"
    optimizer: Literal["adam", "adamw"] = "adam"
    learning_rate: float = dataclasses.field(default=1e-3, metadata={"above": 0})
    epsilon: float = dataclasses.field(default=1e-6, metadata={"above": 0})
    weight_decay: float = 1e-4
    warmup_steps: int = 0
    drop_after: int = 0
    clip_norm: float = 0.0
    average_epochs: float = 0.0
    protocol: str = "standard"
    metric: str = "mIoU"
    nms_iou: float = dataclasses.field(default=0.5, metadata={"above": 0, "below": 1})
    model: ModelOptions = dataclasses.field(default_factory=SpanOptions)
    features: FeatureOptions = dataclasses.field(default_factory=FeatureOptions)
    text: TextOptions = dataclasses.field(default_factory=TextOptions)
    synthetic: SyntheticOptions = dataclasses.field(default_factory=SyntheticOptions)
    # The keys that each domain changes. With any here, and no `domain`, all are trained in turn.
    domains: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict, hash=False)

    def without_domains(self) -> "Recipe":
        return dataclasses.replace(self, domains={})

    def to_toml(self) -> str:
        """Every key, so that the file means the same whatever the defaults become."""
        lines, table = [f"format = {FORMAT}"], ""
        for key, value in schema.keys(self):
            prefix, _, name = key.rpartition(".")
            if prefix != table:
                lines.append(f"\n[{(table := prefix)}]")
            lines.append(f"{name} = {json.dumps(value)}")
        return "\n".join(lines) + "\n"


def recipe_names() -> list[str]:
    """The built-in recipes."""
    return sorted(path.stem for path in _BUILT_IN.glob("*.toml"))


def load_recipe(recipe: PathLike | Recipe, settings: Mapping[str, Any] | None = None) -> Recipe:
    """A built-in recipe by name, or a TOML file, with `settings` such as `{"model.blocks": 1}` on top."""
    entries = _from("recipe", dict(schema.keys(recipe))) if isinstance(recipe, Recipe) else _read(recipe)
    entries = _override(entries, _from("--set", settings or {}))
    domains: dict[str, Entries] = {}
    for key in [key for key in entries if key.startswith("domains.")]:
        name, _, rest = key.removeprefix("domains.").partition(".")
        if not re.fullmatch(r"[\w-]+", name, re.ASCII) or rest in ("", "domain"):
            raise InputError(f"{entries[key][1]}: {key!r} must be domains.NAME.KEY, with a NAME of one word")
        domains.setdefault(name, {})[rest] = entries.pop(key)

    result = _resolve(entries)
    by_domain = {name: _resolve(_override(entries, changes)) for name, changes in domains.items()}
    if not domains or not result.domain:
        changed = {
            name: {key: dict(schema.keys(by_domain[name]))[key] for key in domains[name]} for name in domains
        }
        return dataclasses.replace(result, domains=changed)
    if result.domain not in domains:
        raise InputError(
            f"{entries['domain'][1]}: domain cannot be {result.domain!r}; choose from {', '.join(domains)}"
        )
    return by_domain[result.domain]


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


def _resolve(entries: Entries) -> Recipe:
    family, source = entries.get("model.family", ("span", ""))
    if not isinstance(family, str) or family not in FAMILIES:
        raise InputError(f"{source}: model.family {family!r} is unknown; {suggest(str(family), FAMILIES)}")
    result = Recipe(model=FAMILIES[family](family))
    known = [key for key, _ in schema.keys(result)]
    for key, (value, source) in entries.items():
        if key not in known:
            elsewhere = [k for k in known if k.rpartition(".")[2] == key.rpartition(".")[2]]
            hint = f"did you mean {elsewhere[0]!r}?" if elsewhere else suggest(key, known)
            raise InputError(f"{source}: {key!r} is not a recipe key; {hint}")
        result = schema.assign(result, key.split("."), value, f"{source}: {key}")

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
    except tomllib.TOMLDecodeError:
        return key.strip(), value.strip()


def _from(source: str, table: Mapping[str, Any]) -> Entries:
    return {key: (value, source) for key, value in schema.flatten(table)}


def _read(recipe: PathLike) -> Entries:
    name, names = os.fspath(recipe), recipe_names()
    path = _BUILT_IN / f"{name}.toml" if name in names else Path(name)
    if not path.exists():
        raise InputError(f"{name}: no such file or built-in recipe; {suggest(name, names)}")
    try:
        table = tomllib.loads("".join(read_lines(path)))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{name}: not valid TOML: {error}") from None
    if not table:
        raise InputError(f"{name}: the recipe is empty")
    if (version := table.pop("format", FORMAT)) != FORMAT:
        advice = "; upgrade vtgfast" if isinstance(version, int) and version > FORMAT else ""
        raise InputError(
            f"{name}: the recipe has format {version!r}, but this vtgfast reads format {FORMAT}{advice}"
        )
    base = table.pop("base", None)
    if base is not None and base not in names:
        raise InputError(f"{name}: base {base!r} is not a built-in recipe; {suggest(str(base), names)}")
    return _override({} if base is None else _read(base), _from(name, table))
