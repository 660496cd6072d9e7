"""Hypothesis strategies for recipes. Each list starts with its hardest entry, which is tried first."""

import math
import os
import zlib

from hypothesis import given, seed, settings
from hypothesis import strategies as st

from tests.support.cases import LAYOUTS, MASK_DTYPES

BATCHES = (3, 1, 2, 5)
EDGES = (33, 1, 2, 7, 8, 9, 15, 16, 17, 31, 32, 63, 64, 65, 127, 128, 129, 255, 256, 257)
WIDTHS = (*EDGES, 515, 1030)


def thorough():
    """Whether this is a run with --full."""
    return settings.get_current_profile_name() == "full"


def choice(pinned, key, values):
    return st.just(pinned[key]) if key in pinned else st.sampled_from(values)


@st.composite
def sizes(draw, pinned, budget, cost, **axes):
    """A size for each axis, drawn in any order so that each may be the long one, within a budget."""
    chosen = {name: pinned.get(name, min(values)) for name, values in axes.items()}
    for name in draw(st.permutations([name for name in axes if name not in pinned])):
        affordable = [size for size in axes[name] if cost(**chosen | {name: size}) <= budget]
        chosen[name] = draw(st.sampled_from(affordable or [chosen[name]]))
    return chosen


@st.composite
def recipes(draw, target, pinned, sizes, **choices):
    """`sizes`, one of each of `choices`, and a way to hand the tensors over."""
    # On a GPU, Triton compiles anew for a misaligned pointer; one test of its own covers that.
    layouts = [layout for layout in LAYOUTS if not (target.on_gpu and layout == "misaligned")]
    choices |= {"layout": layouts, "mask_dtype": MASK_DTYPES, "padding": (math.nan, math.inf, -6e4)}
    recipe = draw(sizes) | {key: draw(choice(pinned, key, values)) for key, values in choices.items()}
    return pinned | recipe | {"seed": draw(st.integers(0, 2**16))}


def for_all(strategy, target, check, effort=1.0):
    """Call `check` on as many examples as the profile and the target's speed allow."""
    share = 0.06 if target.interpreted else 0.4 if target.on_gpu or not target.fused else 0.6
    examples = max(2, round(settings().max_examples * share * effort))

    # Seeded by the test's name, or every dtype and target would see the same examples.
    @seed(zlib.crc32(os.environ.get("PYTEST_CURRENT_TEST", "").rpartition("::")[2].encode()))
    @settings(max_examples=examples)
    @given(strategy)
    def holds(example):
        check(example)

    holds()
