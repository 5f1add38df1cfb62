"""The verdict names what matters most, and claims no share that rests on an unknown size."""

import re
import shutil

import pytest

from tests import builders, mil_text
from tests.harness import BENCHMARK, CASES, FAST_ON_THE_ANE, PTE, Mac, case, run, run_mil

UNSIZED = "tensor<fp16, [1, 256, ?, ?]>"
CONV = "conv(weight = tensor<fp16, [256, 256, 3, 3]>([1]), x = {})"
WIDE_CONV = "conv(weight = tensor<fp16, [256, 4, 1, 17]>([1]), x = {})"


def verdict(model):
    return run(model, "--json").findings["verdict"]


def share_gate(model, minimum):
    (gate,) = run(model, "--static", "--min_ane_compute", minimum, "--json").findings["gates"]
    return gate["outcome"], gate["detail"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("kokoro_fold.bad", "on an M1, M2 or M3, only 39% of the work can run there"),
        ("samvit_decoder.bad", "an input's shape is a range"),
        ("gemma4_vision.bad_norm_only", "if its values are large or tiny"),
        ("cactus734_mask.bad", "gives NaN"),
        ("computed_kernels", "computed at each prediction"),
    ],
)
def test_it_names_the_possible_finding_that_matters_most_and_raises_no_alarm(name, words):
    result = run(case(name), "--json")
    assert words in result.findings["verdict"]
    assert result.attention == []


@pytest.mark.parametrize("model", sorted(CASES.glob("pitfalls/*.mlpackage")), ids=lambda model: model.stem)
def test_it_says_all_only_if_no_op_is_refused(model):
    result = run(model, "--json")
    refused_count = sum(op["ane_supported"] is False for op in result.ops)
    text = result.findings["verdict"]
    assert not (refused_count and "all of" in text)
    if light := re.search(r"except for (\d+) light op", text):
        assert int(light[1]) == refused_count


@pytest.mark.parametrize(
    ("kinds", "words"),
    [
        ("wide", "none of this model can run"),
        ("wide wide wide wide wide head", "most of this model can't run"),
        ("wide conv", "part of this model can't run"),
        ("conv conv acos", "can run on the Neural Engine (ANE), except for 1 light op."),
        ("conv conv", "all of this model can run"),
    ],
)
def test_it_says_how_much_is_refused(kinds, words, tmp_path):
    assert words in verdict(mil_text.chain(tmp_path / "model.mil", *kinds.split()))


def test_after_a_failure_of_core_ml_a_clean_static_check_is_left_out(tmp_path):
    result = Mac(tmp_path, faults=[{"do": "abort", "stage": "plan"}]).run(builders.deep(8), "--json")
    assert result.findings["verdict"].startswith("Core ML failed")
    assert "static" not in result.findings["verdict"]


# Unknown sizes


def unsized(path, *calls):
    statements = [f"{UNSIZED} t{number + 1} = {call.format(f't{number}')}" for number, call in enumerate(calls)]
    path.write_text(mil_text.program(*statements, inputs=f"{UNSIZED} t0", result=f"t{len(calls)}"))
    return path


def test_a_light_op_beside_heavy_ops_of_unknown_size_gets_no_share_and_raises_no_alarm():
    model = case("classifier_enum.mlmodelc")
    result = run(model, "--json")
    cause = result.named("causes", "cumsum op")
    assert (result.attention, cause["flops_share"], cause["weight"]) == ([], None, None)
    assert "%" not in run(model, "--show_ops").out
    assert share_gate(model, 99)[0] == "can't judge"
    assert share_gate(case("classifier_enum.mlpackage"), 99)[0] == "met"


@pytest.mark.parametrize(
    ("calls", "attention", "outcome"),
    [
        ([CONV, CONV, "acos(x = {})"], [], "can't judge"),
        ([CONV, "acos(x = {})", CONV], ["acos op"], "can't judge"),
        ([WIDE_CONV, *[CONV] * 150], ["large conv kernel"], "can't judge"),
        ([WIDE_CONV, "relu(x = {})", WIDE_CONV], ["large conv kernel"], "not met"),
    ],
)
def test_with_unknown_sizes_a_cause_matters_if_it_is_heavy_or_interrupts(calls, attention, outcome, tmp_path):
    model = unsized(tmp_path / "model.mil", *calls)
    assert run(model, "--json").attention == attention
    assert share_gate(model, 50)[0] == outcome
    assert run(model, "--baseline", model, "--no_regression", "--json").gates == ["met"]


