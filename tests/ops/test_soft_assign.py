from tests.support.contract import GradientContract
from tests.support.ops.soft_assign import OP


class TestContract(GradientContract):
    op = OP
