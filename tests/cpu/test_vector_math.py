"""The error bounds that vector_math.h and docs/backends.md state."""

import math

import pytest
import torch
from torch.utils.dlpack import to_dlpack

# Units in the last place, and the size under which a result may be 0.
BOUNDS = {"exp": (1.5, 1.7e-38), "sigmoid": (3.0, 1.2e-38), "tanh": (4.0, 0.0)}
LIMITS = {"exp": (0, 1, math.inf), "sigmoid": (0, 0.5, 1), "tanh": (-1, 0, 1)}


def apply(kernels, name, x):
    y = torch.full_like(x, torch.nan)
    getattr(kernels, name)(to_dlpack(x), to_dlpack(y))
    return y


def bits(number):
    return torch.tensor(number).view(torch.int32).item()


def floats_between(low, high, step):
    """Every `step`-th float32 of either sign whose size is in [low, high), a million at a time."""
    for first in range(bits(low), bits(high), step << 19):
        last = min(first + (step << 19), bits(high))
        x = torch.arange(first, last, step, dtype=torch.int32).view(torch.float32)
        yield torch.cat([x, -x])


def worst_error(kernels, name, x):
    exact, found = getattr(torch, name)(x.double()), apply(kernels, name, x).double()
    unit = torch.exp2(exact.abs().clamp(min=2.0**-126).log2().floor() - 23)
    flushed = (found == 0) & (exact.abs() < BOUNDS[name][1])
    overflowed = (found == math.inf) & (exact.float() == math.inf)
    return ((found - exact).abs() / unit).masked_fill(flushed | overflowed, 0).max().item()


@pytest.mark.parametrize("step", [2039, pytest.param(53, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", BOUNDS)
def test_error_over_all_magnitudes(kernels, isa, name, step):
    for x in floats_between(2.0**-126, math.inf, step):
        assert worst_error(kernels, name, x) <= BOUNDS[name][0]


@pytest.mark.parametrize("name", BOUNDS)
def test_error_on_every_float_near_overflow_and_underflow(kernels, isa, name):
    for x in floats_between(86.5, 90.0, 1):
        assert worst_error(kernels, name, x) <= BOUNDS[name][0]


@pytest.mark.parametrize("name", BOUNDS)
def test_special_values(kernels, isa, name):
    found = apply(kernels, name, torch.tensor([-math.inf, 0.0, math.inf, math.nan]))
    assert tuple(found[:3].tolist()) == LIMITS[name]
    assert found[3].isnan()


def test_a_partial_vector_writes_only_its_own_lanes(kernels, isa):
    for count in range(1, 35):
        x, y = torch.linspace(-3, 3, count), torch.full((count + 17,), 7.0)
        kernels.tanh(to_dlpack(x), to_dlpack(y[1 : count + 1]))
        torch.testing.assert_close(y[1 : count + 1], x.tanh())
        assert y[0] == 7
        assert (y[count + 1 :] == 7).all()
