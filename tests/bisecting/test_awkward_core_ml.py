"""--bisect against each awkward habit of Core ML's, one at a time, and what the user then reads."""

import os
from unittest import mock

import numpy as np
import pytest

from tests import builders, generated
from tests.bisecting.helpers import ABORT, bisect, bisection
from tests.harness import BENCHMARK, FAST_ON_THE_ANE, Mac, case, released, run, sampled

CORRUPT = {"do": "corrupt", "stage": "predict", "on": "ANE"}


def outputs(first, last):
    return [f"op{number}" for number in range(first, last + 1)]


# What a clean cut clears


@pytest.mark.parametrize(
    ("fault", "flags"),
    [(ABORT, []), ({"do": "refuse", "stage": "plan"}, []), ({"do": "abort", "stage": "load"}, BENCHMARK)],
    ids=["abort", "refusal", "load"],
)
def test_a_clean_cut_does_not_clear_the_ops_that_it_ran_on_the_cpu(fault, flags, tmp_path):
    _, result = bisect(tmp_path, builders.deep(24), [fault | {"op": "op11", "on": "ANE"}], *flags, trailing_on_cpu=3)
    found = bisection(result)
    assert (found["outcome"], found["ops"][0], found["ops"][-1]) == ("found", "op11", "op14")
    assert "between op 11 and op 14" in result.findings["verdict"]


def test_the_gpu_clears_no_fault_of_the_ane(tmp_path):
    fault = {"do": "abort", "stage": "plan", "op": "op5", "on": "ANE"}
    _, result = bisect(tmp_path, builders.deep(24), [fault], "--compute_units", "all", gpu_below=15)
    assert (bisection(result)["compute_units"], bisection(result)["ops"]) == ("cpu_and_ne", ["op5"])


def test_under_all_alone_a_cut_on_the_gpu_clears_nothing(tmp_path):
    fault = {"do": "abort", "stage": "plan", "op": "op5", "on": "ANE", "units": "ALL"}
    _, result = bisect(tmp_path, builders.deep(24), [fault], "--compute_units", "all", gpu_below=15)
    found = bisection(result)
    assert (found["compute_units"], found["outcome"], found["ops"]) == ("all", "can't tell", outputs(1, 15))


def test_a_wrong_mask_stays_in_question_until_an_op_uses_it(tmp_path):
    kinds = ["conv", "relu", "greater", "conv", "relu", "conv", "select", "conv"]
    model = generated.package(tmp_path / "m.mlpackage", {"main": kinds})
    _, result = bisect(tmp_path, model, [CORRUPT | {"op": "op3"}], *BENCHMARK)
    assert bisection(result)["ops"] == ["op3", "op7"]
    assert "One of these: greater (op 3 of 8)" in result.notes("The model")[0]


# What counts as the model's own failure


@pytest.mark.parametrize(
    ("fault", "other"),
    [
        ({"do": "raise", "words": "Error -14."}, {"do": "raise", "words": "Error -5."}),
        ({"do": "abort"}, {"do": "kill"}),
        ({"do": "abort"}, {"do": "abort", "stage": "predict"}),
    ],
    ids=["message", "signal", "stage"],
)
def test_another_failure_proves_nothing(fault, other, tmp_path):
    at_the_load = {"stage": "load", "units": "CPU_AND_NE"}
    faults = [
        at_the_load | other | {"model": ".cut", "depth": 10, "most_ops": 14},
        at_the_load | fault | {"op": "op20"},
    ]
    _, result = bisect(tmp_path, builders.deep(24), faults, *BENCHMARK)
    assert bisection(result)["ops"] == ["op20"]


def test_a_cut_that_fails_alike_on_the_cpu_proves_nothing(tmp_path):
    faults = [{"do": "abort", "stage": "plan", "model": ".cut", "depth": 10, "most_ops": 14}, ABORT | {"op": "op20"}]
    assert bisection(bisect(tmp_path, builders.deep(24), faults)[1])["ops"] == ["op20"]


@pytest.mark.parametrize("home_fault", [{"do": "empty"}, {"do": "raise", "words": "No home."}])
def test_where_plans_work_only_in_the_users_own_home_the_search_goes_on_there(home_fault, tmp_path):
    faults = [ABORT | {"op": "op11", "private": False}, home_fault | {"stage": "plan", "private": True}]
    assert bisection(bisect(tmp_path, builders.deep(24), faults)[1])["ops"] == ["op11"]


# Faults that come and go, and errors that build up


@pytest.mark.parametrize(
    "spares", [[False, False, True], [False, False, True, True], [False, False, True, True, False]]
)
@pytest.mark.parametrize("op", sampled(["op3", "op11"], 2, start=1))
def test_a_fault_that_comes_and_goes_is_reported_as_that(op, spares, tmp_path):
    _, result = bisect(tmp_path, builders.deep(24), [ABORT | {"op": op, "spares": spares}])
    found = bisection(result)
    assert (found["outcome"], found["longest_clean"], op in found["ops"]) == ("can't tell", 0, True)
    assert "comes and goes" in found["detail"]
    assert "only at some tries" in result.findings["verdict"]


