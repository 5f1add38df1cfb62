"""The one comparison with a baseline: what "Changes" shows, and how --no_regression judges it."""

import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import builders, mil_text, xcode
from tests.gates.helpers import against, detail, lines
from tests.harness import ANE_FAILURE, BENCHMARK, CASES, EXAMPLE, FAST_ON_THE_ANE, PTE, Mac, case, released, run
from tests.mil_text import chain


def changes(result):
    found = result.findings["changes"]
    return found["fixed"], found["new"], found["remaining"]


def folder(path, **models):
    for name, model in models.items():
        shutil.copytree(model, path / f"{name}.mlpackage")
    return path


# The three tests


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize(
    ("before", "after", "outcome"),
    [
        ("largest_before", "largest_after", "not met"),
        ("functions1", "functions2", "met"),
        ("functions1", "functions2_bad", "not met"),
        ("scores", "scores_argmax", "met"),
        ("scores", "scores_argmax_inside", "not met"),
        ("folder_before", "folder_renamed_bad", "not met"),
        ("folder_before", "folder_added_bad", "not met"),
        ("folder_before", "folder_renamed_good", "met"),
        ("folder_before", "folder_added_good", "met"),
        ("folder_before", "folder_renamed_known", "met"),
        ("mask_finite", "mask_infinite", "not met"),
        ("pools1", "pools2", "not met"),
        ("pools2", "pools1", "met"),
        ("vq_fp32", "vq_ios18", "met"),
        ("vq_ios16", "vq_ios18", "met"),
        ("pool_enum", "pool_fixed", "met"),
        ("gru_range", "gru_fixed", "met"),
        ("sd_before", "sd_after", "met"),
        ("cuts_1", "cuts_11", "not met"),
        ("step_last", "step_middle", "not met"),
        ("added_before", "added_after", "not met"),
        ("wave_enum.mlpackage", "wave_enum_short_first", "met"),
        ("chunks_before", "chunks_both_bad", "not met"),
        ("chunks_before", "chunks_renamed", "met"),
        ("chunks_before", "chunks_one_missing", "can't judge"),
        ("layers_24", "layers_8", "met"),
        ("layers_8", "layers_8_two_wide", "not met"),
        ("width_fixed", "width_range", "can't judge"),
        ("width_range", "width_fixed", "met"),
    ],
)
def test_the_cases(before, after, outcome, is_saved, tmp_path):
    baseline = case(before)
    if is_saved:
        baseline = tmp_path / "before.json"
        run(case(before), "--save", baseline)
    result = against(baseline, case(after))
    assert (result.gates, result.status) == ([outcome], {"met": 0, "not met": 3, "can't judge": 1}[outcome])
    assert ("Worse: " in lines(result)) == (outcome == "not met")


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        ("conv conv", "conv conv acos acos acos acos acos acos acos", None),  # The share falls by a minor cause.
        ("conv conv acos", "acos conv conv acos", None),
        ("conv conv acos", "conv acos conv", '"acos op" now needs attention'),
        ("wide wide wide conv acos", "conv acos", None),
        ("wide conv conv", "wide wide conv conv", "share on the ANE fell from 98.5% to 97.1%"),
        ("wide wide conv conv conv", "wide wide wide conv conv conv", None),  # By under a point.
        ("conv acos conv conv", "conv acos conv acos conv", "interruptions of the ANE rose from 1 to 2"),
        ("wide wide wide conv acos conv conv", "conv acos conv acos conv", None),  # The share rose by more.
    ],
)
def test_what_is_worse(before, after, reason, tmp_path):
    result = against(chain(tmp_path / "a", *before.split()), chain(tmp_path / "b", *after.split()))
    assert result.gates == ["not met" if reason else "met"]
    assert not reason or (reason in detail(result) and reason in lines(result))


OPS = st.lists(st.sampled_from(["conv", "conv", "head", "tiny", "wide", "relu", "acos", "sin", "softplus"]), min_size=1)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(OPS, OPS)
def test_a_model_meets_the_gate_against_itself_and_changes_names_every_reason(tmp_path_factory, before, after):
    scratch = tmp_path_factory.mktemp("pair")
    old, new = chain(scratch / "old", *before), chain(scratch / "new", *after)
    assert against(new, new).gates == ["met"]
    result = against(old, new)
    reasons = [line.removeprefix("Worse: ") for line in result.findings["changes"]["lines"] if "Worse: " in line]
    assert result.gates == ["not met" if reasons else "met"]
    assert all(reason in detail(result) for reason in reasons)
    raised = set(result.attention) - set(run(old, "--json").attention)
    assert raised <= set(result.findings["changes"]["new"])
    assert reasons or not raised


