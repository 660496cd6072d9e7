"""The GPU check's orchestration, with small commands in place of its stages."""

import json
import sys

import pytest

from benchmarks.gpu import readers, stages
from benchmarks.gpu.cases import FUSED_OPS
from benchmarks.gpu.check import check, main
from benchmarks.gpu.stages import Context, Skipped, Stage
from benchmarks.gpu.steps import Failed, Step


def stage(code, seconds=60, read=str, **options):
    return Stage(lambda context: [Step("step", [sys.executable, "-c", code], read)], seconds, **options)


def absent(context):
    raise Skipped("no such tool")


def test_a_failure_stops_nothing_and_only_success_on_a_gpu_passes(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.get_device_name", lambda: "a card")
    planned = {
        "exits": stage("raise SystemExit('the reason')"),
        "hangs": stage("import time; time.sleep(600)", seconds=0.3, shares_the_gpu=True),
        "silent": stage("pass", read=readers.read_sanitizer, shares_the_gpu=True),
        "missing": Stage(lambda context: [Step("step", [tmp_path / "nothing"])], 60),
        "absent": Stage(absent, 60),
        "works": stage("print(6 * 7)"),
    }
    assert check(planned, Context(tmp_path, tmp_path, gpu=True), limit=120) == 1
    report = (tmp_path / "report.md").read_text()
    for name, status in zip(planned, ["FAILED"] * 4 + ["skipped", "passed"], strict=True):
        assert f"| {name} | {status} |" in report
    assert all(text in report for text in ("the reason", "time limit", "no such tool", "\n42"))


def test_without_a_gpu_nothing_is_called_passed(tmp_path):
    planned = {"works": stage("pass"), "ncu": stages.STAGES["ncu"]}
    assert check(planned, Context(tmp_path, tmp_path, gpu=False), limit=60) == 0
    report = (tmp_path / "report.md").read_text()
    assert "| works | rehearsed |" in report
    assert "| ncu | skipped |" in report
    assert "passed" not in report


def test_an_unknown_stage_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["benh"])
    assert "'benh' is not a stage" in capsys.readouterr().err


def test_faults_in_a_command_s_output_are_noticed(tmp_path):
    assert readers.read_sanitizer("========= ERROR SUMMARY: 0 errors") == "ERROR SUMMARY: 0 errors"
    with pytest.raises(Failed, match="1 hazard"):
        readers.read_sanitizer("========= RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)")
    assert "3 passed" in readers.read_tests("3 passed, 9 deselected in 1.20s")
    with pytest.raises(Failed, match="no test ran"):
        readers.read_tests("3 skipped, 9 deselected in 1.20s")
    for last in (2.5, float("nan")):
        (tmp_path / "metrics.jsonl").write_text("\n".join(json.dumps({"loss": x}) for x in (2.0, last)))
        with pytest.raises(Failed, match="did not fall"):
            readers.read_training(tmp_path, "")


def test_ncu_page_becomes_a_table():
    header = '"ID","Kernel Name","gpu__time_duration.sum","sm__throughput.avg.pct_of_peak_sustained_elapsed"'
    rows = [f'"0","void vtgfast::{op}_run<__half>(int, int)","12,300","61.2"' for op in FUSED_OPS]
    page = ["==PROF== Connected", header, '"","","ns","%"', *rows]
    assert "| word_gate_run | 12 | 61 | - |" in readers.summarize_ncu("\n".join(page))
    with pytest.raises(Failed, match="no kernel of span_argmax"):
        readers.summarize_ncu("\n".join(page[:-1]))
