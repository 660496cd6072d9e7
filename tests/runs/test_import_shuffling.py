import pytest
import torch

from tests.training.small import small_data
from vtgfast.data import InputError
from vtgfast.runs.folder import Run
from vtgfast.training import import_checkpoint, predict, train

SMALL = {"model.hidden_size": 4, "features.max_frames": 24, "epochs": 1}
NAMES = {
    "backbone.": "",
    "word_projection": "sentence_encoder.word_embed",
    "query_lstm": "sentence_encoder.rnn_cell.lstm",
    **{f"video_lstms.{i}": f"video_encoder.blocks.{i}.rnn_cell.lstm" for i in range(2)},
    **{f"gates.{i}.": f"video_encoder.blocks.{i}." for i in range(2)},
    ".frame.": ".attention.W_a.",
    ".word.": ".attention.W_s.",
    ".score.": ".attention.w.",
    ".gate.": ".sent_linear.",
    "norm.": "video_encoder.norm.",
    "heads.hidden": "span_predictor.predictor.END_mlp_1",
    "heads.output": "span_predictor.predictor.END_mlp_2",
    "matching.hidden": "csmm.predict.predict.0",
    "matching.output": "csmm.predict.predict.2",
    "discriminator.hidden": "tod.foreback_context.0",
    "discriminator.output": "tod.fc_classifier_domain_video.0",
}


def as_released(weights):
    for name, weight in weights.items():
        for ours, theirs in NAMES.items():
            name = name.replace(ours, theirs)
        ends = ("start", "end") if "END" in name else ("",)
        for end, part in zip(ends, weight.chunk(len(ends)), strict=True):
            yield "module." + name.replace("END", end), part


@pytest.mark.parametrize("recipe", ["shuffle-charades-cd", "span-charades-cd"])
def test_an_imported_run_predicts_as_the_one_that_its_weights_are_from(tmp_path, recipe):
    given, path, run = small_data(tmp_path / "data"), tmp_path / "model.ckp", tmp_path / "run"
    train(recipe, **given, out=tmp_path / "first", settings=SMALL | {"model.released": True})
    torch.save(dict(as_released(Run(tmp_path / "first").load("best")[0])), path)
    import_checkpoint(path, recipe=recipe, out=run, settings=SMALL)
    asked = {"queries": given["val"], "features": given["features"], "fps": 1}
    assert predict(run, **asked, text=given["text"]) == predict(tmp_path / "first", **asked)
    assert train(init=run, **given, out=tmp_path / "tuned").history
    with pytest.raises(InputError, match="give a GloVe file as --text"):
        predict(run, **asked)
    with pytest.raises(InputError, match="not an R2-Tuning checkpoint"):
        import_checkpoint(path, recipe="mq-tacos", out=tmp_path / "other")