@pytest.mark.parametrize(
    "model",
    [*sorted(CASES.glob("paste/*")), *sorted(CASES.glob("exports/*")), PTE / "coreml_and_xnnpack.pte", EXAMPLE],
    ids=lambda model: model.name,
)
def test_a_sample_meets_the_gate_against_its_own_saved_report(model, tmp_path):
    run(model, "--save", tmp_path / "saved.json")
    result = against(tmp_path / "saved.json", tmp_path / "saved.json")
    assert (result.gates, changes(result)[:2]) == (["met"], ([], []))


@pytest.mark.parametrize(
    ("before", "after", "name"),
    [
        (BENCHMARK, {"latencies": FAST_ON_THE_ANE | {"CPU_AND_NE": [14]}}, "silent fallback"),
        ([], {"latencies": FAST_ON_THE_ANE, "outputs": {"CPU_AND_NE": {"first": "nan"}}}, "wrong outputs"),
        (["--static"], {"latencies": FAST_ON_THE_ANE, "outputs": {"CPU_AND_NE": {"first": "nan"}}}, "wrong outputs"),
        ([], {"latencies": FAST_ON_THE_ANE, "faults": [ANE_FAILURE]}, "ANE compile failure"),
    ],
)
def test_what_a_run_newly_shows_fails_the_gate(before, after, name, tmp_path):
    saved = tmp_path / "before.json"
    Mac(tmp_path / "a", latencies=FAST_ON_THE_ANE).run(builders.narrow(), *before, "--save", saved)
    flags = [*BENCHMARK, "--baseline", saved, "--no_regression", "--json"]
    result = Mac(tmp_path / "b", **after).run(builders.narrow(), *flags)
    assert (result.status, changes(result)[1]) == (3, [name])


@pytest.mark.parametrize("fault", [{"do": "abort"}, {"do": "corrupt"}])
def test_a_fault_that_spreads_to_other_compute_units_fails_the_gate(fault, tmp_path):
    for name, units in {"gpu": ["CPU_AND_GPU"], "more": ["CPU_AND_GPU", "ALL"]}.items():
        faults = [fault | {"stage": "predict", "units": one} for one in units]
        mac = Mac(tmp_path / name, faults=faults, latencies=FAST_ON_THE_ANE)
        mac.run(builders.narrow(), *BENCHMARK, "--save", tmp_path / f"{name}.json")
    worse = against(tmp_path / "gpu.json", tmp_path / "more.json")
    assert (worse.gates, "under ALL" in lines(worse)) == (["not met"], True)
    assert against(tmp_path / "more.json", tmp_path / "gpu.json").gates == ["met"]


def test_a_crash_at_the_plan_that_is_gone_is_not_called_out_of_sight(tmp_path):
    Mac(tmp_path / "a", faults=[{"do": "abort", "stage": "plan"}]).run(builders.narrow(), "--save", tmp_path / "a.json")
    result = Mac(tmp_path / "b").run(builders.narrow(), "--baseline", tmp_path / "a.json", "--json")
    assert "Warnings gone: Core ML failed." in lines(result)


def test_a_silent_refusal_is_not_new_where_nothing_was_on_the_ane(tmp_path):
    Mac(tmp_path / "a", refused="*").run(builders.fp32(), "--save", tmp_path / "before.json")
    flags = ["--baseline", tmp_path / "before.json", "--no_regression", "--json"]
    result = Mac(tmp_path / "b", refused=["relu"]).run(builders.deep(24), *flags)
    assert (result.attention, result.gates) == (["unexplained refusal"], ["met"])


def test_what_a_fix_uncovers_is_not_new(tmp_path):
    for dtype in ("fp32", "fp16"):
        (tmp_path / dtype).write_text(mil_text.program(f"tensor<{dtype}, [1, 128256]> y = linear(x = x)"))
    result = against(tmp_path / "fp32", tmp_path / "fp16")
    assert (result.gates, changes(result)) == (["met"], (["fp32 compute"], [], ["oversized axis"]))


