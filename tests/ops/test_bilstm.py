import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import vtgfast
from tests.support.contract import GradientContract, check, on
from tests.support.gpu import OnGpu
from tests.support.integration import Integration
from tests.support.ops.bilstm import OP, torch_lstm
from tests.support.targets import only


class TestContract(GradientContract, Integration, OnGpu):
    op = OP


def _module_and_input(target, layers=2, dropout=0.0):
    torch.manual_seed(0)
    module = vtgfast.nn.BiLSTM(10, 12, layers, dropout).to(target.device)
    return module, torch.randn(4, 7, 10).to(target.device)


def test_state_dict_and_first_weights_match_pytorch():
    torch.manual_seed(0)
    ours = vtgfast.nn.BiLSTM(10, 12, num_layers=3).state_dict()
    torch.manual_seed(0)
    theirs = torch_lstm(10, 12, 3).state_dict()
    assert list(ours) == list(theirs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_the_module_matches_a_packed_lstm(target):
    module, x = _module_and_input(target)
    theirs, lengths = torch_lstm(10, 12, 2).to(target.device), [3, 7, 1, 3]
    module.load_state_dict(theirs.state_dict())
    packed, states = theirs(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
    expected = pad_packed_sequence(packed, batch_first=True)[0], states
    for given in (lengths, torch.tensor(lengths), *on(target, lengths, dtype=torch.int32)):
        torch.testing.assert_close(module(x, given), expected)
    torch.testing.assert_close(module(x), theirs(x))


@pytest.mark.parametrize(
    ("shape", "lengths", "hidden"),
    [((5, 9), [9, 0, 4, 1, 9], 13), ((2, 3), None, 1), ((2, 3), [0, 0], 4), ((40, 24), None, 32)],
    ids=["ragged", "even", "empty", "chunks-and-threads"],
)
def test_a_source_is_a_gather(target, shape, lengths, hidden):
    torch.manual_seed(0)
    module = vtgfast.nn.BiLSTM(10, hidden, 2).to(target.device)
    x, source = torch.randn(4, 7, 10), torch.randint(21, shape)
    x[3] = torch.nan  # only the padding names these
    if lengths:
        source[torch.arange(shape[1]) >= torch.tensor(lengths)[:, None]] = 27
    x, source = x.to(target.device).requires_grad_(), source.to(target.device)
    results = []
    for output, states in (module(x, lengths, source=source), module(x.flatten(0, 1)[source], lengths)):
        total = sum(part.sin().sum() for part in (output, *states))
        results.append((output, states, torch.autograd.grad(total, [x, *module.parameters()])))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    with torch.no_grad():
        torch.testing.assert_close(module(x, lengths, source=source)[0], results[0][0])


def test_a_source_passes_opcheck():
    module, x = vtgfast.nn.BiLSTM(3, 4), torch.randn(1, 5, 3, requires_grad=True)
    arguments = x, torch.tensor([2, 1]), list(module.parameters()), 0.0, True, None, torch.randint(5, (2, 3))
    torch.library.opcheck(torch.ops.vtgfast.bilstm.default, arguments)


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ([[0]], TypeError, "source must be a tensor"),
        (torch.zeros(1, 2), TypeError, "source must hold int64"),
        (torch.tensor([0]), ValueError, "source must have shape"),
        (torch.tensor([[0, 6]]), ValueError, "source must lie between 0 and 5, but one is 6"),
        (torch.tensor([[-1, 0]]), ValueError, "but one is -1"),
        (torch.tensor([[0], [1]]), ValueError, "lengths must"),
    ],
)
def test_a_wrong_source_is_named(source, error, message):
    with pytest.raises(error, match=message):
        vtgfast.nn.BiLSTM(3, 4)(torch.zeros(2, 3, 3), [2], source=source)


def test_lengths_of_zero_give_zeros(target):
    module, x = _module_and_input(target)
    x = torch.full_like(x, torch.nan).requires_grad_()
    output, states = module(x, [0, 0, 0, 0])
    sum(result.sum() for result in (output, *states)).backward()
    for result in (output, *states, x.grad, *(weight.grad for weight in module.parameters())):
        assert not result.any()


@pytest.mark.parametrize("uses", [("output",), ("h_n",), ("c_n",)], ids="".join)
def test_each_output_alone(target, uses):
    check(OP, target, uses=uses, layers=2)


def test_wide_input(target):
    check(OP, target, T=4, D=1030)


def test_wide_state(target):
    check(OP, target, T=3, H=257)


def test_dropout_acts_between_layers_and_in_training_only(target):
    module, x = _module_and_input(target, dropout=0.5)
    plain = _module_and_input(target)[0]
    expected, (expected_h, _) = plain(x)
    dropped, (dropped_h, _) = module(x)
    assert dropped.all()
    assert not torch.allclose(dropped, expected)
    assert not torch.equal(dropped, module(x)[0])
    torch.testing.assert_close(dropped_h[:2], expected_h[:2])
    torch.testing.assert_close(module.eval()(x)[0], expected)

    single = _module_and_input(target, layers=1, dropout=0.5)[0]
    torch.testing.assert_close(single(x), single.eval()(x))


def test_changed_weights_take_effect(target):
    module, x = _module_and_input(target)
    theirs = torch_lstm(10, 12, 2).to(target.device)
    with torch.no_grad():
        module(x)
        for ours, new in zip(module.parameters(), theirs.parameters(), strict=True):
            ours.data.copy_(new)  # which leaves the version counter alone
        torch.testing.assert_close(module(x), theirs(x))


@only(lambda target: target.first_of_its_kind and target.fused)
def test_the_module_compiles(target):
    module, x = _module_and_input(target)
    lengths = torch.tensor([3, 7, 0, 3])
    torch._dynamo.reset()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x, lengths), module(x, lengths))


@pytest.mark.parametrize("needs", [None, ("h_0",), ("c_0",), ("weight_hh_l0_reverse",), ()], ids=str)
def test_an_initial_state(target, needs):
    check(OP, target, state=True, layers=2, needs=needs)


@only(lambda target: target.backend == "cpu")
def test_an_initial_state_on_four_threads(target):
    threads = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        check(OP, target, **OP.threaded, state=True)
    finally:
        torch.set_num_threads(threads)


def test_the_module_takes_a_state_as_pytorchs_does():
    theirs, ours = torch_lstm(8, 4, 2), vtgfast.nn.BiLSTM(8, 4, 2)
    ours.load_state_dict(theirs.state_dict())
    x, state = torch.randn(2, 5, 8), tuple(torch.randn(2, 4, 2, 4))
    for module in (ours, vtgfast.nn.freeze(ours)):
        for found in (module(x, state), module(x, hx=state), module(x, (5, 5), hx=list(state))):
            torch.testing.assert_close(found, theirs(x, state))
        assert all(map(torch.equal, module(x, [0, 0], hx=state)[1], state))
        with pytest.raises(ValueError, match=r"c_0 must have shape \[4, 2, 4\]"):
            module(x, (state[0], state[1][:2]))
        with pytest.raises(TypeError, match="hx, the initial state, must be a pair"):
            module(x, hx=state[0])
