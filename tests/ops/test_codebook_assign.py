from tests.support.contract import GradientContract
from tests.support.ops.codebook_assign import OP


class TestContract(GradientContract):
    op = OP
