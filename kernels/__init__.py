"""Triton kernels, one file an op. Installed as `vtgfast.kernels`."""
