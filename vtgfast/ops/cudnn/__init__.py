"""Ops that run through cuDNN."""

__all__: list[str] = []
