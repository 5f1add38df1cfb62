"""--benchmark through the double: the times, and the setting that they recommend. Every figure here is scripted."""

import json
import re

import pytest

from tests import builders
from tests.harness import BENCHMARK, EXAMPLE, PTE, Mac, run
from tests.measuring.helpers import UNITS, latencies


@pytest.mark.parametrize(("iterations", "median", "slowest"), [(4, 3, 8), (5, 4, 16)])
def test_the_median_is_the_true_one_and_leaves_out_the_warm_up(iterations, median, slowest, tmp_path):
    mac = Mac(tmp_path, latencies=dict.fromkeys(UNITS, (900, 800, 8, 1, 4, 2, 16)))
    result = mac.run(builders.masked(), "--benchmark", "--warmup", 2, "--iterations", iterations, "--json")
    timings = result.json["graphs"][0]["timings"]
    assert [(t["compute_units"], t["median_ms"], t["min_ms"], t["max_ms"], t["load_ms"]) for t in timings] == [
        (units.lower(), median, 1, slowest, 250) for units in UNITS
    ]
    loads = mac.calls("load")
    assert len({call["pid"] for call in loads}) == 4
    assert all(call["home"] and call["function"] == "" for call in loads)
    assert len(mac.calls("compile")) == 1


@pytest.mark.parametrize(
    ("medians", "fastest", "verdicts", "setting"),
    [
        ((4, 6, 2, 9), "CPU_AND_NE (2.00x faster than ALL)", ["The ANE is working"], ".cpuAndNeuralEngine"),
        ((6, 2, 20, 9), "CPU_AND_GPU (3.00x faster than ALL)", ["CPU_AND_GPU beats ALL", "far slower"], ".cpuAndGPU"),
        ((5, 5.1, 5.1, 5.1), "ALL\n", ["neither the GPU nor", "Suspect a silent fallback"], ".all"),
    ],
)
def test_each_verdict_and_the_setting_to_use(medians, fastest, verdicts, setting, tmp_path):
    out = Mac(tmp_path, latencies=latencies(*medians)).run(builders.masked(), *BENCHMARK).out
    every = (
        "The ANE is working",
        "CPU_AND_GPU beats ALL",
        "far slower",
        "neither the GPU nor",
        "Suspect a silent fallback",
    )
    assert [verdict for verdict in every if verdict in out] == verdicts
    assert f"Fastest Config: {fastest}" in out
    assert f"configuration.computeUnits = {setting}`" in " ".join(out.split())
    assert "Warning" not in out


def test_no_verdict_from_noise_and_a_warning_for_each_condition(tmp_path):
    pmset = {"batt": "Now drawing from 'Battery Power'", "-g": " powermode   1", "therm": "CPU_Speed_Limit \t= 70"}
    mac = Mac(
        tmp_path, latencies=latencies(6, 5, 5.5, 7, spread=0.5), pmset=pmset, sysctl={"sysctl.proc_translated": "1"}
    )
    findings = mac.run(builders.masked(), *BENCHMARK, "--json").json["findings"]
    assert findings["comparisons"][0]["verdicts"] == ["CPU_AND_GPU's lead over ALL is too small to tell from noise."]
    assert findings["comparisons"][0]["recommended"] == "all"
    for words, warning in zip(
        ("battery", "Low Power", "thermal", "Rosetta", "noisy"), findings["warnings"], strict=True
    ):
        assert words in warning


def test_a_unit_that_aborts_is_killed_or_hangs_is_only_a_row(tmp_path):
    faults = [
        {"do": "abort", "stage": "load", "units": "ALL"},
        {"do": "kill", "stage": "predict", "units": "CPU_AND_GPU"},
        {"do": "hang", "stage": "predict", "units": "CPU_AND_NE"},
    ]
    result = Mac(tmp_path, faults=faults).run(builders.masked(), *BENCHMARK, "--json")
    *failed, whole = result.json["graphs"][0]["timings"]
    for timing, words in zip(failed, ("SIGABRT", "killed", "timed out"), strict=True):
        assert timing["median_ms"] is None
        assert words in timing["error"]
    assert (result.status, whole["median_ms"], whole["error"], len(whole["runs_ms"])) == (1, 1, None, 10)


def test_a_virtual_machine_is_kept_to_the_cpu(tmp_path):
    mac = Mac(tmp_path, sysctl={"kern.hv_vmm_present": "1"}, clock=False)
    out = mac.run(builders.masked(), *BENCHMARK, "--compute_units", "cpu_only").out
    assert [call["units"] for call in mac.calls("load")] == ["CPU_ONLY"]
    assert "Warning: This is a virtual machine" in out
    assert "by the wall clock" in out


def test_a_pte_is_timed_by_partition_and_summed(tmp_path):
    saved = tmp_path / "saved.json"
    mac = Mac(tmp_path, latencies=latencies(4, 6, 2, 9, spread=0))
    (comparison,) = mac.run(EXAMPLE, *BENCHMARK, "--json", "--save", saved).findings["comparisons"]
    assert [(one["median_ms"], one["load_ms"]) for one in comparison["timings"]] == [(ms, 500) for ms in (8, 12, 4, 18)]
    assert "generate_compile_specs(compute_unit=ct.ComputeUnit.CPU_AND_NE)" in comparison["recommendation"]
    markdown = run(saved, "--markdown").out
    unfolded = re.sub(r"<details>.*?</details>", "", markdown, flags=re.DOTALL)
    assert (markdown.count("| CPU_ONLY |"), unfolded.count("| CPU_ONLY |")) == (3, 1)


