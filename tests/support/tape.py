"""A CUDA graph's stand-in on the CPU: it repeats a function's operators, and none of its Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default):
            raise RuntimeError(f"{op} would wait for the device")
        kwargs = kwargs or {}
        given = dict(zip((one.name for one in op._schema.arguments), args, strict=False)) | kwargs
        for one in op._schema.arguments:
            if one.alias_info and one.alias_info.is_write and torch.Tag.inplace_view not in op.tags:
                self.overwritten += [
                    (x, x.clone()) for x in tree_leaves(given.get(one.name)) if x is not None
                ]
        result = op(*args, **kwargs)
        self.calls.append((op, args, kwargs, result))
        return result


def capture(function):
    """Like a capture, this leaves the tensors and the generator as they were."""
    with torch.random.fork_rng([]):
        tape = _Tape()
        try:
            with tape:
                result = function()
        finally:
            for tensor, before in reversed(tape.overwritten):
                tensor.detach().copy_(before)

    @torch.no_grad()
    def replay():
        now = {}

        def current(tree):
            return tree_map_only(torch.Tensor, lambda x: now.get(id(x), x), tree)

        for op, args, kwargs, then in tape.calls:
            if op.namespace != "profiler":
                made = op(*current(args), **current(kwargs))
                now.update(zip(map(id, tree_leaves(then)), tree_leaves(made), strict=True))
        return current(result)

    return replay