def test_the_deciding_clean_cut_works_three_times_running(tmp_path):
    for op in ("op11", "op12"):
        _, result = bisect(tmp_path / op, builders.deep(24), [ABORT | {"op": op}])
        found = bisection(result)
        assert [step["last_op"] for step in found["steps"][-3:]] == [found["longest_clean"]] * 3


def test_a_flexible_shape_is_not_blamed_for_a_fault_that_spared_the_fixed_copy(tmp_path):
    _, result = bisect(tmp_path, builders.ranged(), [ABORT | {"spares": [False, False, True, True]}])
    assert (bisection(result)["outcome"], bisection(result)["doubt"]) == ("can't tell", "comes and goes")


def test_an_error_that_builds_up_is_reported_as_that_with_its_size_at_each_cut(tmp_path):
    _, result = bisect(tmp_path, builders.deep(160), [], *BENCHMARK, rounding=0.004)
    found = bisection(result)
    assert (found["outcome"], len(found["ops"])) == ("can't tell", 160)
    for step in found["steps"]:
        assert step["output_error"] == pytest.approx(0.004 * step["last_op"], abs=1e-3)
        assert f"{step['output_error']:.1%} after op {step['last_op']}" in found["detail"]


def test_a_jump_in_the_error_is_found_beside_rounding(tmp_path):
    _, result = bisect(tmp_path, builders.deep(24), [CORRUPT | {"op": "op11"}], *BENCHMARK, rounding=0.004)
    assert bisection(result)["ops"] == ["op11"]


def test_a_plan_that_fails_and_then_works_is_reported_with_both_results(tmp_path):
    result = Mac(tmp_path, faults=[ABORT | {"spares": [False, True]}]).run(builders.deep(8), "--json")
    assert (result.status, result.attention, {op["device"] for op in result.ops}) == (0, ["Core ML failed"], {"ANE"})
    assert "failed once, and worked at a second try" in result.findings["verdict"]
    assert "SIGABRT" in result.notes("Core ML failed")[0]


# The first NaN


@pytest.mark.parametrize("has_infinity", [False, True])
def test_nan_on_the_cpu_too_is_searched_for_there_with_the_users_inputs(has_infinity, tmp_path):
    np.savez(tmp_path / "inputs.npz", x=np.full((1, 8), 300, "float32"))
    faults = [{"do": "nan", "stage": "predict", "op": "op11"}, {"do": "inf", "stage": "predict", "op": "op3"}]
    faults += [{"do": "inf", "stage": "predict", "op": "op10"}] * has_infinity
    mac, result = bisect(tmp_path, builders.deep(24), faults, *BENCHMARK, "--inputs", tmp_path / "inputs.npz")
    found = bisection(result)
    assert (found["symptom"], found["compute_units"], found["ops"]) == ("wrong outputs", "cpu_only", ["op11"])
    assert ("op10 already holds an infinity" in found["detail"]) == has_infinity
    assert {(call["units"], call["inputs"]["x"]["max"]) for call in mac.calls("predict")[4:]} == {("CPU_ONLY", 300)}


def test_an_infinity_alone_is_no_symptom(tmp_path):
    _, result = bisect(tmp_path, builders.deep(24), [], *BENCHMARK, outputs={"CPU_ONLY": {"first": "inf"}})
    assert (result.attention, result.json["graphs"][0]["bisection"]) == (["wrong outputs"], None)


def test_the_search_for_nan_runs_on_a_virtual_mac_whose_plans_have_no_costs(tmp_path):
    """The twin of the test in test_on_a_mac.py."""
    fault = {"do": "nan", "stage": "predict", "op": "root"}
    settings = {"sysctl": {"kern.hv_vmm_present": "1"}, "weight": None}
    _, result = bisect(
        tmp_path, builders.nan_from_a_root(), [fault], "--compute_units", "cpu_only", *BENCHMARK, **settings
    )
    assert (bisection(result)["outcome"], bisection(result)["ops"]) == ("found", ["root"])
    assert "Core ML's plan puts 0 of" in result.findings["verdict"]


# What the user gets


@pytest.mark.parametrize(
    ("fault", "flags", "name"),
    [
        (ABORT, [], "Core ML failed"),
        (ABORT | {"do": "noise", "words": "ANECCompile() FAILED"}, [], "ANE compile failure"),
        (CORRUPT, BENCHMARK, "wrong outputs"),
        ({"do": "nan", "stage": "predict"}, BENCHMARK, "wrong outputs"),
    ],
)
def test_a_failure_is_one_finding_with_the_result_and_nothing_suggests_another_search(fault, flags, name, tmp_path):
    mac = Mac(tmp_path, faults=[fault | {"op": "op11"}], latencies=FAST_ON_THE_ANE)
    result = mac.run(builders.deep(24), *flags, "--bisect", "--save", tmp_path / "saved.json")
    assert run(tmp_path / "saved.json", "--json").attention == [name]
    assert (result.out.count("Fix:"), result.prose.count("once op 11 (linear) is added")) == (1, 2)
    assert "--bisect" not in result.out


