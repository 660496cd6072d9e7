from tests.support.contract import GradientContract
from tests.support.ops.conv_pyramid import OP


class TestContract(GradientContract):
    op = OP
