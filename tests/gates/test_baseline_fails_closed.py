"""--no_regression fails closed, and "Changes" says only what both sides checked."""

import pytest

from tests import builders, generated, mil_text
from tests.gates.helpers import BAD, GOOD, against, detail, lines
from tests.harness import ANE_FAILURE, BENCHMARK, CASES, FAST_ON_THE_ANE, Mac, case, released, run


def measured(folder, name, model, **settings):
    Mac(folder / name, latencies=FAST_ON_THE_ANE, **settings).run(model, *BENCHMARK, "--save", folder / f"{name}.json")
    return folder / f"{name}.json"


# What is missing, unreadable or outside Core ML


def test_a_pte_with_a_method_in_another_backend_is_met_against_itself(tmp_path):
    model = generated.pte(tmp_path / "m.pte", {"forward": [GOOD], "other": ["XnnpackBackend"]})
    result = against(model, model)
    assert (result.gates, result.status) == (["met"], 0)


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize(
    ("damage", "outcome"), [("left", "not met"), ("cut off", "can't judge"), ("gone", "can't judge")]
)
def test_a_folder_in_which_one_pte_left_core_ml_or_was_lost_is_never_met(damage, outcome, is_saved, tmp_path):
    for side in ("before", "after"):
        for name in "ab":
            victim = generated.pte(tmp_path / side / f"{name}.pte", {"forward": [GOOD]})
    if damage == "left":
        generated.pte(victim, {"forward": ["XnnpackBackend"]})
    elif damage == "cut off":
        victim.write_bytes(victim.read_bytes()[:200])
    else:
        victim.unlink()
    after = tmp_path / "after"
    if is_saved:
        run(after, "--save", after := tmp_path / "after.json")
    result = against(tmp_path / "before", after)
    assert (result.gates, result.status != 0) == ([outcome], True)
    assert "Nothing" not in lines(result)


def test_a_baseline_with_a_model_that_could_not_be_read_is_never_met(tmp_path):
    model = generated.pte(tmp_path / "before/a.pte", {"forward": [GOOD]})
    (tmp_path / "before/b.pte").write_bytes(b"")
    run(tmp_path / "before", "--save", tmp_path / "before.json")
    assert against(tmp_path / "before.json", model).gates == ["can't judge"]


def test_a_function_that_is_too_unlike_is_no_successor(tmp_path):
    before = generated.package(tmp_path / "a.mlpackage", {"kept": GOOD, "old": ["conv", "tanh", "tanh", "tanh"]})
    after = generated.package(tmp_path / "b.mlpackage", {"kept": GOOD, "new": ["conv", "gelu", "gelu", "gelu"]})
    result = against(before, after)
    assert (result.gates, "no successor to the baseline's a.mlpackage: old" in detail(result)) == (
        ["can't judge"],
        True,
    )
    assert "It is new" in lines(result)


def test_pairing_tries_only_near_neighbours_and_still_pairs_many_changed_functions(tmp_path):
    before = {f"f{count}": ["conv"] * count for count in range(1, 120)}
    after = {f"g{count}": ["conv"] * count + ["relu"] for count in range(1, 120)}
    paths = [generated.package(tmp_path / f"{name}.mlpackage", side) for name, side in (("a", before), ("b", after))]
    result = against(*paths)
    assert (
        result.gates,
        "g90: The baseline has no namesake, so we take it for the successor of a.mlpackage: f90" in lines(result),
    ) == (["met"], True)


def test_more_heavy_ops_off_the_ane_are_not_met_where_their_size_is_unknown(tmp_path):
    for name, kinds in {"before": ["wide", "conv", "conv"], "after": ["wide", "wide", "conv", "conv"]}.items():
        path = mil_text.chain(tmp_path / name, *kinds)
        path.write_text(path.read_text().replace("64, 64", "?, ?"))
    assert against(tmp_path / "before", tmp_path / "after").gates == ["can't judge"]


def test_a_met_gate_names_a_new_possible_finding():
    result = against(*(CASES / f"reports/ct2631_state_width.{twin}.mlpackage" for twin in ("bad", "fixed")))
    assert result.gates == ["met"]
    assert "New possible finding: states." in detail(result)


# Faults that deepen


def test_a_crash_is_worse_than_a_printed_failure(tmp_path):
    before = measured(tmp_path, "before", builders.narrow(), faults=[ANE_FAILURE])
    after = measured(tmp_path, "after", builders.narrow(), faults=[ANE_FAILURE, {"do": "abort", "stage": "load"}])
    assert (against(before, after).gates, against(after, before).gates) == (["not met"], ["met"])


def test_outputs_that_differ_excuse_no_new_failure_but_a_crash_hid_them(tmp_path):
    wrong = {"outputs": {"CPU_AND_NE": {"scale": 1.25}}}
    before = measured(tmp_path, "before", builders.narrow(), **wrong)
    after = measured(tmp_path, "after", builders.narrow(), faults=[ANE_FAILURE], **wrong)
    crash = {"do": "abort", "stage": "load", "units": "CPU_AND_NE"}
    crashed = measured(tmp_path, "crashed", builders.narrow(), faults=[crash])
    assert (against(before, after).gates, against(crashed, before).gates) == (["not met"], ["met"])


