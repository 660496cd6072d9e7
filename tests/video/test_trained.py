"""A spreadsheet and synthetic videos to `find --run`, by the commands of docs/your-videos.md.

The encoder has random weights, so whatever is found was learned from the spreadsheet.
"""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support.videos import COLOURS, write_colours
from vtgfast import training
from vtgfast.cli import main
from vtgfast.data import InputError
from vtgfast.video import Library, extract, find
from vtgfast.video.extraction import command as extraction

PAGE = (Path(__file__).parents[2] / "docs/your-videos.md").read_text(encoding="utf-8")
RED = "a red screen"
# Enough training to settle: the windows of a half-trained model move by a second with the rounding.
SMALL = {"epochs": 12, "batch_size": 16, "learning_rate": 0.003, "warmup_steps": 5, "features.max_frames": 24}
SMALL_MQ = SMALL | {"model.width": 32, "model.match_size": 32, "model.codebook.codes": 16}


@pytest.fixture(scope="module")
def home(tmp_path_factory, siglip):
    """The folder in which the page's commands have run."""
    home, rng = tmp_path_factory.mktemp("home"), np.random.default_rng(0)
    rows = [re.search(r"```csv\n(.*)", PAGE)[1]]
    for index in range(60):
        stretches = list(zip(rng.permutation(list(COLOURS))[:4], rng.integers(3, 7, 4), strict=True))
        write_colours(home / f"videos/day {index % 2}/{index}.mp4", *stretches)
        for (colour, seconds), end in zip(stretches, np.cumsum([s for _, s in stretches]), strict=True):
            name = (f"day {index % 2}/{index}.mp4", f"{index}.mp4", index)[len(rows) % 3]
            rows.append(f"{name},0:{end - seconds:02},{end},a {colour} screen")
    (home / "labels.csv").write_text("\r\n".join(rows), encoding="utf-8-sig")
    # Long and off centre: an untrained model answers with about four seconds in the middle.
    write_colours(home / "new.mp4", ("grey", 3), ("red", 6), ("blue", 5), ("green", 5))
    commands = "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)).splitlines()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        patch.setenv("VTGFAST_CACHE", str(home / "cache"))
        patch.setattr(extraction, "DEFAULT_ENCODER", siglip)
        for command in commands:
            arguments = shlex.split(command.replace("a forklift enters the bay", RED))[1:]
            if arguments[0] == "train":
                arguments += [f"--set={key}={value}" for key, value in SMALL_MQ.items()]
            assert main(arguments) == 0, command
    return home


@pytest.fixture(scope="module")
def haystack(tmp_path_factory, siglip):
    """Red is in two videos of ten. One is many times as long as a training crop."""
    folder, rng = tmp_path_factory.mktemp("haystack"), np.random.default_rng(1)
    others = [colour for colour in COLOURS if colour != "red"]

    def filler(count):
        return [(others[index % 5], 5) for index in rng.integers(5) + np.arange(count)]

    for index in range(8):
        write_colours(folder / f"videos/{index}.mp4", *filler(4))
    write_colours(folder / "videos/short.mp4", *filler(2), ("red", 5), *filler(1))
    write_colours(folder / "videos/long.mp4", *filler(9), ("red", 5), *filler(40), ("red", 5), *filler(3))
    extract(folder / "videos", folder / "store", encoder=siglip)
    return folder / "store"


def assert_finds_the_red(moments):
    wanted = [("long.mp4", 45, 50), ("long.mp4", 250, 255), ("short.mp4", 10, 15)]
    for (name, start, end), moment in zip(
        wanted, sorted(moments, key=lambda m: (m.video, m.start)), strict=True
    ):
        overlap = min(end, moment.end) - max(start, moment.start)
        assert Path(moment.video).name == name
        assert overlap / (max(end, moment.end) - min(start, moment.start)) >= 0.5


def test_the_pages_commands_leave_a_report_and_the_right_clip(home):
    assert RED in (home / "moments.html").read_text()
    start, end = re.fullmatch(r"01_new_(.*)-(.*)", min((home / "clips").iterdir()).stem).groups()
    assert (float(start), float(end)) == pytest.approx((3, 9), abs=1)


