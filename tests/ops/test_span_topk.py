from tests.support.contract import SelectionContract
from tests.support.ops.span_topk import OP


class TestContract(SelectionContract):
    op = OP
