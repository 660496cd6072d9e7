"""Choosing a back end, and what importing the package loads."""

import contextlib
import os
import subprocess
import sys
import sysconfig
import threading
import warnings
from types import SimpleNamespace

import pytest
import torch

import vtgfast
from tests.support.integration import KernelCalls
from tests.support.ops import ALL
from tests.support.running import run
from vtgfast.ops import backends, native, requirements

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def _nothing_forced(monkeypatch):
    monkeypatch.delenv("VTGFAST_BACKEND", raising=False)


@pytest.fixture
def _another_machine():
    def forget():
        for cached in (backends.why_missing, backends._choose):
            cached.cache_clear()
        backends._warned.clear()

    forget()
    yield
    forget()


@pytest.fixture
def _no_build(monkeypatch, _another_machine):
    monkeypatch.setattr(native, "_load", lambda: "the compiled module did not load")


@pytest.fixture
def machine(monkeypatch, tmp_path, _another_machine, without_interpreter):
    """Mocks a machine with a GPU. By default both of its back ends can run."""
    pytest.importorskip("triton")

    def mock(card=(8, 0), built=(80,), toolkit=(12, 4), driver=(12, 4), files=("gcc", "Python.h"), cc=None):
        for name in files:
            (tmp_path / name).touch(0o755)
        binary = SimpleNamespace(cuda=SimpleNamespace(architectures=built, toolkit=toolkit))
        monkeypatch.setattr(native, "_load", lambda: binary)
        monkeypatch.setattr(requirements, "driver_version", lambda: driver)
        monkeypatch.setattr(sysconfig, "get_paths", lambda scheme: {"include": str(tmp_path)})
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: card)
        monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: True)
        monkeypatch.setenv("PATH", str(tmp_path))
        for variable in ("CC", "CPATH", "C_INCLUDE_PATH"):
            monkeypatch.delenv(variable, raising=False)
        if cc:
            monkeypatch.setenv("CC", cc)

    return mock


def backend_of_a_call(device="cpu", dtype=torch.float32):
    scores = torch.tensor([[1.0, 2, 3]], device=device, dtype=dtype)
    with KernelCalls() as calls:
        assert vtgfast.span_argmax(scores, scores).score.item() == 5
    return calls.seen.pop()[1] if calls.seen else "reference"


def test_the_cpu_kernels_are_built_and_are_the_default():
    assert native.why_missing() is None
    assert backend_of_a_call() == "cpu"


def test_float64_takes_no_kernel():
    with vtgfast.use_backend("cpu"):
        assert backend_of_a_call(dtype=torch.float64) == "reference"


def test_use_backend_nests_and_ends_with_its_block():
    with vtgfast.use_backend("reference"):
        with pytest.raises(ZeroDivisionError), vtgfast.use_backend("cpu"):  # noqa: PT012
            assert backend_of_a_call() == "cpu"
            raise ZeroDivisionError
        assert backend_of_a_call() == "reference"
    assert backend_of_a_call() == "cpu"


def test_use_backend_leaves_other_threads_alone():
    seen = []
    with vtgfast.use_backend("reference"):
        thread = threading.Thread(target=lambda: seen.append(backend_of_a_call()))
        thread.start()
        thread.join()
    assert seen == ["cpu"]


def test_the_variable_forces_a_back_end_and_use_backend_overrules_it(monkeypatch):
    monkeypatch.setenv("VTGFAST_BACKEND", "reference")
    assert backend_of_a_call() == "reference"
    for name in ("cpu", "auto"):
        with vtgfast.use_backend(name):
            assert backend_of_a_call() == "cpu"


def test_the_variable_is_read_from_an_environment_that_was_replaced(monkeypatch):
    monkeypatch.setattr(os, "environ", {**os.environ, "VTGFAST_BACKEND": "reference"})
    assert backend_of_a_call() == "reference"


