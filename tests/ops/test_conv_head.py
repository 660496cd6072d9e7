import torch

from tests.support.contract import GradientContract, check, on
from tests.support.integration import Integration
from tests.support.ops.conv_head import OP
from vtgfast.ops.conv_head import conv_head


class TestContract(GradientContract, Integration):
    op = OP


def test_worked_example(target):
    # The hidden layer is relu(x - 1) = [0, 1, 3, -, 15]. Point 2 starts a level, and point 3 is padding.
    x, hidden, shift, taps, bias = on(
        target, [[[0.0], [2], [4], [8], [16]]], [[[0.0, 1, 0]]], [-1.0], [[[1.0, 10, 100]]], [0.5]
    )
    levels, mask = on(target, [0, 0, 1, 1, 1], [[1, 1, 1, 0, 1]])
    found = conv_head(x, hidden, shift, taps, bias, levels, mask=mask)
    assert found.flatten().tolist() == [100.5, 10.5, 30.5, 0, 150.5]


def test_threads_share_one_long_sample(target):
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        check(OP, target, B=1, M=700, D=40, mask=None)
    finally:
        torch.set_num_threads(threads)
