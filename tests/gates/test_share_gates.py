"""The share gates: each is met, not met or can't judge, and nothing that is out of sight makes one met."""

import shutil

import pytest

from tests import builders, mil_text, xcode
from tests.harness import ANE_FAILURE, BENCHMARK, EXAMPLE, PTE, Mac, case, released, run


def test_heavy_ops_outside_core_ml_leave_a_share_gate_unable_to_judge():
    result = run(case("linears_outside"), "--static", "--min_ane_compute", 95, "--json")
    assert (result.status, result.gates) == (1, ["can't judge"])
    assert "linear" in result.named("unchecked", "ops outside Core ML")["detail"]


def test_another_backend_is_unchecked_and_light_steps_block_nothing():
    assert run(PTE / "coreml_and_xnnpack.pte", "--static", "--min_ane_compute", 1).status == 1
    result = run(EXAMPLE, "--static", "--min_ane_compute", 1, "--json")
    assert (result.status, result.names("unchecked")) == (0, [])


def test_a_gate_that_fails_on_what_is_known_stays_exit_3():
    result = run(case("linears_outside"), "--static", "--min_ane", 100, "--min_ane_compute", 95, "--json")
    assert (result.status, result.gates) == (3, ["not met", "can't judge"])


@pytest.mark.parametrize("form", [[], ["--markdown"]])
@pytest.mark.parametrize(
    ("model", "minimum", "outcome"),
    [("pools1", 50, "met"), ("long_fixed", 95, "not met"), ("linears_outside", 95, "can't judge")],
)
def test_a_gates_result_stands_in_the_report_itself(model, minimum, outcome, form):
    out = run(case(model), "--static", "--min_ane_compute", minimum, *form).out
    assert f"--min_ane_compute {minimum}: {outcome}." in out


@pytest.mark.parametrize("gate", ["--min_ane", "--min_ane_compute"])
def test_a_failure_that_core_ml_printed_meets_no_gate(gate, tmp_path):
    result = Mac(tmp_path, faults=[ANE_FAILURE]).run(builders.masked(), gate, 50, "--json")
    assert {op["device"] for op in result.ops} == {"ANE"}
    assert (result.status, result.gates) == (3, ["not met"])


def test_a_part_that_a_recorded_plan_does_not_cover_is_unchecked(tmp_path):
    second = run(EXAMPLE, "--json").json["graphs"][1]["ops"]
    result = run(EXAMPLE, "--plan", xcode.write(tmp_path, xcode.rows(second)), "--min_ane", 1, "--json")
    assert (result.status, result.names("unchecked")) == (1, ["parts without a plan"])


def test_a_gate_does_not_pass_a_folder_with_a_model_that_could_not_be_read(tmp_path):
    (tmp_path / "good.mil").write_text(mil_text.program(f"{mil_text.TENSOR} y = relu(x = x)"))
    (tmp_path / "empty.mlpackage").mkdir()
    result = run(tmp_path / "good.mil", tmp_path / "empty.mlpackage", "--static", "--min_ane", 1, "--json")
    assert (result.status, result.names("unchecked")) == (1, ["empty.mlpackage"])
    assert "empty.mlpackage" in result.findings["gates"][0]["detail"]


def test_a_gate_that_is_met_says_that_the_weights_are_missing(tmp_path):
    model = shutil.copytree(builders.masked(), tmp_path / "model.mlpackage")
    next(model.rglob("weight.bin")).unlink()
    result = run(model, "--static", "--min_ane", 1, "--baseline", builders.masked(), "--no_regression", "--json")
    assert ["Incomplete file" in gate["detail"] for gate in result.findings["gates"]] == [True, True]


def test_a_refused_loops_body_counts_against_a_share_gate():
    result = run(case("gru_loop"), "--static", "--min_ane_compute", 12, "--json")
    assert (result.gates, result.names("unchecked")) == (["not met"], [])
    assert run(case("gru_loop"), "--static", "--min_ane_compute", 11).status == 0


@pytest.mark.parametrize(("body_op", "outcome"), [("linear", "can't judge"), ("tanh", "met")])
def test_a_heavy_loop_whose_runs_we_cannot_count_leaves_a_share_gate_in_doubt(body_op, outcome):
    assert run(builders.open_ended_loop(body_op), "--static", "--min_ane_compute", 95, "--json").gates == [outcome]


def test_a_loop_that_a_release_counted_once_leaves_a_share_gate_in_doubt():
    assert run(released("0.3.0_gru_loop"), "--static", "--min_ane_compute", 95, "--json").gates == ["can't judge"]


def test_a_plan_without_costs_is_said_to_go_by_flops(tmp_path):
    err = Mac(tmp_path, weight=None).run(builders.masked(), "--min_ane_compute", 95).err
    assert "by Core ML's plan, 100.0% of the FLOPs" in err


