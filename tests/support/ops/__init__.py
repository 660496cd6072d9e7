"""For each op: how to build its cases, its plain form, and how to judge its results.

    from tests.support.ops.word_gate import OP
    OP.check(vtgfast.word_gate, OP.case(dtype=torch.float16, T=33, D=65), "cpu")

In place of `vtgfast.word_gate` may stand any function with its signature.
"""
