"""Modules that hold the ops' weights."""

from vtgfast.nn.bilstm import BiLSTM
from vtgfast.nn.codebook import Codebook
from vtgfast.nn.conv_pyramid import ConvPyramid
from vtgfast.nn.frozen import freeze
from vtgfast.nn.word_gate import WordGate

__all__ = ["BiLSTM", "Codebook", "ConvPyramid", "WordGate", "freeze"]