@pytest.mark.parametrize("model", [builders.network, builders.two_stages, lambda: case("wave_enum.mlmodelc")])
def test_no_search_is_suggested_for_a_model_that_it_would_refuse(model, tmp_path):
    result = Mac(tmp_path, faults=[ABORT]).run(model(), "--show_ops")
    assert ("Core ML failed" in result.out, "--bisect" in result.out) == (True, False)


def test_a_failure_on_another_device_stays_a_finding_of_its_own(tmp_path):
    faults = [
        {"do": "noise", "stage": "plan", "op": "op9", "on": "ANE", "words": "ANECCompile() FAILED"},
        {"do": "raise", "stage": "load", "op": "op9", "on": "ANE", "words": "No ANE."},
        {"do": "abort", "stage": "load", "units": "CPU_AND_GPU", "op": "op3"},
    ]
    _, result = bisect(tmp_path, builders.deep(24), faults, *BENCHMARK)
    searched, other = result.notes()
    assert ("once op 9" in searched, "No ANE." in searched, "GPU" in searched) == (True, True, False)
    assert ("under CPU_AND_GPU" in other, "No ANE." in other) == (True, False)


def test_one_partitions_failure_does_not_hide_anothers_wrong_outputs(tmp_path):
    model = generated.pte(tmp_path / "m.pte", {"forward": [["conv", "relu:first"], ["conv", "relu:second"]]})
    faults = [{"do": "raise", "stage": "load", "op": "first", "on": "ANE"}, CORRUPT | {"op": "second"}]
    _, result = bisect(tmp_path, model, faults, *BENCHMARK)
    assert sorted(result.attention) == ["Core ML failed", "wrong outputs"]


def test_rounding_before_a_faulty_op_does_not_clear_it(tmp_path):
    _, result = bisect(tmp_path, builders.deep(160), [CORRUPT | {"op": "op150"}], *BENCHMARK, rounding=0.004)
    assert "op150" in bisection(result)["ops"]
    assert "can't tell at which op" in result.findings["verdict"]


def test_where_it_cannot_tell_it_names_no_op(tmp_path):
    _, result = bisect(tmp_path, builders.deep(24), [ABORT | {"op": "op3"}], least_ops=20)
    assert bisection(result)["outcome"] == "can't tell"
    assert " of 24)" not in result.notes("A cut")[0]


def test_a_fault_in_a_loop_is_not_put_on_the_last_op_of_its_body(tmp_path):
    model = builders.open_ended_loop("linear")
    ops = run(model, "--json").ops
    (loop,) = (number for number, op in enumerate(ops, 1) if op["type"] == "while_loop")
    _, result = bisect(tmp_path, model, [ABORT | {"op": ops[loop - 1]["output"]}])
    assert bisection(result)["op_numbers"][:4] == [loop, loop + 1, loop + 2, loop + 3]
    assert f"One of these: while_loop (op {loop} of" in bisection(result)["detail"]


def test_where_the_flexible_shape_is_at_fault_the_fix_gives_the_shapes_and_no_call(tmp_path):
    _, result = bisect(tmp_path, case("kv_range"), [ABORT | {"flexible": True}], "--shape", "x=1,8,64")
    fix = result.named("causes", "range shape")["fix"]
    assert fix.startswith("Export again with fixed shapes, such as x[1,8,64]")
    assert ("where to write its cache" in fix, "ct." in fix) == (True, False)
    assert result.attention == ["range shape"]
    saved = run(released("0.5.0_bisected_flexible"), "--json").named("causes", "range shape")["fix"]
    assert saved.startswith("Export again with fixed shapes, such as x[4,16]")


def test_no_cut_is_left_without_an_input(tmp_path):
    def body(x):
        noise = builders.mb.random_normal(shape=[1, 8], mean=np.float16(0), stddev=np.float16(1))
        return builders.mb.add(x=builders.mb.relu(x=noise), y=x)

    builders.convert(body, builders.spec(1, 8)).save(str(tmp_path / "m.mlpackage"))
    _, result = bisect(tmp_path, tmp_path / "m.mlpackage", [ABORT])
    assert [(step["last_op"], step["result"]) for step in bisection(result)["steps"]] == [(3, "symptom")]


def test_a_temp_folder_without_hard_links_works(tmp_path):
    with mock.patch.object(os, "link", side_effect=PermissionError):
        _, result = bisect(tmp_path, builders.deep(24), [ABORT | {"op": "op11"}])
    assert bisection(result)["ops"] == ["op11"]


def test_a_failure_that_is_printed_at_each_prediction_is_the_same_however_often(tmp_path):
    fault = {"do": "noise", "stage": "predict", "op": "op11", "on": "ANE", "words": "ANECCompile() FAILED"}
    _, result = bisect(tmp_path, builders.deep(24), [fault], *BENCHMARK)
    assert (bisection(result)["ops"], result.json["graphs"][0]["compile_failure"]) == (["op11"], "ANECCompile() FAILED")
