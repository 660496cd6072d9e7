import pytest
import torch

from vtgfast.nn import ConvPyramid


def test_each_level_is_its_own_stages_applied_to_the_input():
    torch.manual_seed(0)
    module, x = ConvPyramid(6, (1, 4, 2)), torch.randn(2, 11, 6)
    found = module(x, torch.tensor([11, 5]))
    assert found.sizes == (11, 2, 5)
    assert [int(mask[1].sum()) for mask in found.mask.split(found.sizes, 1)] == [5, 1, 2]
    for stages, level in zip(module.levels, found.features[0].split(found.sizes), strict=True):
        expected = x[0]
        for stage in stages:
            expected = stage.norm(stage.conv(expected.T).T).relu()
        torch.testing.assert_close(level, expected.relu())


@pytest.mark.parametrize("strides", [(), (0,), (1, 3)])
def test_strides_are_powers_of_two(strides):
    with pytest.raises(ValueError, match="powers of two"):
        ConvPyramid(4, strides)
