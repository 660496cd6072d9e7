"""Modules that hold the ops' weights."""

from vtgfast.nn.bilstm import BiLSTM
from vtgfast.nn.word_gate import WordGate

__all__ = ["BiLSTM", "WordGate"]
