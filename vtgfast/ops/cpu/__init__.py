"""The `cpu` back end: C++ kernels, compiled for several instruction sets."""

from vtgfast.ops import native

__all__ = ["instruction_set", "instruction_sets"]


def instruction_set() -> str:
    """The instruction set that a call made now would use: the fastest that VTGFAST_ISA allows.

    Raises RuntimeError if vtgfast was installed without its compiled module.
    """
    return native.module().cpu.instruction_set()


def instruction_sets() -> tuple[str, ...]:
    """Those that this machine can run, slowest first; none without the compiled module."""
    return () if native.why_missing() else native.module().cpu.instruction_sets()
