from tests.support.contract import SelectionContract
from tests.support.ops.span_argmax import OP


class TestContract(SelectionContract):
    op = OP
