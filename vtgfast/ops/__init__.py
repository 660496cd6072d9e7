"""Each op's checks, registration, autograd and choice of back end. Internal: `vtgfast` exports the ops."""

from vtgfast.ops import conv_head, forking, temporal_layer  # noqa: F401  (they add themselves to OFFERED)

__all__: list[str] = []

forking.end_threads_before_forks()
