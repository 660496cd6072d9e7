"""Two changes to Triton's interpreter: one for its speed, and one to make it more like a GPU."""

import contextlib
from unittest import mock

import numpy as np


@contextlib.contextmanager
def patching_once_a_launch():
    """Triton 3.6 swaps in its interpreted language anew on every call of a helper, which is slow."""
    import triton
    from triton.runtime import interpreter

    if not triton.__version__.startswith("3.6."):
        yield
        return
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    with (
        mock.patch.object(interpreter, "_patch_lang", patch_once),
        mock.patch.object(interpreter.GridExecutor, "__call__", launch_afresh),
    ):
        yield


def products_in_one_order():
    """`tl.dot` goes to BLAS, whose order of summation varies by column, so identical codes would not tie."""

    def matmul(a, b, dtype=None):
        dtype = dtype or np.result_type(a, b)
        return np.einsum("...ik,...kj->...ij", a.astype(dtype, order="C"), b.astype(dtype, order="C"))

    return mock.patch.object(np, "matmul", matmul)
