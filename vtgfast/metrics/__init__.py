"""The benchmarks' protocols."""

from vtgfast.metrics.evaluation import evaluate, read_matched
from vtgfast.metrics.protocols import PROTOCOLS
from vtgfast.metrics.recall import score_windows

__all__ = ["PROTOCOLS", "evaluate", "read_matched", "score_windows"]