def test_a_reduction_that_coremltools_folds_does_not_stop_size_inference():
    result = run(case("mean_range"), "--json")
    assert (result.json["graphs"][0]["size_inference"], result.names("unchecked")) == ("done", [])


# Around the verdict


def test_a_static_share_gate_is_for_an_m4_and_names_older_chips_that_would_miss_it():
    outcome, detail = share_gate(case("kokoro_fold.bad"), 95)
    assert (outcome, "an M4's ANE" in detail) == ("met", True)
    assert "On an M1, M2 or M3, only 39.3% can" in detail
    assert "M3" not in share_gate(case("kokoro_fold.bad"), 30)[1]


def test_the_forecast_is_printed_only_where_it_differs_and_then_with_its_reason():
    assert "forecast" not in run(case("kokoro_fold.bad")).out
    assert "of the FLOPs on the ANE, since switching devices" in run(case("norms_in_fp32")).prose


def test_where_one_cause_holds_every_op_the_table_sums_up_the_light_types(tmp_path):
    kinds = ["relu", "tanh", "exp", "log", "abs", "sqrt", "erf", "gelu", "silu", "floor", "ceil", "sign"]
    statements = [f"tensor<fp32, [1, 16]> t{number + 1} = {kind}(x = t{number})" for number, kind in enumerate(kinds)]
    run_mil(tmp_path, mil_text.program(*statements, inputs="tensor<fp32, [1, 16]> t0", result="t12"))
    assert "(4 others) 4 4 33.3% 1" in run(tmp_path / "model.mil").prose


def test_what_several_models_share_is_printed_once(tmp_path):
    for name in "abc":
        shutil.copytree(case("wave_enum.mlmodelc"), tmp_path / f"{name}.mlmodelc")
    prose = run(tmp_path).prose
    for words in ("whether this model can run", "ops may be too large", "converted with"):
        assert prose.count(words) == 1


ALL_CLEAR = "all of this model can run"


def test_what_may_be_the_authors_choice_is_called_that():
    for model in (case("katago_accumulate.fixed"), case("s3od_patch_embedding.fixed"), PTE / "llm_int4_cpu_only.pte"):
        assert "on purpose" in run(model).prose
    assert "on purpose" not in run(builders.fp32()).prose


def test_what_is_unchecked_stays_visible_and_is_no_all_clear():
    result = run(case("mobius_fused_waveform.bad"), "--markdown")
    assert "Not checked: large kernels with a stride" in result.visible
    assert ALL_CLEAR not in run(builders.network()).prose


@pytest.mark.parametrize("form", [[], ["--markdown"]])
def test_a_report_with_nothing_to_fix_ends_with_the_next_command(form, tmp_path):
    model = case("einsum_attention")
    mac = Mac(tmp_path, latencies=FAST_ON_THE_ANE)
    static = run(model, *form)
    assert ALL_CLEAR in static.prose
    assert static.prose.endswith("to get Core ML's plan.")
    assert mac.run(model, *form).prose.endswith("add `--benchmark`.")
    assert mac.run(model, *BENCHMARK, *form).prose.endswith("`--trace`.")


def test_a_close_call_is_not_called_too_little_work(tmp_path):
    small = "tensor<fp16, [1, 64, 16, 16]>"
    statement = f"{small} y = conv(weight = tensor<fp16, [64, 64, 5, 5]>([1]), x = x)"
    result = run_mil(tmp_path, mil_text.program(statement, inputs=f"{small} x"))
    assert (result.ops[0]["forecast"], result.findings["close_calls"]) == ("CPU", ["model.mil"])
    assert "too little work" not in run(tmp_path / "model.mil").out


def test_the_model_that_is_worst_off_leads_a_summary():
    verdict = run(case("einsum_attention"), case("scores_argmax"), case("pools1"), "--json").findings["verdict"]
    assert "part of pools1.mlpackage can't run" in verdict
    assert verdict.endswith("In all, 1 of 3 models needs attention.")