@pytest.mark.parametrize(
    ("model", "outcome"),
    [
        ("decode_fp32", "not met"),
        ("decode_fp16", "met"),
        ("wave_enum_short_first", "not met"),
        ("wave_enum.mlpackage", "not met"),
        ("wave_enum.mlmodelc", "can't judge"),
        ("loop_counter_first", "not met"),
        ("loop_counter_second", "not met"),
        ("lfs_3gb", "not met"),
    ],
)
def test_the_cases(model, outcome):
    assert run(case(model), "--static", "--min_ane_compute", 95, "--json").gates == [outcome]


@pytest.mark.parametrize("gate", ["--min_ane", "--min_ane_compute"])
@pytest.mark.parametrize(("refused", "function"), [(["matmul"], "decode"), (["linear", "relu"], "prefill")])
def test_each_function_is_judged_on_its_own(refused, function, gate, tmp_path):
    result = Mac(tmp_path, refused=refused).run(builders.multifunction(), gate, 50, "--json")
    assert result.gates == ["not met"]
    assert result.findings["gates"][0]["detail"].startswith(f"In multifunction.mlpackage: {function},")


def test_a_function_without_heavy_ops_is_passed_over_and_named(tmp_path):
    bodies = {
        "decode": f"{mil_text.TENSOR} y = matmul(x = x, y = x)",
        "sample": f"{mil_text.TENSOR} y = argsort(x = x)",
    }
    model = mil_text.compiled(tmp_path / "m.mlmodelc", mil_text.functions(bodies), list(bodies))
    (gate,) = run(model, "--static", "--min_ane_compute", 95, "--json").findings["gates"]
    assert gate["outcome"] == "met"
    assert "We passed over sample" in gate["detail"]
    assert run(model, "--function", "sample", "--static", "--min_ane_compute", 95).status == 3


def test_a_ptes_getters_are_passed_over_and_named():
    (gate,) = run(case("llama_ane"), "--static", "--min_ane_compute", 95, "--json").findings["gates"]
    assert gate["outcome"] == "met"
    assert "get_" in gate["detail"]


@pytest.mark.parametrize(("minimum", "outcome"), [(95, "met"), (99, "can't judge")])
def test_an_unknown_leaves_a_gate_unable_to_judge_only_if_it_could_change_the_outcome(minimum, outcome, tmp_path):
    model = mil_text.chain(tmp_path / "m.mil", "wide", "conv")
    model.write_text(model.read_text().replace("x = t0", "strides = tensor<int32, [2]>([2, 2]), x = t0"))
    result = run(model, "--static", "--min_ane_compute", minimum, "--json")
    assert (result.gates, result.names("unchecked")) == ([outcome], ["large kernels with a stride"])


def test_a_largest_shape_that_could_not_be_checked_leaves_a_static_gate_unable_to_judge(tmp_path):
    model = case("qwen77_stateful_decode.bad")
    result = run(model, "--static", "--min_ane_compute", 50, "--json")
    assert (result.gates, result.names("unchecked")) == (["can't judge"], ["the largest shape"])
    assert Mac(tmp_path).run(model, "--min_ane_compute", 50, "--json").gates == ["met"]


def test_a_range_with_no_upper_bound_is_judged_at_its_default_shape_and_says_so(tmp_path):
    model = shutil.copytree(builders.ranged(), tmp_path / "m.mlpackage")
    with builders.editing(model) as spec:
        spec.description.input[0].type.multiArrayType.shapeRange.sizeRanges[0].upperBound = -1
    (gate,) = run(model, "--static", "--min_ane_compute", 95, "--json").findings["gates"]
    assert gate["outcome"] == "met"
    assert "at its default shape" in gate["detail"]


@pytest.mark.parametrize("gate", ["--min_ane", "--min_ane_compute"])
def test_a_measured_fallback_meets_no_share_gate(gate, tmp_path):
    result = Mac(tmp_path).run(builders.masked(), *BENCHMARK, gate, 50, "--json")  # Every setting takes 1 ms.
    assert (result.attention, result.gates) == (["silent fallback"], ["not met"])


def test_min_ane_passes_a_wide_head_but_says_so_and_min_ane_compute_does_not():
    result = run(case("llm"), "--static", "--min_ane", 80)
    assert result.status == 0
    assert "only 4.8% of the work" in result.err
    result = run(case("llm"), "--static", "--min_ane_compute", 85)
    assert result.status == 3
    assert "4.8% of the FLOPs" in result.err


def test_min_ane_compute_leaves_out_normal_ops_and_needs_a_plan_or_static(tmp_path):
    mac = Mac(tmp_path, refused=["cast", "band_part"])
    assert mac.run(PTE / "conv.pte", "--min_ane_compute", 100).status == 0
    assert mac.run(builders.masked(), "--min_ane_compute", 80).status == 0
    assert mac.run(builders.masked(), "--min_ane_compute", 81).status == 3
    assert mac.run(PTE / "llm_int4_cpu_only.pte", "--min_ane_compute", 1).status == 3
    assert run(PTE / "conv.pte", "--min_ane_compute", 0).status == 1
