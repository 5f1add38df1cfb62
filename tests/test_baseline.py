"""--baseline, and the gates that count compute and regressions."""

import json

import pytest

from tests import builders, mil_text, xcode
from tests.harness import BENCHMARK, CASES, EXAMPLE, PTE, ROOT, Mac, case, run


def export(name):
    return CASES / "exports" / f"{name}.mlpackage"


def changes(result):
    found = result.json["findings"]["changes"]
    return found["fixed"], found["new"], found["remaining"]


@pytest.fixture(params=["model", "saved", "released"])
def baseline(request, tmp_path):
    def of(name):
        if request.param == "released":
            return ROOT / "tests" / "reports" / f"schema_1_{name}.json"
        if request.param == "saved":
            run(export(name), "--save", tmp_path / "before.json")
            return tmp_path / "before.json"
        return export(name)

    return of


def test_a_split_kernel_is_fixed_and_the_long_axis_remains(baseline):
    result = run(export("wav2vec2_split_kernel"), "--baseline", baseline("wav2vec2"), "--no_regression", "--json")
    assert changes(result) == (["large conv kernel"], [], ["oversized axis"])
    assert [model["name"] for model in result.json["models"]] == ["wav2vec2_split_kernel.mlpackage"]
    assert "kernel" not in result.json["findings"]["recommendation"][0]
    assert result.status == 0


def test_a_head_that_is_joined_again_remains_now_in_the_concat(baseline):
    arguments = (export("llm_head_split_then_joined"), "--baseline", baseline("llm"))
    assert changes(run(*arguments, "--json")) == ([], [], ["oversized axis", "range shape"])
    first_line = run(*arguments).out.split("=== Changes since")[1].splitlines()[1]
    assert "oversized axis, now in the concat" in first_line


def test_a_new_cause_fails_the_gate():
    result = run(export("wav2vec2"), "--baseline", export("wav2vec2_split_kernel"), "--no_regression", "--json")
    assert (result.status, changes(result)[1]) == (3, ["large conv kernel"])


def test_more_of_an_old_cause_fails_the_gate(tmp_path):
    relu, acos = (f"{mil_text.TENSOR} y = {op}(x = x)" for op in ("relu", "acos"))
    (tmp_path / "a.mil").write_text(mil_text.program(relu, relu, relu, acos))
    (tmp_path / "b.mil").write_text(mil_text.program(relu, relu, acos, acos))
    result = run(tmp_path / "b.mil", "--baseline", tmp_path / "a.mil", "--no_regression")
    assert result.status == 3
    assert "from 75.0% to 50.0%" in result.out


def test_what_a_fix_uncovers_is_not_new(tmp_path):
    for dtype in ("fp32", "fp16"):
        (tmp_path / dtype).write_text(mil_text.program(f"tensor<{dtype}, [1, 128256]> y = linear(x = x)"))
    result = run(tmp_path / "fp16", "--baseline", tmp_path / "fp32", "--json")
    assert changes(result) == (["fp32 compute"], [], ["oversized axis"])


def test_two_plans_compare_shares_switches_and_times_and_the_saved_report_keeps_that(tmp_path):
    def mac(name, ms, **settings):
        return Mac(tmp_path / name, latencies={"CPU_AND_NE": [ms]}, **settings)

    before, after = tmp_path / "before.json", tmp_path / "after.json"
    mac("a", 4, refused=["band_part"]).run(builders.masked(), *BENCHMARK, "--save", before)
    out = mac("b", 2).run(builders.masked(), *BENCHMARK, "--baseline", before, "--save", after).out
    for line in ("Fixed: band_part op", "from 80.0% to 100.0%", "from 2 to 0", "from 4.00 ms to 2.00 ms"):
        assert line in out
    assert run(after).out == out
    elsewhere = mac("c", 2, sysctl={"machdep.cpu.brand_string": "Apple M1"})
    out = elsewhere.run(builders.masked(), *BENCHMARK, "--baseline", before).prose
    assert "a plan on Apple M4 under cpu_and_ne and this is a plan on Apple M1" in out
    assert "Time of" not in out
    assert "Switches" not in out


