"""A run over several domains: a folder with one run for each."""

import logging
from collections.abc import Sequence

from vtgfast.data.held import HeldSources, read_labels
from vtgfast.data.labels.query import Query
from vtgfast.data.sources import Sources
from vtgfast.metrics.protocols import PROTOCOLS
from vtgfast.runs.recipe import DOMAIN_NAME, Recipe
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


def domains_to_train(recipe: Recipe, sources: Sources | HeldSources | None) -> list[str]:
    """The recipe's domains that the data has, or with `each_domain` the data's own; none for one model."""
    if sources is None or recipe.domain or not (recipe.domains or recipe.each_domain):
        return list(recipe.domains)
    ratings = PROTOCOLS[recipe.protocol].ratings
    queries, *val = (
        read_labels(labels, ratings, sources.durations, labelled=False)
        for labels in (sources.train, sources.val)
        if labels is not None
    )
    present = dict.fromkeys(query.domain for query in queries if query.domain)
    if not (known := list(recipe.domains or present)):
        return []
    for part in (queries, *val):
        require_known(part, known, "recipe" if recipe.domains else "training set")
    if odd := next((query for query in queries if not DOMAIN_NAME.fullmatch(str(query.domain))), None):
        raise InputError(
            f"{odd.where}: the domain {odd.domain!r} cannot name a folder; use letters and digits"
        )
    if absent := [name for name in recipe.domains if name not in present]:
        log.warning("domains with no training query, which the mean leaves out: %s", some(absent, 12))
    return [name for name in known if name in present]


def require_known(queries: Sequence[Query], domains: Sequence[str], owner: str) -> None:
    for query in queries:
        if query.domain not in domains:
            found = "missing" if query.domain is None else repr(query.domain)
            raise InputError(f"{query.where}: 'domain' is {found}, but the {owner} has {some(domains, 12)}")
