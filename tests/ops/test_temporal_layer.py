import pytest
import torch

from tests.support.contract import GradientContract, check
from tests.support.integration import Integration
from tests.support.ops.temporal_layer import OP
from tests.support.running import Results, arguments, detached, gradients, upstream_gradients


class TestContract(GradientContract, Integration):
    op = OP


@pytest.fixture
def _threads_restored():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def test_heads_narrower_than_any_vector(target):
    check(OP, target, heads=5, head=3)


def test_no_real_word(target):
    check(OP, target, word_mask="empty")


@pytest.mark.usefixtures("_threads_restored")
@pytest.mark.parametrize(
    "recipe", [OP.threaded, {"B": 1, "T": 600, "head": 24, "mask": None}], ids=["groups", "one_sample"]
)
@pytest.mark.parametrize("threads", [(1, 3), (2, 1)], ids=str)
def test_the_two_passes_may_have_other_thread_counts(target, recipe, threads):
    case = OP.case(**recipe)
    tensors = arguments(case, target.device)
    torch.set_num_threads(threads[0])
    outputs = OP.bind(OP.public, case)(tensors)
    torch.set_num_threads(threads[1])
    found = gradients(case, tensors, outputs, upstream_gradients(case, outputs))
    OP.judge(case, Results(detached(outputs), found), target.device)
