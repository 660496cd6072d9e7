"""A run over several domains: a folder with one run for each."""

import logging
from collections.abc import Sequence

from vtgfast.data.labels.queries import read_queries
from vtgfast.data.labels.query import Query
from vtgfast.data.sources import Sources
from vtgfast.metrics.protocols import PROTOCOLS
from vtgfast.runs.recipe import Recipe
from vtgfast.utils.errors import InputError
from vtgfast.utils.phrases import some

log = logging.getLogger(__name__)


def of_domain(queries: Sequence[Query], domain: str, path: str) -> list[Query]:
    """The queries of `domain`, or all of them if it is empty."""
    kept = [query for query in queries if not domain or query.domain == domain]
    if not kept:
        found = sorted({query.domain for query in queries if query.domain})
        have = f"it has {some(found, 12)}" if found else "its lines have no 'domain'"
        raise InputError(f"{path}: no query is of the domain {domain!r}; {have}")
    return kept


def domains_to_train(recipe: Recipe, sources: Sources | None) -> list[str]:
    """The recipe's domains that the data has."""
    if sources is None:
        return list(recipe.domains)
    ratings = PROTOCOLS[recipe.protocol].ratings
    queries, *val = (
        read_queries(path, labelled=False, ratings=ratings, durations=sources.durations)
        for path in (sources.train, sources.val)
        if path is not None
    )
    for part in (queries, *val):
        require_known(part, list(recipe.domains), "recipe")
    present = {query.domain for query in queries}
    if absent := [name for name in recipe.domains if name not in present]:
        log.warning("domains with no training query, which the mean leaves out: %s", some(absent, 12))
    return [name for name in recipe.domains if name in present]


def require_known(queries: Sequence[Query], domains: Sequence[str], owner: str) -> None:
    for query in queries:
        if query.domain not in domains:
            found = "missing" if query.domain is None else repr(query.domain)
            raise InputError(f"{query.where}: 'domain' is {found}, but the {owner} has {some(domains, 12)}")