def test_a_fault_that_spreads_to_another_partition_is_worse(tmp_path):
    model = generated.pte(tmp_path / "m.pte", {"forward": [["conv", "relu:first"], ["conv", "relu:second"]]})
    faults = [{"do": "corrupt", "stage": "predict", "units": "CPU_AND_NE", "op": op} for op in ("first", "second")]
    before = measured(tmp_path, "before", model, faults=faults[:1])
    after = measured(tmp_path, "after", model, faults=faults)
    assert (against(before, after).gates, against(after, before).gates) == (["not met"], ["met"])


def test_a_model_that_could_not_be_run_as_the_baseline_was_is_not_met(tmp_path):
    before = measured(tmp_path, "before", builders.image())
    assert against(before, measured(tmp_path, "after", builders.image(), pillow=False)).gates == ["can't judge"]


def test_nan_is_worse_than_outputs_that_differ(tmp_path):
    before = measured(tmp_path, "before", builders.narrow(), outputs={"CPU_AND_NE": {"scale": 1.25}})
    after = measured(tmp_path, "after", builders.narrow(), outputs={"CPU_AND_NE": {"first": "nan"}})
    assert "Its outputs now hold NaN or infinity under CPU_AND_NE" in detail(against(before, after))
    assert (against(before, after).gates, against(after, before).gates) == (["not met"], ["met"])


# What is called fixed, gone or unchanged


def test_wrong_scores_are_not_gone_once_an_argmax_hides_them(tmp_path):
    wrong = {"outputs": {"CPU_AND_NE": {"scale": 2}}}
    before = measured(tmp_path, "before", case("scores"), **wrong)
    result = against(before, measured(tmp_path, "after", case("scores_argmax"), **wrong))
    assert (result.gates, result.findings["changes"]["out_of_sight"]) == (["can't judge"], ["wrong outputs"])
    assert "Warnings gone: wrong outputs" in lines(against(before, measured(tmp_path, "right", case("scores"))))


def test_a_crash_in_the_baseline_puts_no_refused_op_out_of_sight(tmp_path):
    crash = {"do": "abort", "stage": "load", "units": "CPU_AND_GPU"}
    bad = generated.package(tmp_path / "bad.mlpackage", {"main": BAD})
    before = measured(tmp_path, "before", bad, faults=[crash], refused=["acos"])
    good = generated.package(tmp_path / "good.mlpackage", {"main": GOOD})
    changes = Mac(tmp_path).run(good, "--baseline", before, "--json").findings["changes"]
    assert ("acos op" in changes["fixed"], changes["out_of_sight"]) == (True, ["Core ML failed"])


def test_nothing_is_called_unchanged_where_nothing_could_be_compared():
    assert (
        lines(against(builders.regressor(), builders.narrow())) == "The baseline has no function with ops to compare."
    )
    assert lines(against(builders.narrow(), builders.narrow())) == "Nothing that we compare has changed."


def test_a_cause_that_one_model_still_has_is_not_also_fixed(tmp_path):
    bad = mil_text.program("tensor<int16, [4]> i = cast(x = x)", f"{mil_text.TENSOR} y = gather(x = x, indices = i)")
    good = mil_text.program(f"{mil_text.TENSOR} y = relu(x = x)")
    for name, text in {"before/a": bad, "before/b": bad, "after/a": bad, "after/b": good}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        mil_text.compiled(tmp_path / f"{name}.mlmodelc", text)
    changes = against(tmp_path / "before", tmp_path / "after").findings["changes"]
    assert (changes["fixed"], changes["remaining"]) == ([], ["gather indices"])


def test_a_long_axis_that_fp32_now_hides_is_still_there(tmp_path):
    for dtype in ("fp16", "fp32"):
        (tmp_path / dtype).write_text(mil_text.program(f"tensor<{dtype}, [1, 128256]> y = linear(x = x)"))
    assert "Still there: oversized axis" in lines(against(tmp_path / "fp16", tmp_path / "fp32"))


def test_an_empty_plan_of_the_baseline_is_said_to_be_the_baselines(tmp_path):
    before = measured(tmp_path, "before", builders.narrow(), faults=[{"do": "empty", "stage": "plan"}])
    assert "In the baseline: Not checked: where the ops run" in detail(against(before, builders.narrow()))


def test_a_model_keeps_the_version_that_read_it_however_it_is_saved_again(tmp_path):
    run(released("0.4.0_pool5"), builders.narrow(), "--save", tmp_path / "again.json")
    assert "Version 0.4.0 saved the baseline" in lines(against(tmp_path / "again.json", case("pool5")))
    assert "Version 0.4.0 saved this report" in lines(against(case("pool5"), released("0.4.0_pool5")))
    assert "saved the baseline" not in lines(against(case("pool5"), released("0.4.0_pool5")))
