"""The `cuda` back end: PyTorch's matrix products, with the kernels of csrc/cuda between them."""

__all__: list[str] = []
