import pytest

from vtgfast.nn import WordGate


@pytest.mark.parametrize("name", ["frame_size", "word_size"])
@pytest.mark.parametrize("size", [0, -1, 1.5])
def test_sizes_are_at_least_one(name, size):
    with pytest.raises((ValueError, TypeError), match=name):
        WordGate(**{"frame_size": 4, "word_size": 4} | {name: size})
