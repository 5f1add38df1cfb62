"""Whose fault a failure is, through the double."""

import json

import pytest

from tests import builders, mil_text
from tests.harness import ANE_FAILURE, BENCHMARK, FAST_ON_THE_ANE, Mac, case, run

STATEFUL = "ct2631_state_width.bad"  # It has a suspect, and is for iOS 18.


@pytest.mark.parametrize("flags", [[], BENCHMARK])
def test_a_model_that_is_too_new_is_told_the_macos_that_it_needs(flags, tmp_path):
    mac = Mac(tmp_path, macos="14.6")
    result = mac.run(case(STATEFUL), *flags, "--json")
    assert (result.status, result.attention, mac.calls("compile")) == (1, [], [])
    assert "This model needs macOS 15 or later, and this is 14.6" in result.json["graphs"][0]["no_plan"]
    assert "static check" in result.findings["verdict"]


@pytest.mark.parametrize(
    ("specification", "opset", "macos", "needed"),
    [(10, "ios18", "15.5", 26), (0, "ios26", "14.6", 26), (9, "ios17", "14.6", 15), (10, "ios26", "26.0", None)],
)
def test_a_compiled_model_is_too_new_by_its_header_or_its_opset(specification, opset, macos, needed, tmp_path):
    text = mil_text.program(f"{mil_text.TENSOR} y = relu(x = x)").replace("ios18", opset)
    model = mil_text.compiled(tmp_path / "m.mlmodelc", text, ["main"], specification)
    result = Mac(tmp_path, macos=macos).run(model)
    assert result.status == bool(needed)
    assert (f"needs macOS {needed} or later" in result.err) == bool(needed)


@pytest.mark.parametrize(
    ("fault", "flags"),
    [
        ({"do": "raise", "stage": "compile", "words": "ANECCompile() FAILED"}, []),
        ({"do": "abort", "stage": "compile"}, BENCHMARK),
        ({"do": "hang", "stage": "compile"}, []),
        ({"do": "abort", "stage": "plan"}, ["--compute_units", "cpu_only"]),
        ({"do": "abort", "stage": "load", "units": "CPU_ONLY"}, BENCHMARK),
        (
            {"do": "raise", "units": "CPU_ONLY", "words": "Failed to build the model execution plan, error code: -14"},
            BENCHMARK,
        ),
    ],
)
def test_a_failure_in_which_the_ane_had_no_part_raises_none_of_its_suspects(fault, flags, tmp_path):
    mac = Mac(tmp_path, faults=[fault], latencies=FAST_ON_THE_ANE)
    result = mac.run(case(STATEFUL), *flags, "--save", tmp_path / "saved.json", "--json")
    assert (result.status, result.attention) == (1, ["Core ML failed"])
    assert run(tmp_path / "saved.json", "--json").attention == ["Core ML failed"]


def test_a_failure_with_the_ane_does_raise_them_also_in_a_report_of_an_earlier_release(tmp_path):
    result = Mac(tmp_path, faults=[{"do": "abort", "stage": "plan"}]).run(case(STATEFUL), "--json")
    report = result.json | {"version": "0.4.0"}
    report["graphs"][0]["internal"] = {"is_traced": True}
    (tmp_path / "old.json").write_text(json.dumps(report))
    assert result.attention == run(tmp_path / "old.json", "--json").attention == ["Core ML failed", "state width"]


def test_a_bug_of_ours_in_the_worker_is_called_ours(tmp_path, monkeypatch):
    monkeypatch.setenv("EXPECT_A_BUG", "1")
    mac = Mac(tmp_path, odd_structure=True)
    result = mac.run(case(STATEFUL), "--json")
    assert (result.status, result.attention, mac.home.exists()) == (1, [], False)
    assert "This is a bug in this script, not in your model" in result.err
    assert "AttributeError" in result.err


@pytest.mark.parametrize(("refused", "is_whole"), [([], False), (["relu"], False), ("*", True)])
def test_a_printed_failure_is_of_the_whole_model_only_if_no_op_is_on_the_ane(refused, is_whole, tmp_path):
    result = Mac(tmp_path, refused=refused, faults=[ANE_FAILURE]).run(builders.masked(), "--markdown")
    assert ("the whole model" in result.out) == is_whole
    assert "ANECCompile() FAILED" in result.visible


def test_a_failed_compile_that_we_only_infer_is_called_likely(tmp_path):
    verdict = Mac(tmp_path, refused="*").run(builders.classifier(), "--json").findings["verdict"]
    assert "Likely cause: the ANE failed on the whole model" in verdict


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"broken_python": True}, "did not start (status 1). The last thing it printed was: Fatal Python error"),
        ({"faults": [{"do": "raise", "stage": "compile", "words": "No space left on device"}]}, "The disk is full"),
    ],
)
def test_what_is_not_core_mls_fault_is_not_blamed_on_it(settings, words, tmp_path):
    report = Mac(tmp_path, **settings).run(builders.masked(), "--json").json
    assert words in report["graphs"][0]["no_plan"]
    assert (report["graphs"][0]["failures"], report["findings"]["needs_attention"]) == ([], ["band_part op"])