def test_a_pipeline_is_timed_whole(tmp_path):
    graphs = Mac(tmp_path).run(builders.two_stages(), *BENCHMARK, "--json").json["graphs"]
    assert [(len(graph["timings"]), graph["timed_inputs"]) for graph in graphs] == [(4, {"x": [4]}), (0, {})]


def test_timings_replace_the_advice_on_a_ptes_compute_units(tmp_path):
    mac = Mac(tmp_path, latencies=latencies(1, 5, 3, 20))
    advice = mac.run(PTE / "conv_fp32_gpu.pte", *BENCHMARK, "--json").json["findings"]["recommendation"]
    assert re.findall(r"ComputeUnit\.(\w+)", " ".join(advice)) == ["ALL"]


def test_the_warm_up_outlasts_the_anes_ramp_unless_it_is_counted(tmp_path):
    mac = Mac(tmp_path, ramp=True, latencies=latencies(2, 4, 2, 9, spread=0))
    timings = mac.run(builders.masked(), "--benchmark", "--json").json["graphs"][0]["timings"]
    assert [timing["median_ms"] for timing in timings] == [2, 4, 2, 9]
    counted = mac.run(builders.masked(), "--benchmark", "--warmup", 0, "--iterations", 1, "--json")
    assert counted.json["graphs"][0]["timings"][0]["median_ms"] == 5.6


def test_the_predictions_of_a_model_share_one_cache_which_goes_when_it_is_done(tmp_path):
    mac = Mac(tmp_path)
    assert mac.run(builders.masked(), builders.heavy(1), builders.narrow(), *BENCHMARK, "--power").status == 0
    assert (len(mac.calls("plan")), len(mac.calls("load"))) == (3, 15)
    for_the_ane = [call["units"] for call in mac.calls("specialise") if call["units"] in ("ALL", "CPU_AND_NE")]
    assert for_the_ane == ["CPU_AND_NE", "ALL", "CPU_AND_NE"] * 3  # The plan and two timings; power reuses one.
    assert mac.calls("compiled")[2]["temp_bytes"] < 4e6  # Nothing of the 8 MB model is left.
    assert mac.calls("compiled")[2]["cache_entries"] == 0


def test_after_a_plan_times_out_the_ane_is_left_alone(tmp_path):
    mac = Mac(tmp_path, faults=[{"do": "hang", "stage": "plan"}])
    result = mac.run(builders.masked(), *BENCHMARK, "--power", "--trace", tmp_path / "t.trace")
    assert [call["units"] for call in mac.calls("load")] == ["CPU_AND_GPU", "CPU_ONLY"]
    assert "ANECompilerService may still be at work" in result.prose
    assert "Slow first load" in result.out


@pytest.mark.parametrize(("units", "is_told"), [("CPU_AND_NE", True), ("ALL", True), ("CPU_AND_GPU", False)])
def test_a_slow_load_with_the_ane_is_told(units, is_told, tmp_path):
    result = Mac(tmp_path, load_ms={units: 45_000}).run(builders.masked(), *BENCHMARK, "--json")
    assert ["45 s" in note for note in result.notes("Slow first load")] == [True] * is_told


def test_a_slow_plan_is_told(tmp_path):
    report = Mac(tmp_path).run(builders.masked(), "--json")
    assert (report.json["graphs"][0]["plan_ms"] > 0, report.notes()) == (True, [])
    slow = report.json
    slow["graphs"][0]["plan_ms"] = 120_000
    (tmp_path / "slow.json").write_text(json.dumps(slow))
    assert "120 s" in run(tmp_path / "slow.json", "--json").notes("Slow first load")[0]


@pytest.mark.parametrize(("ane_ms", "recommended"), [(9.6, "all"), (9.4, "cpu_and_ne")])
def test_a_setting_is_faster_only_by_over_five_percent_however_steady_the_runs(ane_ms, recommended, tmp_path):
    mac = Mac(tmp_path, latencies=latencies(10, 20, ane_ms, 30, spread=0))
    assert mac.run(builders.masked(), *BENCHMARK, "--json").findings["comparisons"][0]["recommended"] == recommended


@pytest.mark.parametrize(("refused", "is_suspected"), [(["linear", "relu"], False), (["linear", "band_part"], True)])
def test_a_fallback_is_suspected_only_if_much_of_the_work_is_planned_on_the_ane(refused, is_suspected, tmp_path):
    mac = Mac(tmp_path, refused=refused, latencies=latencies(5, 5, 5, 5))  # That leaves 20% or 40% on the ANE.
    assert ("silent fallback" in mac.run(builders.masked(), *BENCHMARK, "--json").attention) == is_suspected


@pytest.mark.parametrize(
    ("refused", "ane_ms", "is_told"), [(["band_part"], 9, True), (["band_part"], 2, False), ([], 9, False)]
)
def test_a_recommendation_of_another_device_says_that_fixing_a_cause_may_change_it(refused, ane_ms, is_told, tmp_path):
    mac = Mac(
        tmp_path, refused=refused, latencies={"ALL": [9], "CPU_AND_NE": [ane_ms], "CPU_AND_GPU": [4], "CPU_ONLY": [14]}
    )
    assert ("may change that" in mac.run(builders.masked(), *BENCHMARK).prose) == is_told
