from tests.support.contract import GradientContract
from tests.support.ops.word_gate import OP


class TestContract(GradientContract):
    op = OP