def test_ops_that_core_ml_passes_over_once_nothing_refuses_them_are_not_new(tmp_path):
    Mac(tmp_path / "a", refused="*").run(builders.fp32(), "--save", tmp_path / "before.json")
    flags = ["--baseline", tmp_path / "before.json", "--no_regression", "--json"]
    result = Mac(tmp_path / "b", prefer="CPU").run(builders.narrow(), *flags)
    assert (result.attention, result.gates) == (["too small for the ANE"], ["met"])


def test_a_new_heavy_loop_whose_runs_we_cannot_count_fails_the_gate():
    assert against(builders.small_matmul(), builders.open_ended_loop("linear")).gates == ["not met"]


# What is held against what


def test_a_function_without_a_namesake_is_held_against_the_most_alike_and_the_report_says_which(tmp_path):
    before = folder(tmp_path / "before", kept=case("pools1"), head=case("pool5"))
    after = folder(tmp_path / "after", kept=case("pools1"), head_v2=case("pool13"))
    result = against(before, after)
    assert detail(result).startswith('head_v2.mlpackage: The finding "wide pool kernel"')
    assert (
        "head_v2.mlpackage: The baseline has no namesake, so we take it for the successor of head.mlpackage."
        in lines(result)
    )


def test_a_renamed_model_is_held_against_the_one_that_went_and_not_against_a_worse_twin(tmp_path):
    before = folder(tmp_path / "before", kept=case("pool13"), head=case("pool5"))
    after = folder(tmp_path / "after", kept=case("pool13"), head_v2=case("pool13"))
    assert against(before, after).gates == ["not met"]


def test_a_pte_that_lost_every_partition_meets_no_gate_and_says_why():
    result = against(PTE / "conv.pte", PTE / "no_delegate.pte")
    assert (result.gates, "It has left Core ML" in detail(result)) == (["not met"], True)


def test_a_cause_is_not_called_fixed_across_a_guessed_rename(tmp_path):
    before = folder(tmp_path / "before", kept=builders.narrow(), head=case("pool13"))
    result = against(before, folder(tmp_path / "after", kept=builders.narrow(), other=case("pool5")))
    found = result.findings["changes"]
    assert (found["came"], found["went"], found["fixed"]) == (["other.mlpackage"], ["head.mlpackage"], [])
    assert "Fixed" not in lines(result)


def test_a_function_that_the_user_left_out_is_neither_missing_nor_fixed(tmp_path):
    run(builders.multifunction(), "--function", "decode", "--save", tmp_path / "decode.json")
    result = against(builders.multifunction(), tmp_path / "decode.json")
    assert changes(result) == ([], [], [])
    assert result.gates == ["met"]


def test_each_model_of_a_folder_is_held_against_its_earlier_self(tmp_path):
    wide, narrow = case("yolov5_2526_pools.bad"), case("yolov5_2526_pools.fixed")
    before = folder(tmp_path / "before", first=wide, second=narrow)
    result = against(before, folder(tmp_path / "after", first=narrow, second=wide))  # The totals stay the same.
    assert (result.status, result.findings["changes"]["fixed"]) == (3, [])
    assert detail(result).startswith("second.mlpackage")


def test_models_of_one_name_are_matched_by_the_folder_in_which_their_paths_differ():
    found = against(case("sd_before"), case("sd_after")).findings["changes"]
    assert (found["came"], found["went"], found["new"]) == (["Unet.mlmodelc (int8)"], [], [])


def test_each_function_is_held_against_its_own_earlier_self(tmp_path):
    report = run(case("functions2"), "--json").json
    (pool,) = (op for op in report["graphs"][1]["ops"] if op["rule"])
    pool |= {"ane_supported": True, "rule": None}
    (tmp_path / "before.json").write_text(json.dumps(report))
    assert detail(against(tmp_path / "before.json", case("functions2"))).startswith("functions2.mlpackage: large: ")


def test_a_ptes_methods_that_only_return_a_constant_are_no_functions():
    result = against(case("llama_static"), case("llama_ane"))
    assert any(method["name"].startswith("get_") for method in result.json["methods"])
    assert "get_" not in lines(result) + detail(result)


def test_a_method_that_left_core_ml_altogether_is_worse(tmp_path):
    model = PTE / "two_methods_separate.pte"
    report = run(model, "--json").json
    del report["graphs"][-1]
    report["methods"][-1]["steps"] = [{"kind": "delegate", "name": "XnnpackBackend", "graph": None}]
    (tmp_path / "after.json").write_text(json.dumps(report))
    result = against(model, tmp_path / "after.json")
    assert (result.gates, changes(result)[1]) == (["not met"], ["steps outside Core ML"])


