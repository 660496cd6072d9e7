import fractions
import json

import numpy as np
import pytest
import torch

from tests.support import r2_tuning
from tests.training.small import small_data
from vtgfast.cli import main
from vtgfast.data import InputError
from vtgfast.runs.folder import Run
from vtgfast.training import import_checkpoint, predict, train

SMALL = {"model.width": 16, "model.heads": 2}


def save(folder, state):
    content = {"meta": {"epoch": 30}, "state_dict": state | {"loss._loss_sal.scale": torch.tensor(2.66)}}
    torch.save(content, folder / "model.pth")
    return folder / "model.pth"


@pytest.mark.parametrize(
    ("recipe", "shape", "count"),
    [
        ("mq-qvhighlights", {"video": 770}, 2_836_242),
        ("mq-tvsum", {"video": 768, "moments": False}, 2_836_242 - 2 * 258 - 791_040 - 198_402 - 4),
    ],
)
def test_every_key_of_the_released_shapes_has_a_place(tmp_path, capsys, recipe, shape, count):
    path = save(tmp_path, r2_tuning.random_checkpoint(text=512, width=256, layers=4, **shape))
    assert main(["import", str(path), "--recipe", recipe, "--out", str(tmp_path / "run"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {
        "run": str(tmp_path / "run"),
        "layers": 4,
        "parameters": count,
    }


def test_an_imported_run_predicts_what_the_formulas_give(tmp_path):
    state, run = r2_tuning.random_checkpoint(), tmp_path / "run"
    import_checkpoint(save(tmp_path, state), recipe="mq-tacos", out=run, settings=SMALL)
    torch.manual_seed(0)
    video, text = torch.randn(12, 4, 50, 8).half(), torch.randn(5, 4, 6).half()
    np.save(tmp_path / "v.npy", video)
    np.save(tmp_path / "1.npy", text)
    (tmp_path / "q.jsonl").write_text(json.dumps({"qid": 1, "vid": "v", "query": "x", "duration": 24}))
    (found,) = predict(run, queries=tmp_path / "q.jsonl", features=tmp_path, text=tmp_path, device="cpu")

    logits, distances, _ = r2_tuning.forward(state, video[:, 2:].float(), text[:, 2:].float(), 2)
    level = max(range(4), key=lambda level: logits[level].max())
    place = logits[level].argmax()
    window = (place + distances[level][place] * torch.tensor([-1, 1])) * 2**level / 0.5
    assert found.windows[0] == pytest.approx(window.clamp(0, 24).tolist(), abs=1e-3)
    assert found.scores[0] == pytest.approx(logits[level].max().sigmoid().item(), abs=1e-4)
    with pytest.raises(InputError, match="no training to resume"):
        train(out=run, resume=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"coef": None}, "it lacks coef"),
        ({"extra": torch.ones(1)}, "no place for extra"),
        ({"coef": torch.ones(3)}, r"coef has shape \[3\], not \[4\]"),
        ({"coef": torch.full((4,), torch.nan)}, "coef holds NaN"),
        ({"adapter.scale": None}, "not an R2-Tuning checkpoint"),
        ({"note": fractions.Fraction(1, 2)}, r"holds a fractions\.Fraction; only tensors"),
        (b"", "not a PyTorch file"),
        (b"some text", "not a PyTorch file"),
        (b"PK\x03\x04 cut short", "not a PyTorch file"),
    ],
)
def test_a_wrong_checkpoint_is_explained_and_leaves_no_folder(tmp_path, change, message):
    path = tmp_path / "model.pth"
    if isinstance(change, bytes):
        path.write_bytes(change)
    else:
        save(tmp_path, r2_tuning.random_checkpoint() | change)
    with pytest.raises(InputError, match=rf"model\.pth: .*{message}"):
        import_checkpoint(path, recipe="mq-tacos", out=tmp_path / "run", settings=SMALL)
    assert not (tmp_path / "run").exists()


def test_an_imported_run_is_fine_tuned_with_a_new_codebook(tmp_path):
    state = r2_tuning.random_checkpoint()
    import_checkpoint(save(tmp_path, state), recipe="mq-tacos", out=tmp_path / "run", settings=SMALL)
    data = small_data(tmp_path, videos=5, layers=4, tokens=50, feature_size=8, word_size=6)
    settings = {"epochs": 1, "learning_rate": 1e-30, "model.codebook.codes": 4}
    tuned = train(init=tmp_path / "run", out=tmp_path / "tuned", settings=settings, **data)
    assert tuned.history[0]["codes_in_use"] > 0
    assert torch.equal(Run(tuned.run).load("best")[0]["level_scales"], state["coef"])