def test_a_compiled_function_follows_use_backend():
    graphs, scores = [], torch.tensor([[1.0, 2, 3]])

    def record(graph, inputs):
        graphs.append(graph.code)
        return graph

    torch._dynamo.reset()
    compiled = torch.compile(lambda x: vtgfast.span_argmax(x, x).score, backend=record, fullgraph=True)
    for name in ("cpu", "reference"):
        with vtgfast.use_backend(name):
            assert compiled(scores).item() == 5
        assert f"'{name}@" in graphs[-1]


def test_ops_without_the_forced_back_end_keep_auto():
    pytest.importorskip("triton")
    assert backends.choose("bilstm", CPU, torch.float32, "triton") == "cpu"


def test_unknown_names_are_refused(monkeypatch):
    with pytest.raises(ValueError, match=r"'fast'.*reference"), vtgfast.use_backend("fast"):
        pass
    monkeypatch.setenv("VTGFAST_BACKEND", "fast")
    with pytest.raises(ValueError, match="VTGFAST_BACKEND"):
        backend_of_a_call()


@pytest.mark.usefixtures("_no_build")
@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_forcing_a_missing_build_raises(monkeypatch, name):
    with pytest.raises(RuntimeError, match="did not load"), vtgfast.use_backend(name):
        pass
    monkeypatch.setenv("VTGFAST_BACKEND", name)
    with pytest.raises(RuntimeError, match="did not load"):
        backend_of_a_call()


@pytest.mark.usefixtures("_no_build")
def test_auto_warns_once_when_it_falls_back():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert backend_of_a_call() == backend_of_a_call() == "reference"
        vtgfast.nn.BiLSTM(2, 2)(torch.zeros(1, 2, 2))
    (warning,) = caught
    assert "falls back" in str(warning.message)
    assert "did not load" in str(warning.message)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
@pytest.mark.usefixtures("_no_build", "without_interpreter")
def test_forcing_a_missing_device_raises():
    pytest.importorskip("triton")
    with pytest.raises(RuntimeError, match="no GPU"), vtgfast.use_backend("triton"):
        pass


@pytest.mark.parametrize(
    ("setup", "reason"),
    [
        ({}, None),
        ({"files": ("clang", "Python.h")}, None),
        ({"files": ("mine", "Python.h"), "cc": "mine"}, None),
        ({"files": ("Python.h",)}, "C compiler, and gcc or clang was not found"),
        ({"cc": "absent"}, "absent was not found"),
        ({"files": ("gcc",)}, "Python.h"),
        ({"card": (7, 5), "built": (75,)}, "8.0 or later"),
    ],
    ids=str,
)
def test_triton_is_taken_only_where_it_can_start(machine, setup, reason):
    machine(**setup)
    assert backends.choose("word_gate", GPU, torch.float16) == ("cuda" if reason else "triton")
    with pytest.raises((RuntimeError, ValueError), match=reason) if reason else contextlib.nullcontext():
        assert backends.choose("word_gate", GPU, torch.float16, "triton") == "triton"


@pytest.mark.parametrize(
    ("setup", "reason"),
    [
        ({"card": (8, 6)}, None),
        ({"card": (9, 0)}, None),  # through PTX
        ({"driver": (12, 0)}, None),
        ({"driver": None}, None),
        ({"built": (80, 90), "card": (8, 9)}, None),
        ({"built": (90,)}, "built for compute capability 9.0, not 8.0.*VTGFAST_CUDA_ARCHS=80"),
        ({"built": (86,)}, "8.6, not 8.0"),
        ({"built": (75, 90)}, "7.5, 9.0, not 8.0"),
        ({"built": (120,), "card": (10, 0)}, "12.0, not 10.0"),
        ({"toolkit": (13, 0)}, "CUDA 13.0, and the driver has only 12.4"),
        ({"card": (9, 0), "driver": (12, 2)}, "CUDA 12.4, and the driver has only 12.2"),
        ({"card": (7, 0)}, "7.5 or later"),
    ],
    ids=str,
)
def test_cuda_is_taken_only_where_its_binary_can_start(machine, setup, reason):
    machine(files=(), **setup)
    with pytest.warns(RuntimeWarning, match=reason) if reason else contextlib.nullcontext():
        assert backends.choose("word_gate", GPU, torch.float16) == ("reference" if reason else "cuda")
    with pytest.raises(ValueError, match=reason) if reason else contextlib.nullcontext():
        assert backends.choose("word_gate", GPU, torch.float16, "cuda") == "cuda"


