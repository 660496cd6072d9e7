"""The function behind `vtgfast audit`: its arguments, and the files that it reads and writes."""

import functools
import logging
import os
from collections.abc import Sequence

import torch

from vtgfast.data.errors import InputError
from vtgfast.data.files import PathLike, Paths, each_path, require_writable
from vtgfast.data.queries import read_queries
from vtgfast.data.words import tokenize
from vtgfast.metrics import read_matched
from vtgfast.metrics.protocols import Protocol, find_protocol
from vtgfast.reports.audit_page import write_audit
from vtgfast.reports.findings import Audit
from vtgfast.training.auditing.analysis import analyse
from vtgfast.training.auditing.subjects import ask_run, from_predictions
from vtgfast.training.auditing.training_set import (
    TrainingSet,
    given_training_set,
    own_training_set,
    require_durations,
)
from vtgfast.training.loaded import LoadedRun
from vtgfast.training.run import Run

log = logging.getLogger(__name__)

EXAMPLES = 8


def audit(
    run: PathLike | None = None,
    *,
    queries: PathLike | None = None,
    features: PathLike | Sequence[PathLike] = (),
    text: PathLike | None = None,
    fps: float | None = None,
    trust_features: bool = False,
    predictions: PathLike | None = None,
    train: PathLike | None = None,
    durations: Paths = None,
    out: PathLike | None = None,
    protocol: str | None = None,
    words: str | Sequence[str] = (),
    examples: int = EXAMPLES,
    scramble: int | None = None,
    seed: int = 0,
    checkpoint: str = "best",
    device: str | torch.device | None = None,
) -> Audit:
    """Find out whether a `run` looks at the video, or all that its `predictions` alone can tell.

    `queries` are labelled; predictions may hold the labels instead. `train` is what the blind guesses and
    the maps are made from: by default the run's training file, or failing that, the queries. `words` get
    maps beside the most biased ones. `scramble` is the frames in each reordered piece. `out` is the page.
    """
    features, durations = each_path(features), each_path(durations or None)
    read = functools.partial(read_queries, durations=durations)
    named = _named_words(words)
    _require_counts(examples=(examples, 0), scramble=(scramble, 1), seed=(seed, 0))
    if out is not None:
        require_writable(
            out, queries, predictions, train, text, features, durations, Run(run).own_files() if run else None
        )
    if run is not None and predictions is None:
        if queries is None or not features:
            raise InputError("a run needs both --queries, with labels, and --features")
        loaded = LoadedRun(run, checkpoint=checkpoint, device=device, trust_features=trust_features)
        name, protocol = run, protocol or loaded.recipe.protocol
        ratings = _protocol_for(loaded, protocol).ratings
        rows = read(queries, ratings=ratings)
        if train is None:
            training = own_training_set(loaded, features, fps)
        else:
            training = given_training_set(read(train, ratings=ratings), train, loaded, features, fps)
        subject = ask_run(loaded, rows, features, text=text, fps=fps, piece=scramble, seed=seed)
    elif predictions is not None and run is None:
        _require_absent(features=features, text=text, fps=fps, trust_features=trust_features)
        _require_absent(scramble=scramble, device=device, checkpoint=checkpoint != "best")
        name, protocol = predictions, protocol or "standard"
        ratings = find_protocol(protocol).ratings
        answers, rows = read_matched(predictions, queries, protocol, durations if queries else None)
        require_durations(rows)
        subject = from_predictions(answers, rows)
        training = (
            TrainingSet(None) if train is None else given_training_set(read(train, ratings=ratings), train)
        )
    else:
        raise InputError("give either a run folder or --predictions")

    about = {"name": os.fspath(name), "labels": os.fspath(queries or name), "protocol": protocol}
    findings = analyse(subject, training, words=named, examples=examples, seed=seed, **about)
    mapped = {entry.word for entry in findings.maps.named if entry.queries} if findings.maps else set()
    if unmapped := [word for word in named if word not in mapped]:
        log.warning("--words: no query with a window has %s", ", ".join(unmapped))
    if out is not None:
        write_audit(out, findings)
    return findings


def _named_words(words: str | Sequence[str]) -> list[str]:
    given = [words] if isinstance(words, str) else words
    if empty := [word for word in given if not tokenize(word)]:
        raise InputError(f"--words: {empty[0]!r} has no letter or digit")
    return list(dict.fromkeys(token for word in given for token in tokenize(word)))


def _require_counts(**counts: tuple[int | None, int]) -> None:
    for name, (value, least) in counts.items():
        if value is not None and value < least:
            raise InputError(f"--{name} must be {least} or more, not {value}")


def _require_absent(**arguments: object) -> None:
    if given := [name.replace("_", "-") for name, value in arguments.items() if value]:
        raise InputError(f"--{given[0]} is for a run; --predictions has no model to use it")


def _protocol_for(run: LoadedRun, name: str) -> Protocol:
    protocol = find_protocol(name)
    # A run gives saliency for the clips of its own protocol, and perhaps no windows.
    if protocol is not run.protocol and (protocol.ratings or not run.protocol.windows):
        raise InputError(f"--protocol {name} cannot score a run that was trained for {run.recipe.protocol}")
    return protocol
