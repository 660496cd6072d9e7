"""Labels in any layout to Moment-DETR jsonl."""

import logging
from collections.abc import Sequence
from typing import Literal

from vtgfast.data.errors import InputError
from vtgfast.data.files import PathLike, Paths, each_path, require_writable
from vtgfast.data.lengths import with_durations
from vtgfast.data.queries import Query, read_entries, write_queries

log = logging.getLogger(__name__)

# The field's usual split: one video of each domain.
TVSUM_TEST_VIDEOS = {
    "BK": "Se3oxnaPsz0",
    "BT": "JgHubY5Vw3Y",
    "DS": "E11zDS9XGzg",
    "FM": "JKpqYvAdIsw",
    "GA": "Bhxk-O1Y7Ho",
    "MS": "Yi4Ij2NM7U4",
    "PK": "cjibtmSLxQ4",
    "PR": "fWutDQy1nnY",
    "VT": "J0nA4VgnoCo",
    "VU": "sTEELN-vY30",
}


def convert(
    labels: PathLike,
    out: PathLike,
    *,
    durations: Paths = None,
    features: Paths = None,
    fps: float | None = None,
    split: Literal["train", "test"] | None = None,
) -> list[Query]:
    """Write the queries of `labels` to `out`, in seconds and with their labels unchanged, and return them.

    A missing duration comes from `durations`, else from `features`. `split` keeps one side of TVSum's.
    """
    require_writable(out, labels, durations, features)
    queries = read_entries(labels, durations=durations).queries()
    if split is not None:
        queries = _tvsum_split(queries, split, labels)
    if not any(query.has_only_ratings for query in queries):
        if features:
            queries = with_durations(queries, each_path(features), fps)
        if untimed := sum(query.duration is None for query in queries):
            log.info("queries with no duration: %d; --durations or --features would give it", untimed)
        if unlabelled := [query for query in queries if not query.windows]:
            log.warning("queries with no window: %d (first: %s)", len(unlabelled), unlabelled[0].where)
    write_queries(out, queries)
    return queries


def _tvsum_split(queries: Sequence[Query], split: str, path: PathLike) -> list[Query]:
    if split not in ("train", "test"):
        raise InputError(f"--split must be train or test, not {split!r}")
    if not all(query.ratings and query.ratings.benchmark == "tvsum" for query in queries):
        raise InputError(f"{path}: --split is for TVSum's labels, and these are not")
    if not (
        kept := [query for query in queries if (query.vid in TVSUM_TEST_VIDEOS.values()) == (split == "test")]
    ):
        raise InputError(f"{path}: none of its videos is in TVSum's {split} split")
    return kept
