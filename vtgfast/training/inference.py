"""From a model to windows in seconds. Validation and `predict` share this path."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from vtgfast.data.dataset import Crop, Dataset
from vtgfast.data.errors import InputError
from vtgfast.data.features import FeatureStore
from vtgfast.data.files import PathLike
from vtgfast.data.predictions import Prediction, write_predictions
from vtgfast.data.queries import Query, read_queries
from vtgfast.data.ratings import CLIP_SECONDS
from vtgfast.data.text import Text, kind_of
from vtgfast.metrics.protocols import PROTOCOLS
from vtgfast.models import Model
from vtgfast.ops.temporal_nms import temporal_nms
from vtgfast.training import devices
from vtgfast.training.domains import require_known
from vtgfast.training.preparation import as_paths, load_tokens
from vtgfast.training.recipe import Recipe
from vtgfast.training.run import Run

log = logging.getLogger(__name__)

WINDOWS = 10


def predict(
    run: PathLike,
    *,
    queries: PathLike,
    features: PathLike | Sequence[PathLike],
    text: PathLike | None = None,
    out: PathLike | None = None,
    checkpoint: str = "best",
    device: str | torch.device | None = None,
) -> list[Prediction]:
    """Each query's ten best windows and its saliency, in the file's order; also written to `out` as jsonl.

    `text` is of the kind that the run was trained on: a GloVe file for words new to it, the queries'
    features, or an encoder in place of the recorded one. `checkpoint` is "best" or "last".
    """
    if checkpoint not in ("best", "last"):
        raise InputError(f"checkpoint must be 'best' or 'last', not {checkpoint!r}")
    if out is not None and Path(out).resolve() == Path(queries).resolve():
        raise InputError(f"{out}: --out would overwrite the queries")
    device, folder = devices.pick_device(device), Run(run)
    domains, protocol = folder.manifest().get("domains"), PROTOCOLS[folder.recipe().protocol]
    rows = read_queries(queries, labelled=False, ratings=protocol.ratings)
    groups = {folder: rows}
    if domains:
        require_known(rows, domains, "run")
        names = dict.fromkeys(str(row.domain) for row in rows)
        groups = {Run(folder.folder / name): [row for row in rows if row.domain == name] for name in names}
    source = None if text is None else os.fspath(text)
    found = {
        prediction.qid: prediction
        for part, group in groups.items()
        for prediction in _predict(part, group, as_paths(features), source, checkpoint, device)
    }
    predictions = [found[row.qid] for row in rows]
    if out is not None:
        write_predictions(out, predictions)
    return predictions


def _predict(
    run: Run,
    rows: list[Query],
    features: Sequence[str],
    source: str | None,
    checkpoint: str,
    device: torch.device,
) -> list[Prediction]:
    trained_on, recipe = run.manifest()["features"], run.recipe()
    store = FeatureStore(
        features, rows, recipe.features, *(trained_on[key] for key in ("fps", "widths", "grid"))
    )
    text, weights = _text(run, rows, source, store, device), run.load(checkpoint)[0]
    with devices.working_on(device):
        model = recipe.model.build(sum(store.widths), text.width, store.grid)
        try:
            model.load_state_dict(weights)
        except RuntimeError:
            raise InputError(
                f"{run.folder}: {checkpoint}.safetensors is not of the model in recipe.toml"
            ) from None
        return infer(model.to(device), Dataset(rows, store, text, recipe.text), recipe, device)


def _text(run: Run, rows: list[Query], source: str | None, store: FeatureStore, device: torch.device) -> Text:
    trained_on = run.manifest()["text"]
    if trained_on["kind"] == "words":
        if kind_of(source) != "words":
            raise InputError(f"--text {source}: the run was trained on word vectors, so give a GloVe file")
        return run.vocabulary() if source is None else run.vocabulary().extended(rows, source)
    encoder = trained_on.get("encoder")
    if (source := source or encoder) is None or kind_of(source) == "words":
        wanted = f"the encoder {encoder}" if encoder else "a folder with each query's features"
        raise InputError(f"--text must be {wanted}, as in training" + (f", not {source}" if source else ""))
    if encoder and Path(source).resolve() != Path(encoder).resolve():
        log.warning("the run was trained on the encoder %s; %s must give the same vectors", encoder, source)
    tokens = load_tokens(source, rows, store, device)
    if tokens.width != trained_on.get("width"):
        raise InputError(
            f"{source}: {tokens.width} channels, but the run was trained on {trained_on.get('width')}"
        )
    return tokens


@torch.no_grad()
def infer(model: Model, dataset: Dataset, recipe: Recipe, device: torch.device) -> list[Prediction]:
    model.eval()
    crops, results, protocol = [], [], PROTOCOLS[recipe.protocol]
    batches = dataset.inference_batches(recipe.batch_size, device)
    with devices.autocast(devices.inference_precision(recipe.precision, device), device):
        for group, batch in tqdm(batches, "predicting", unit=" batches", leave=False, disable=None, delay=1):
            crops += group
            results.append(model.decode(batch, WINDOWS, recipe.nms_iou))
    windows, scores, evidence = (
        torch.cat(part).cpu().double().numpy() for part in zip(*(r[:3] for r in results), strict=True)
    )
    windows += np.array([crop.start for crop in crops])[:, None, None]
    curves = [
        row for result in results if result.saliency is not None for row in result.saliency.cpu().numpy()
    ]

    rows_of: list[list[int]] = [[] for _ in dataset.queries]
    for row, crop in enumerate(crops):
        rows_of[crop.query].append(row)
    predictions = []
    for index, (query, rows) in enumerate(zip(dataset.queries, rows_of, strict=True)):
        rate, duration = dataset.rates[index], dataset.durations[index]
        curve = (
            _average([crops[row] for row in rows], [curves[row] for row in rows]) if curves else np.zeros(0)
        )
        if not all(np.isfinite(part).all() for part in (windows[rows], scores[rows], evidence[rows], curve)):
            raise InputError(
                f"{query.where}: the model's scores are not finite; if the features are huge, train with "
                "features.normalize=l2 or precision=fp32"
            )
        kept = rounded = None
        if protocol.windows:
            found, weights = _merge(windows[rows], scores[rows], evidence[rows], recipe.nms_iou)
            kept = tuple((start, end) for start, end in (found / rate).round(4).clip(0, duration).tolist())
            rounded = _shortened(weights)
        if curves and protocol.ratings == "qvhighlights":  # its clips need not be the features' frames
            middles = (np.arange(max(1, int(duration / CLIP_SECONDS))) + 0.5) * CLIP_SECONDS
            curve = np.interp(middles * rate - 0.5, np.arange(len(curve)), curve)
        saliency = _shortened(curve) if curves else None
        predictions.append(Prediction(query.qid, query.vid, query.text, kept, rounded, saliency=saliency))
    return predictions


def _shortened(values: np.ndarray) -> tuple[float, ...]:
    return tuple(float(f"{value:.6g}") for value in values.tolist())


def _average(crops: Sequence[Crop], curves: Sequence[np.ndarray]) -> np.ndarray:
    """Each frame's saliency, over the crops that hold it."""
    sums, counts = np.zeros((2, max(crop.stop for crop in crops)))
    for (_, start, stop), curve in zip(crops, curves, strict=True):
        sums[start:stop] += curve[: stop - start]
        counts[start:stop] += 1
    return sums / counts


def _merge(
    windows: np.ndarray, scores: np.ndarray, evidence: np.ndarray, nms_iou: float
) -> tuple[np.ndarray, np.ndarray]:
    """The best windows of all the crops of one video."""
    real = scores >= 0
    windows, scores = windows[real], (scores * np.exp(evidence - evidence.max())[:, None])[real]
    if len(evidence) == 1:
        return windows, scores
    # Suppression costs the square of its input, and a window can only repeat in the few crops that hold it.
    best = np.argsort(-scores, kind="stable")[: 10 * WINDOWS]
    windows, scores = windows[best], scores[best].clip(min=np.finfo(float).tiny)
    ranking = temporal_nms(torch.from_numpy(windows)[None], torch.from_numpy(scores)[None], iou=nms_iou)
    kept = ranking.order[ranking.scores > 0][:WINDOWS].numpy()
    return windows[kept], scores[kept]