def test_a_plan_and_a_static_check_are_compared_on_what_they_share(tmp_path):
    Mac(tmp_path, refused=["band_part"], prefer="CPU").run(builders.masked(), "--save", tmp_path / "before.json")
    result = run(builders.masked(), "--baseline", tmp_path / "before.json", "--no_regression", "--json")
    assert changes(result) == ([], [], ["band_part op"])  # Not "fixed: refused neighbour".
    assert result.status == 0
    assert "only what both can show" in result.err
    assert "%" not in json.dumps(result.json["findings"]["changes"])


def test_a_baseline_that_is_missing_or_cannot_be_judged_is_no_pass(tmp_path):
    result = run(builders.masked(), "--baseline", tmp_path / "gone.json", "--no_regression")
    assert result.status == 1
    assert "gone.json does not exist" in result.err
    assert "band_part" in result.out
    assert run(builders.network(), "--baseline", builders.network(), "--no_regression").status == 1


def test_min_ane_passes_a_wide_head_but_says_so_and_min_ane_compute_does_not():
    result = run(export("llm"), "--static", "--min_ane", 80)
    assert result.status == 0
    assert "only 4.8% of the work" in result.err
    result = run(export("llm"), "--static", "--min_ane_compute", 85)
    assert result.status == 3
    assert "4.8% of the remaining FLOPs" in result.err


def test_min_ane_compute_leaves_out_normal_ops_and_needs_a_plan_or_static(tmp_path):
    mac = Mac(tmp_path, refused=["cast", "band_part"])
    assert mac.run(PTE / "conv.pte", "--min_ane_compute", 100).status == 0
    assert mac.run(builders.masked(), "--min_ane_compute", 80).status == 0
    assert mac.run(builders.masked(), "--min_ane_compute", 81).status == 3
    assert mac.run(PTE / "llm_int4_cpu_only.pte", "--min_ane_compute", 1).status == 3
    assert run(PTE / "conv.pte", "--min_ane_compute", 0).status == 1


def test_abbreviations_that_worked_still_work():
    assert "--min_ane 10: met" in run(builders.masked(), "--static", "--min", 10).err
    assert "--benchmark and --power need macOS" in run(builders.masked(), "--b", "--p").err


@pytest.mark.parametrize(
    ("settings", "flags"),
    [({}, ["--compute_units", "cpu_only"]), ({"faults": [{"do": "empty"}]}, []), ({"ane": False}, [])],
    ids=["no ANE allowed", "empty plan", "no ANE"],
)
def test_a_result_that_cannot_see_a_cause_does_not_call_it_fixed(settings, flags, tmp_path):
    Mac(tmp_path / "a", refused=["band_part"]).run(builders.masked(), "--save", tmp_path / "before.json")
    mac = Mac(tmp_path / "b", **settings)
    result = mac.run(builders.masked(), *flags, "--baseline", tmp_path / "before.json", "--no_regression", "--json")
    assert changes(result) == ([], [], [])
    assert result.status == 1


def test_xcodes_report_alone_is_compared_by_its_share(tmp_path):
    bundle = xcode.write(tmp_path, xcode.rows(run(builders.masked(), "--json").ops, refused=["band_part"]))
    result = run(builders.masked(), "--plan", bundle, "--baseline", bundle, "--no_regression", "--json")
    assert changes(result) == ([], [], [])
    assert "80.0% in both" in " ".join(result.findings["changes"]["lines"])
    assert result.status == 0


def test_moving_an_op_out_of_core_ml_is_a_regression():
    result = run(EXAMPLE, "--baseline", PTE / "conv.pte", "--no_regression")
    assert result.status == 3
    assert "steps outside Core ML rose from 0 to 1" in result.err


def test_a_failure_against_an_older_versions_baseline_says_that_its_rules_differ():
    result = run(export("wav2vec2"), "--baseline", ROOT / "tests/reports/schema_1_llm.json", "--no_regression")
    assert result.status == 3
    assert "Version 0.1.0 saved the baseline" in result.err


def test_a_suspect_or_a_chip_that_comes_or_goes_is_told_but_gates_nothing():
    ranged, fixed = case("ct1909_norm_enumerated.fixed_range"), case("ct1909_norm_enumerated.fixed_static")
    result = run(ranged, "--baseline", fixed, "--no_regression", "--static", "--min_ane_compute", 95)
    assert result.status == 0
    assert "New warnings: range shape" in result.out
    assert "range shape may still keep it all off" in result.err
    out = run(
        case("mobius61_periodic_activation.fixed"), "--baseline", case("mobius61_periodic_activation.bad_short")
    ).out
    assert "Warnings gone: needs an M3" in out
