"""Runs the compiled module in another process, such as one under qemu, for tests that run in this one.

Tensors travel there and back as bytes, so the far side needs a bare Python and no PyTorch.

    python remote.py MODULE                                  serves calls on stdin and stdout
    REMOTE_COMMAND=... pytest -p tests.install.remote ...    has that command serve as `vtgfast._C`
"""

import contextlib
import ctypes
import importlib.util
import math
import os
import pickle
import shlex
import subprocess
import sys
import threading
import types

_CAPSULE = b"dltensor"
_LINE = 64  # a copy keeps its original's place within a cache line
_FENCE = b"\xff" * 256  # NaN on both sides of a copy, so that a stray read or write shows


class _Tensor(ctypes.Structure):
    """DLPack's."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset", ctypes.c_uint64),
    )


_open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(_Tensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_make_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def _pack(value, memory):
    """`value`, with a dict for each capsule. `memory` collects their bytes by address and size."""
    if isinstance(value, tuple):
        return tuple(_pack(item, memory) for item in value)
    if type(value).__name__ != "PyCapsule":
        return value
    tensor = _open_capsule(value, _CAPSULE).contents
    shape = tensor.shape[: tensor.rank] if tensor.rank else []
    place = (tensor.data or 0) + tensor.offset, math.prod(shape) * tensor.bits // 8
    memory[place] = ctypes.string_at(*place)
    strides = tensor.strides[: tensor.rank] if tensor.strides else None
    return {"place": place, "shape": shape, "strides": strides, "dtype": (tensor.code, tensor.bits)}


def _unpack(value, addresses, alive):
    if isinstance(value, tuple):
        return tuple(_unpack(item, addresses, alive) for item in value)
    if not isinstance(value, dict):
        return value
    rank = len(value["shape"])
    shape, strides = (x and (ctypes.c_int64 * rank)(*x) for x in (value["shape"], value["strides"]))
    tensor = _Tensor(
        addresses[value["place"]], (1, 0), rank, *value["dtype"], 1, shape or None, strides or None
    )
    alive.append(tensor)
    return _make_capsule(ctypes.addressof(tensor), _CAPSULE, None)


def _call(function, arguments, memory):
    """The function's result, and the memory that it changed."""
    addresses, alive = {}, []
    for place, content in memory.items():
        alive.append(ctypes.create_string_buffer(len(content) + 2 * len(_FENCE) + _LINE))
        first = ctypes.addressof(alive[-1]) + len(_FENCE)
        addresses[place] = first + (place[0] - first) % _LINE
        fenced = _FENCE + content + _FENCE
        ctypes.memmove(addresses[place] - len(_FENCE), fenced, len(fenced))
    result = function(*_unpack(arguments, addresses, alive))
    changed = {}
    for place, address in addresses.items():
        for fence in (address - len(_FENCE), address + place[1]):
            assert ctypes.string_at(fence, len(_FENCE)) == _FENCE, "a kernel wrote outside a tensor"
        if (content := ctypes.string_at(address, place[1])) != memory[place]:
            changed[place] = content
    return result, changed


def _send(message, stream):
    pickle.dump(message, stream, protocol=4)
    stream.flush()


def serve(path):
    spec = importlib.util.spec_from_file_location("_C", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    kernels = module.cpu
    _send([name for name in dir(kernels) if not name.startswith("_")], sys.stdout.buffer)
    while sys.stdin.buffer.peek(1):
        name, arguments, memory, os.environ["VTGFAST_ISA"] = pickle.load(sys.stdin.buffer)
        try:
            reply = _call(getattr(kernels, name), arguments, memory)
        except Exception as error:
            reply = error
        _send(reply, sys.stdout.buffer)


@contextlib.contextmanager
def connect(command):
    """A stand-in for `vtgfast._C`. Its `uncalled` names the functions that have not run yet."""
    lock = threading.Lock()

    def forward(name):
        def call(*arguments):
            memory = {}
            request = name, _pack(arguments, memory), memory, os.environ.get("VTGFAST_ISA", "")
            with lock:
                _send(request, server.stdin)
                reply = receive()
            if isinstance(reply, Exception):
                raise reply
            for (address, size), content in reply[1].items():
                ctypes.memmove(address, content, size)
            uncalled.discard(name)
            return reply[0]

        return call

    def receive():
        assert server.stdout.peek(1), f"{command} ended with status {server.wait()}"
        return pickle.load(server.stdout)

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        uncalled = set(receive())
        kernels = types.SimpleNamespace(**{name: forward(name) for name in uncalled})
        yield types.SimpleNamespace(cpu=kernels, uncalled=uncalled, __spec__=None)


def pytest_load_initial_conftests(early_config):
    """Before any conftest.py loads the local module."""
    stack = contextlib.ExitStack()
    early_config.add_cleanup(stack.close)
    sys.modules["vtgfast._C"] = stack.enter_context(connect(shlex.split(os.environ["REMOTE_COMMAND"])))


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"never ran remotely: {sorted(sys.modules['vtgfast._C'].uncalled)}")


if __name__ == "__main__":
    serve(sys.argv[1])
