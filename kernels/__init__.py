"""Triton kernels, one file an op. Installed as `vtgfast.kernels`, and internal."""

__all__: list[str] = []
