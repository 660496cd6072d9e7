from tests.support.contract import SelectionContract
from tests.support.ops.temporal_nms import OP


class TestContract(SelectionContract):
    op = OP
