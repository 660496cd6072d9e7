"""Trains with and without shuffled videos, and prints the scores: `python -m benchmarks.bias.experiment`.

Finished runs are skipped and a stopped one carries on, so the command can be repeated.
"""

import argparse
import dataclasses
import hashlib
import json
import logging
import os
import statistics
import sys
from pathlib import Path
from typing import Any

import torch

from benchmarks.bias.montage import splice
from vtgfast.data import InputError
from vtgfast.training import load_recipe, train

METRICS = ("R1@0.5", "R1@0.7", "mIoU")
TITLES = {
    "biased": "Trained with the shortcut",
    "plain": "Trained without the shortcut",
    "unspliced": "Small Charades",
}
PAPER = {"gate": "logit", "intra": 1, "inter": 1, "order": 1}


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    recipe: str
    shuffle: dict[str, Any] = dataclasses.field(default_factory=dict)
    data: str = "biased"
    seeds: int = 1


ROWS = [
    Row("span", "span", seeds=3),
    Row("shuffle", "shuffle", seeds=3),
    Row("insert", "shuffle", {"move": "insert"}),
    Row("copy-only", "shuffle", {"grounding": 1}),
    Row("insert-copy-only", "shuffle", {"move": "insert", "grounding": 1}),
    Row("gate", "span", {"gate": "logit"}),
    Row("gate-intra", "span", {"gate": "logit", "intra": 1, "intra_videos": "original"}),
    Row("four-losses-no-gate", "span", PAPER | {"gate": "none"}),
    Row("four-losses", "span", PAPER),
    Row("mq", "mq"),
    Row("mq-shuffle", "mq-shuffle"),
    Row("plain-span", "span", data="plain"),
    Row("unspliced-span", "span", data="unspliced", seeds=3),
    Row("unspliced-shuffle", "shuffle", data="unspliced", seeds=3),
]


def sources(kind: str, data: Path, out: Path) -> dict[str, Any]:
    """Arguments of `train`. A montage is always validated without the shortcut."""
    labels, val, features = data / "train.jsonl", data / "val.jsonl", data / "clip"
    if kind != "unspliced":
        labels = splice(labels, features, out / "montage", biased=kind == "biased")
        val = splice(val, features, out / "montage", biased=False)
        features = out / "montage" / "features"
    return {"train": labels, "val": val, "features": features, "fps": 1, "text": data / "glove.300d.txt"}


def claim(out: Path, data: Path) -> None:
    """Tie `out` to one data set, so that its finished runs cannot stand for another's."""
    labels = b"".join((data / name).read_bytes() for name in ("train.jsonl", "val.jsonl"))
    mark, digest = out / "labels.sha256", hashlib.sha256(labels).hexdigest()
    if mark.exists() and mark.read_text(encoding="utf-8") != digest:
        raise InputError(f"{out} holds runs on other data than {data}; give another --out")
    out.mkdir(parents=True, exist_ok=True)
    mark.write_text(digest, encoding="utf-8")


def run(row: Row, seed: int, data: Path, out: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """The run's summary, after whatever training it still needs."""
    recipe = load_recipe(row.recipe, settings | {"seed": seed, "model.shuffle": row.shuffle})
    folder = out / f"{row.name}-{seed}"
    begun = (folder / "run.json").exists()
    if begun and load_recipe(folder / "recipe.toml") != recipe:
        raise InputError(f"{folder} was trained with another recipe; delete it, or give another --out")
    if not (folder / "summary.json").exists():
        train(recipe, out=folder, resume=begun, **sources(row.data, data, out))
    return json.loads((folder / "summary.json").read_text(encoding="utf-8"))


def table(title: str, results: dict[str, list[dict[str, Any]]]) -> str:
    """Each row's mean and standard deviation over its seeds, in Markdown."""
    columns = [("last", metric) for metric in METRICS] + [("best", "R1@0.5"), ("best", "mIoU")]
    lines = [[title, "Seeds", *(f"{metric}, {epoch}" for epoch, metric in columns)]]
    for name, runs in results.items():
        cells = (_spread([one[epoch][metric] for one in runs]) for epoch, metric in columns)
        lines.append([f"`{name}`", str(len(runs)), *cells])
    for name, scores in next(iter(results.values()))[0]["baselines"].items():
        lines.append(
            [f"Blind: {name.replace('_', ' ')}", "", *(f"{scores[metric]:.1f}" for _, metric in columns)]
        )
    header, *body = (f"| {' | '.join(line)} |" for line in lines)
    return "\n".join([header, "|---" * len(lines[0]) + "|", *body])


def _spread(values: list[float]) -> str:
    return f"{statistics.mean(values):.1f}" + (f" ± {statistics.stdev(values):.1f}" if values[1:] else "")


def main(arguments: list[str] | None = None) -> int:
    names, shared = [row.name for row in ROWS], os.environ.get("VTGFAST_DATA")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data",
        type=Path,
        default=shared and Path(shared, "charades-small"),
        required=not shared,
        help="holds train.jsonl, val.jsonl, clip/ and glove.300d.txt (default: $VTGFAST_DATA/charades-small)",
    )
    parser.add_argument("--out", type=Path, default=Path("runs/bias"), help="default: %(default)s")
    parser.add_argument(
        "--rows", nargs="+", choices=names, default=names, metavar="ROW", help=", ".join(names)
    )
    parser.add_argument("--seeds", type=int, help="for every row, in place of its own one or three")
    parser.add_argument("--epochs", type=int, help="in place of the recipes', for a quick trial")
    args = parser.parse_args(arguments)
    if args.seeds is not None and args.seeds < 1:
        parser.error("--seeds must be at least 1")
    settings = {} if args.epochs is None else {"epochs": args.epochs}
    results: dict[str, dict[str, list[dict[str, Any]]]] = {}
    try:
        claim(args.out, args.data)
        for row in (row for row in ROWS if row.name in args.rows):
            runs = [run(row, seed, args.data, args.out, settings) for seed in range(args.seeds or row.seeds)]
            results.setdefault(row.data, {})[row.name] = runs
    except (InputError, OSError) as error:
        parser.error(str(error))
    print("\n\n".join(table(TITLES[kind], rows) for kind, rows in results.items()))
    return 0


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    torch.set_num_threads(1)  # results repeat bit for bit only at one thread count
    sys.exit(main())