def test_scores_compare_across_crops_and_videos(home, haystack):
    library = Library(haystack, run=home / "run")
    moments = library.find(RED, top=30)
    assert len(moments) == 30
    assert_finds_the_red(moments[:3])
    assert moments[2].score > moments[3].score + 0.1
    assert all(moment.start <= moment.peak <= moment.end for moment in moments)
    firsts = library.find(RED, per_video=True, only=["long", "short"])
    assert firsts == [next(m for m in moments if m.video == first.video) for first in firsts]
    assert sorted(Path(first.video).stem for first in firsts) == ["long", "short"]
    threshold = moments[2].score - 0.05
    assert library.find(RED, min_score=threshold) == moments[:3]
    assert find(RED, haystack.parent / "videos/0.mp4", run=home / "run", min_score=threshold) == []
    assert all(moment.end - moment.start <= 4.001 for moment in library.find(RED, max_length=4))


def test_a_span_model_that_cuts_long_videos_searches_all_of_them(tmp_path, home, haystack):
    settings = SMALL | {"model.hidden_size": 16, "features.long_videos": "cut", "learning_rate": 0.01}
    training.train(
        "span", train=home / "labels.csv", features=home / "store", out=tmp_path / "run", settings=settings
    )
    assert_finds_the_red(find(RED, haystack, run=tmp_path / "run", top=3))


def test_layers_go_from_extract_to_find(tmp_path, home, siglip):
    extract(home / "videos", tmp_path / "store", encoder=siglip, layers=2)
    # With no early match, telling the sentences apart takes far longer, so it learns only one.
    header, *rows = (home / "labels.csv").read_text(encoding="utf-8-sig").splitlines()
    (labels := tmp_path / "red.csv").write_text("\n".join([header, *(row for row in rows if RED in row)]))
    settings = SMALL_MQ | {"features.layers": 2, "model.match_size": 0, "epochs": 30, "batch_size": 8}
    outcome = training.train(
        "mq", train=labels, features=tmp_path / "store", out=tmp_path / "run", settings=settings
    )
    assert outcome.best["mIoU"] > 60  # `find` comes close with the matcher alone
    (best,) = find(RED, home / "new.mp4", run=tmp_path / "run", top=1)
    assert (best.start, best.end) == pytest.approx((3, 9), abs=1.5)
    with pytest.raises(InputError, match="extract a store with --layers 2"):
        find(RED, home / "store", run=tmp_path / "run")


def test_a_run_with_no_matcher_is_ranked_by_the_encoder(tmp_path, home, haystack, call):
    (shutil.copytree(home / "run", tmp_path / "run") / "matcher.safetensors").unlink()
    found, errors = call("find", RED, haystack, "--run", tmp_path / "run", "--top", 1)
    assert "the encoder ranks its windows" in errors
    assert found[0]["score"] <= find(RED, haystack, top=1)[0].score + 1e-3


def test_what_a_run_cannot_search_is_refused(tmp_path, home, haystack, clip, siglip, call):
    video, run = home / "new.mp4", ("--run", home / "run")
    extract(video, tmp_path / "other", encoder=clip)
    extract(video, tmp_path / "faster", encoder=siglip, fps=2)
    for arguments, message in [
        ((RED, tmp_path / "other", *run), "another encoder than the run"),
        ((RED, video, *run, "--encoder", clip), "another encoder"),
        ((RED, tmp_path / "faster", *run), "trained on 1"),
        ((RED, video, *run, "--fps", 3), "trained on 1"),
        (("purple haze", haystack, *run), "knows no word"),
        ((RED, haystack, "--run", tmp_path), "not a run folder"),
    ]:
        errors = call("find", *arguments, status=2)[1]
        assert message in errors
        assert "to extract" not in errors


def test_a_run_on_word_vectors_needs_a_word_that_it_knows(tmp_path, home, haystack, call):
    vectors = np.random.default_rng(0).normal(size=(len(COLOURS) + 1, 8)).round(3)
    lines = [
        " ".join([word, *map(str, row)]) for word, row in zip([*COLOURS, "screen"], vectors, strict=True)
    ]
    (tmp_path / "glove.txt").write_text("\n".join(lines))
    data = {"train": home / "labels.csv", "features": home / "store", "text": tmp_path / "glove.txt"}
    training.train("mq", **data, out=tmp_path / "run", settings=SMALL_MQ | {"epochs": 1})
    assert Path(find(RED, haystack, run=tmp_path / "run")[0].video).name in ("long.mp4", "short.mp4")
    assert "knows no word" in call("find", "purple haze", haystack, "--run", tmp_path / "run", status=2)[1]