def test_bfloat16_products_take_the_reference_below_sm_80(machine):
    machine(card=(7, 5), built=(75,))
    with pytest.warns(RuntimeWarning, match="bfloat16 products") as caught:
        chosen = backends.describe(GPU, torch.bfloat16)
    assert len(caught) == 1
    assert {op for op, name in chosen.items() if name != "reference"} == {"span_argmax"}
    assert backends.choose("soft_assign", GPU, torch.float16) == "cuda"
    with pytest.raises(ValueError, match="bfloat16 products"):
        backends.choose("soft_assign", GPU, torch.bfloat16, "cuda")


def test_the_binary_says_what_it_was_built_for():
    kernels = getattr(native.module(), "cuda", None)
    if kernels is None:
        pytest.skip("needs a build with nvcc")
    assert min(kernels.architectures) >= 75
    assert (11, 0) <= kernels.toolkit < (99, 0)


@pytest.mark.gpu
def test_the_driver_is_as_new_as_pytorch_needs():
    assert requirements.driver_version()[0] >= int(torch.version.cuda.partition(".")[0])


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "device"), [("cpu", "cuda"), ("triton", "cpu"), ("cuda", "cpu")])
def test_a_forced_back_end_refuses_another_device(name, device):
    with vtgfast.use_backend(name), pytest.raises(ValueError, match=f"cannot take tensors on {device}"):
        backend_of_a_call(device)


@pytest.mark.gpu
@pytest.mark.parametrize("op", [op for op in ALL if op.name != "bilstm"], ids=lambda op: op.name)
def test_deterministic_mode_repeats_on_a_gpu(monkeypatch, op):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    case = op.case(**op.threaded)
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (run(op.bind(op.public, case), case, "cuda") for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(first.named(), second.named(), rtol=0, atol=0)
    op.judge(case, first, "cuda")


def test_importing_loads_neither_the_gpu_compiler_nor_the_training_layer():
    script = "import sys, torch; old = set(sys.modules); import vtgfast; print(*set(sys.modules) - old)"
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    loaded = set(done.stdout.split())
    assert "vtgfast.ops.word_gate" in loaded
    layers = ("kernels", "models", "data", "metrics", "training", "video", "reports", "cli")
    assert not loaded & {f"vtgfast.{layer}" for layer in layers}
    packages = {name.partition(".")[0] for name in loaded} - set(sys.stdlib_module_names)
    assert packages <= {"vtgfast", "torch", "numpy"}


@pytest.mark.parametrize("change", ["release", "variable"])
def test_the_compilers_cache_serves_no_graph_of_another_installation(monkeypatch, change):
    """The cache's key is the graph that it is handed."""
    graphs = []

    def record(graph, _):
        graphs.append(graph.code)
        return graph

    def trace():
        torch._dynamo.reset()
        torch.compile(vtgfast.span_argmax, backend=record, fullgraph=True)(torch.ones(1, 3), torch.ones(1, 3))

    monkeypatch.delenv("VTGFAST_BACKEND", raising=False)
    trace()
    trace()
    if change == "release":
        monkeypatch.setattr(backends, "BUILD_ID", "another")
    else:
        monkeypatch.setenv("VTGFAST_BACKEND", "reference")
    trace()
    assert graphs[0] == graphs[1] != graphs[2]
