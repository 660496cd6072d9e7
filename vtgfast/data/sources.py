import dataclasses


@dataclasses.dataclass(frozen=True)
class Sources:
    """Where a data set is, as `vtgfast train` is told."""

    train: str
    features: tuple[str, ...]
    val: str | None = None
    text: str | None = None
    fps: float | None = None
    synthetic: bool = False
    durations: tuple[str, ...] = ()
