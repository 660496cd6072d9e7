"""The benchmarks' protocols."""

from vtgfast.metrics.evaluation import evaluate
from vtgfast.metrics.protocols import PROTOCOLS
from vtgfast.metrics.recall import score_windows

__all__ = ["PROTOCOLS", "evaluate", "score_windows"]