# What "Changes" says


def test_a_split_kernel_is_fixed_and_the_long_axis_remains():
    for baseline in (case("wav2vec2"), released("wav2vec2")):
        result = against(baseline, case("wav2vec2_split_kernel"))
        assert (result.status, changes(result)) == (0, (["large conv kernel"], [], ["oversized axis"]))


def test_a_head_that_is_joined_again_remains():
    result = against(case("llm"), case("llm_head_split_then_joined"))
    assert changes(result) == ([], [], ["oversized axis", "range shape"])


def test_what_is_new_but_minor_or_only_possible_is_told_and_fails_nothing():
    result = against(case("scores"), case("scores_argmax"))
    assert (result.gates, changes(result)[1]) == (["met"], ["reduce_argmax op"])
    ranged, fixed = case("ct1909_norm_enumerated.fixed_range"), case("ct1909_norm_enumerated.fixed_static")
    assert "New warnings: range shape" in lines(against(fixed, ranged))
    assert "Warnings gone: range shape" in lines(against(ranged, fixed))


def test_a_cause_that_has_become_minor_is_not_called_fixed(tmp_path):
    result = against(chain(tmp_path / "a", "conv", "acos", "conv"), chain(tmp_path / "b", "conv", "conv", "acos"))
    assert changes(result) == ([], [], ["acos op"])
    assert "No longer needs attention: acos op" in lines(result)


def test_two_plans_compare_shares_cuts_and_times_but_only_on_one_chip(tmp_path):
    def mac(name, ms, **settings):
        return Mac(tmp_path / name, latencies={"CPU_AND_NE": [ms]}, **settings)

    before = tmp_path / "before.json"
    mac("a", 4, refused=["band_part"]).run(builders.masked(), *BENCHMARK, "--save", before)
    out = mac("b", 2).run(builders.masked(), *BENCHMARK, "--baseline", before).prose
    for line in ("Fixed: band_part op", "from 80.0% to 100.0%", "from 1 to 0", "from 4.00 ms to 2.00 ms"):
        assert line in out
    elsewhere = mac("c", 2, sysctl={"machdep.cpu.brand_string": "Apple M1"})
    out = elsewhere.run(builders.masked(), *BENCHMARK, "--baseline", before).prose
    assert "a plan on Apple M4 under cpu_and_ne and this is a plan on Apple M1" in out
    assert "Time of" not in out


# What can't be compared


def test_a_plan_and_a_static_check_are_compared_on_what_they_share(tmp_path):
    Mac(tmp_path, refused=["band_part"], prefer="CPU").run(builders.masked(), "--save", tmp_path / "before.json")
    result = against(tmp_path / "before.json", builders.masked())
    assert (result.status, changes(result)) == (0, ([], [], ["band_part op"]))  # Not "fixed: refused neighbour".
    assert "only what both can show" in detail(result)
    assert "%" not in lines(result)


@pytest.mark.parametrize(("prefer", "status"), [("CPU", 1), ("ANE", 0)])
def test_a_share_that_fell_on_another_chip_cannot_be_judged(prefer, status, tmp_path):
    Mac(tmp_path / "before").run(builders.masked(), "--save", tmp_path / "before.json")
    other = Mac(tmp_path / "after", prefer=prefer, sysctl={"machdep.cpu.brand_string": "Apple M4 Pro"})
    assert other.run(builders.masked(), "--baseline", tmp_path / "before.json", "--no_regression").status == status


def test_a_baseline_that_is_missing_or_cannot_be_judged_is_no_pass(tmp_path):
    result = run(builders.masked(), "--baseline", tmp_path / "gone.json", "--no_regression")
    assert result.status == 1
    assert "gone.json does not exist" in result.err
    assert "band_part" in result.out
    assert against(builders.network(), builders.network()).gates == ["can't judge"]


@pytest.mark.parametrize(
    ("settings", "flags"),
    [({}, ["--compute_units", "cpu_only"]), ({"faults": [{"do": "empty"}]}, []), ({"ane": False}, [])],
    ids=["no ANE allowed", "empty plan", "no ANE"],
)
def test_a_result_that_cannot_see_a_cause_does_not_call_it_fixed(settings, flags, tmp_path):
    Mac(tmp_path / "a", refused=["band_part"]).run(builders.masked(), "--save", tmp_path / "before.json")
    mac = Mac(tmp_path / "b", **settings)
    result = mac.run(builders.masked(), *flags, "--baseline", tmp_path / "before.json", "--no_regression", "--json")
    assert (result.status, changes(result)) == (1, ([], [], []))


