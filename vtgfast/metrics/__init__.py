"""The benchmarks' protocols."""

from vtgfast.metrics.evaluation import evaluate
from vtgfast.metrics.recall import PROTOCOLS, score_windows

__all__ = ["PROTOCOLS", "evaluate", "score_windows"]
