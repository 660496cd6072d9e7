from tests.support.contract import GradientContract
from tests.support.ops.bilstm import OP


class TestContract(GradientContract):
    op = OP