def test_xcodes_report_alone_is_compared_by_its_share(tmp_path):
    bundle = xcode.write(tmp_path, xcode.rows(run(builders.masked(), "--json").ops, refused=["band_part"]))
    result = run(builders.masked(), "--plan", bundle, "--baseline", bundle, "--no_regression", "--json")
    assert (result.status, changes(result)[:2]) == (0, ([], []))


def test_a_heavy_op_that_a_plan_gives_no_device_is_not_called_fixed(tmp_path):
    model = case("wav2vec2")
    rows = xcode.rows(run(model, "--json").ops)
    for row in rows:
        if row["operator"] == "ios18.conv":
            row |= {"preferred": "-", "weight": "-"}
    result = run(model, "--plan", xcode.write(tmp_path, rows), "--baseline", model, "--min_ane_compute", 95, "--json")
    assert "conv" in result.named("unchecked", "ops with no device")["detail"]
    assert (result.gates, result.findings["changes"]["fixed"]) == (["not met"], [])


def test_a_large_kernel_is_not_fixed_by_a_stride_for_which_we_have_no_rule(tmp_path):
    for stride in (1, 2):
        arguments = f"strides = tensor<int32, [1]>([{stride}]), weight = tensor<fp16, [16, 16, 31]>([0]), x = x"
        (tmp_path / str(stride)).write_text(mil_text.program(f"{mil_text.TENSOR} y = conv({arguments})"))
    result = against(tmp_path / "1", tmp_path / "2")
    assert (result.status, result.findings["changes"]["out_of_sight"]) == (1, ["large conv kernel"])


def test_a_model_that_gives_way_to_one_that_cannot_be_checked_meets_no_gate(tmp_path):
    before = folder(tmp_path / "before", kept=builders.narrow(), encoder=builders.small_matmul())
    after = folder(tmp_path / "after", kept=builders.narrow())
    shutil.copy(builders.network(), after / "encoder.mlmodel")
    assert against(before, after).gates == ["can't judge"]


@pytest.mark.parametrize(("side", "outcome"), [("?", "can't judge"), ("1", "met")])  # The second is only smaller.
def test_sizes_that_have_become_unknown_leave_the_gate_unable_to_judge(side, outcome, tmp_path):
    before = chain(tmp_path / "before.mil", "wide", "conv")
    shrunk = before.read_text().replace(f"{mil_text.WIDE} t2", f"tensor<fp16, [1, 256, {side}, {side}]> t2")
    (tmp_path / "after.mil").write_text(shrunk)
    assert against(before, tmp_path / "after.mil").gates == [outcome]


def test_new_shapes_for_a_model_whose_sizes_are_unknown_leave_the_gate_unable_to_judge(tmp_path):
    model = case("wave_enum.mlmodelc")
    report = run(model, "--json").json
    report["graphs"][0]["inputs"][0]["enumerated"].pop()
    (tmp_path / "before.json").write_text(json.dumps(report))
    assert against(tmp_path / "before.json", model).gates == ["can't judge"]


# A baseline that an earlier release saved


@pytest.mark.parametrize(
    ("report", "model", "outcome"),
    [
        ("0.2.0_pool5", "pool13", "not met"),
        ("0.4.0_pool5", "pool13", "not met"),
        ("0.3.0_largest_before", "largest_after", "not met"),
        ("0.2.0_oversized_enum", "oversized_enum", "not met"),  # That release missed the cause, which is no excuse.
        ("0.3.0_yolov5_2526_pools", "yolov5_2526_pools.bad", "met"),
        ("0.4.0_gru_loop", "gru_loop", "met"),
    ],
)
def test_an_older_releases_baseline_is_judged_like_any_other(report, model, outcome):
    result = against(released(report), case(model))
    assert result.gates == [outcome]
    assert f"Version {report[:5]} saved the baseline, and its rules differ. Save the baseline again." in detail(result)


@pytest.mark.parametrize("name", ["from_the_double", "0.2.0_from_the_double", "0.4.0_folder_with_gates"])
def test_a_report_of_each_release_serves_as_its_own_baseline(name):
    assert against(released(name), released(name)).gates == ["met"]
