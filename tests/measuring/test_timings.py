"""--benchmark, --power and --trace, through the double. Every figure here is scripted."""

import json
import plistlib
import re
import signal
import sys

import numpy as np
import pytest

from tests import builders
from tests.harness import BENCHMARK, EXAMPLE, PTE, Mac, idle_power, run

UNITS = ("ALL", "CPU_AND_GPU", "CPU_AND_NE", "CPU_ONLY")


def latencies(*medians, spread=0.02):
    return {units: [ms * (1 - spread), ms * (1 + spread)] for units, ms in zip(UNITS, medians, strict=True)}


def fed(mac):
    return mac.calls("predict")[-1]["inputs"]


# Timing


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
    result = Mac(tmp_path, faults=faults).run(builders.masked(), *BENCHMARK, "--timeout", 3, "--json")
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


# Inputs. One worker under --power is enough to see what predict is given.


def test_every_kind_of_input_is_one_that_predict_takes(tmp_path):
    pytest.importorskip("PIL")
    mac = Mac(tmp_path)
    assert mac.run(builders.every_input(), "--power", "--shape", "left=4").status == 0
    kinds = {name: facts.get("dtype") or facts.get("mode") or facts["type"] for name, facts in fed(mac).items()}
    assert list(kinds.values())[:4] == ["float", "int", "str", "dict"]
    assert [kinds[name] for name in ("half", "double", "whole", "byte")] == ["float32", "float64", "int32", "int32"]
    assert [kinds[name] for name in ("grey", "rgb", "bgr", "grey16")] == ["L", "RGB", "RGB", "F"]
    assert fed(mac)["right"]["shape"] == [5]


def test_token_ids_stay_in_the_table_and_masks_are_ones(tmp_path):
    mac = Mac(tmp_path)
    mac.run(builders.tokens(), "--power")
    ranges = {name: (facts["min"], facts["max"]) for name, facts in fed(mac).items()}
    assert 0 <= ranges["input_ids"][0] < ranges["input_ids"][1] < 10
    assert (ranges["attention_mask"], ranges["position"]) == ((1, 1), (0, 0))


def test_states_and_functions_are_passed(tmp_path):
    mac = Mac(tmp_path)
    assert mac.run(PTE / "stateful.pte", builders.multifunction(), "--power").status == 0
    assert [call["function"] for call in mac.calls("load")] == ["", "prefill", "decode"]


def test_shape_applies_where_it_fits_and_is_printed(tmp_path):
    out = Mac(tmp_path).run(builders.ranged(), builders.masked(), "--power", "--shape", "x=33,16").out
    assert "ranged.mlpackage, under CPU_AND_NE with x[33,16]" in out
    assert "masked.mlpackage, under CPU_AND_NE with x[1,16,16]" in out


def test_given_inputs_are_converted_and_the_rest_are_made(tmp_path):
    np.savez(tmp_path / "in.npz", input_ids=np.full((1, 6), 7, np.int64), attention_mask=np.zeros((1, 6), bool))
    mac = Mac(tmp_path)
    assert mac.run(builders.tokens(), "--power", "--inputs", tmp_path / "in.npz").status == 0
    assert [(facts["dtype"], facts["max"]) for facts in fed(mac).values()] == [("int32", 7), ("int32", 0), ("int32", 0)]


@pytest.mark.parametrize("shape", ["x=65,16", "x=4", "y=4,16"])
def test_a_wrong_shape_lists_what_the_model_takes_before_any_work(shape, tmp_path):
    mac = Mac(tmp_path)
    result = mac.run(builders.ranged(), *BENCHMARK, "--shape", shape)
    assert (result.status, mac.calls("compile")) == (1, [])
    assert f"--shape {shape} fits no input. The model takes: x fp16[4,16] (range [1..64,16])." in result.err


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"input_ids": np.zeros((1, 7))}, "takes: input_ids int32[1,6]"),
        ({"input_ids": np.full((1, 6), 0.5)}, "input_ids float64[1,6] fits no input"),
        ({"input_ids": np.full((1, 6), 2**40)}, "fits no input"),
        ({"ids": np.zeros((1, 6))}, "fits no input"),
        ({"input_ids": np.array([None])}, "is not an .npz of arrays"),
    ],
)
def test_wrong_inputs_are_refused(arrays, words, tmp_path):
    np.savez(tmp_path / "in.npz", **arrays)
    result = run(builders.tokens(), "--benchmark", "--inputs", tmp_path / "in.npz")
    assert result.status == 1
    assert words in result.err


def test_enumerated_shapes_that_do_not_pair_are_refused():
    result = run(builders.every_input(), "--benchmark", "--shape", "left=4", "--shape", "right=3")
    assert result.status == 1
    assert "go in pairs" in result.err


# Power


@pytest.mark.parametrize(
    ("settings", "verdict"),
    [
        ({"samplers": ["cpu_power", "gpu_power"]}, "ANE active: it drew 1,500 mW more"),
        ({"busy_mw": {"ANE": 0, "GPU": 5, "CPU": 4000}}, "Suspect a silent fallback: the ANE read as idle"),
        ({key: {"ANE": 0, "GPU": 9, "CPU": 0} for key in ("idle_mw", "busy_mw")}, "Unavailable: the power counters"),
        ({key: {"GPU": 9, "CPU": 50} for key in ("idle_mw", "busy_mw")}, "Unavailable: powermetrics gave no ANE"),
        ({"faults": [{"do": "abort", "stage": "predict"}]}, "Unavailable: Core ML crashed"),
    ],
)
def test_power_verdicts(settings, verdict, tmp_path):
    mac = Mac(tmp_path, **settings)
    out = mac.run(builders.masked(), "--power", "--markdown").out
    assert verdict in out.split("### Power Check")[1]
    assert ("hints at a fallback" in out.splitlines()[2]) == verdict.startswith("Suspect")
    assert all("-n" in call["arguments"] for call in mac.calls("powermetrics"))


def test_without_a_terminal_no_password_is_asked_for(tmp_path):
    mac = Mac(tmp_path, password=True)
    result = mac.run(builders.masked(), "--power")
    assert result.status == 1
    assert "ANE:     5 / 5" in result.out
    assert "Run this on a terminal" in result.err
    assert all(call["arguments"][0] == "-n" for call in mac.calls("sudo"))


def test_power_text_with_engines_repeats_and_a_cut(tmp_path):
    sample = "*** Sampled system activity (x) ***\nCPU Power: {} mW\nGPU Power: 7 mW\n"
    sample += "ANE 0 Power: 100 mW\nANE 1 Power: 50 mW\n"
    text = sample.format(10) + "GPU Power: 9 mW\n" + sample.format(30) + sample.format(2000)[:49]
    assert idle_power(tmp_path, text) == {"CPU": 20, "GPU": 7, "ANE": 150}


# Traces


def recorded(mac):
    return next(call["arguments"] for call in mac.calls("xcrun") if "record" in call["arguments"])


def test_a_trace_of_the_predictions(tmp_path):
    mac = Mac(tmp_path, xctrace_status=54)
    result = mac.run(builders.masked(), "--trace", "out.trace", cwd=tmp_path)
    assert result.status == 0
    assert (tmp_path / "out.trace").is_dir()
    assert len(mac.calls("predict")) == 2
    assert len({call["home"] for call in mac.calls("load")}) == 1  # The untraced load warms the traced one's cache.
    assert recorded(mac)[2:4] == ["--template", "Core ML"]
    for words in ("open out.trace", "Neural Engine track", "BnnsCpuInferenceOperation", "MPSEngine"):
        assert words in result.out
    again = mac.run(builders.masked(), "--trace", "out.trace", cwd=tmp_path)
    assert again.status == 1
    assert "already exists" in again.err


def test_a_trace_of_any_command_on_an_xcode_without_the_template(tmp_path):
    mac = Mac(tmp_path, templates=["Time Profiler"])
    program = (sys.executable, "-c", "import sys; open(sys.argv[1], 'w')", tmp_path / "ran", "--keep-dashes")
    result = mac.run("--trace", tmp_path / "out.trace", "--", *program)
    assert result.status == 0
    assert (tmp_path / "ran").exists()
    assert recorded(mac)[3:8] == ["Time Profiler", "--instrument", "Core ML", "--instrument", "Neural Engine"]
    assert recorded(mac)[-1] == "--keep-dashes"
    assert str(tmp_path) not in result.out
    assert f"open {tmp_path}/out.trace" in result.err


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"xcode": "/Library/Developer/CommandLineTools"}, "xcode-select -s"),
        ({"templates": ["Time Profiler"], "instruments": []}, "no Core ML template or instrument"),
        ({"xctrace_status": 2, "xctrace_words": "Run issues were detected"}, "Run issues were detected"),
        ({"faults": [{"do": "raise", "stage": "load", "words": "No load."}]}, "the predictions failed: No load."),
        ({"faults": [{"do": "abort", "stage": "load"}]}, "crashed (SIGABRT)"),
    ],
)
def test_a_failed_trace_does_not_cost_the_plan(settings, words, tmp_path):
    mac = Mac(tmp_path, **settings)
    result = mac.run(builders.masked(), "--trace", tmp_path / "out.trace")
    assert result.status == 1
    assert words in result.err
    assert "ANE:     5 / 5" in result.out
    assert bool(mac.calls("xcrun")) == ("xcode" not in settings)


def test_ctrl_c_lets_xctrace_save_and_reports_the_trace(tmp_path):
    mac = Mac(tmp_path, xctrace_saves_in=3)
    process = mac.start("--trace", "out.trace", "--", "sleep", "100", cwd=tmp_path)
    mac.wait_for("recording")
    process.send_signal(signal.SIGINT)
    out, _ = process.communicate(timeout=100)
    assert process.returncode == 130
    assert "open out.trace" in out
    assert (tmp_path / "out.trace/saved").exists()
    mac.assert_clean()


# The measurements together


def test_an_active_ane_clears_the_suspicion_of_a_fallback(tmp_path):
    out = Mac(tmp_path).run(builders.masked(), *BENCHMARK, "--power").out
    assert "ANE active" in out
    assert "no faster than the CPU" in out
    assert "fallback" not in out


def test_power_keeps_what_core_ml_printed_at_load(tmp_path):
    faults = [{"do": "noise", "stage": "load", "words": "ANECCompile() FAILED"}]
    out = (
        Mac(tmp_path, faults=faults, busy_mw={"ANE": 0, "GPU": 5, "CPU": 4000})
        .run(builders.small_matmul(), "--power")
        .out
    )
    assert "ANECCompile() FAILED" in out
    assert "If the model is still slow" not in out


def test_a_plan_without_the_ane_is_not_contradicted_by_a_small_gap(tmp_path):
    mac = Mac(tmp_path, refused=["*"], latencies=latencies(5, 2, 8, 10), busy_mw={"ANE": 0, "GPU": 5, "CPU": 4000})
    out = mac.run(builders.fp32(), *BENCHMARK, "--power").out
    assert "CPU_AND_GPU beats ALL by 2.50x.\n" in out
    assert "ANE idle" in out
    assert "The ANE is working" not in out


def test_timings_replace_the_advice_on_a_ptes_compute_units(tmp_path):
    mac = Mac(tmp_path, latencies=latencies(1, 5, 3, 20))
    advice = mac.run(PTE / "conv_fp32_gpu.pte", *BENCHMARK, "--json").json["findings"]["recommendation"]
    assert re.findall(r"ComputeUnit\.(\w+)", " ".join(advice)) == ["ALL"]


IDLE_ANE = {"ANE": 0, "GPU": 5, "CPU": 4000}


def test_the_warm_up_outlasts_the_anes_ramp_unless_it_is_counted(tmp_path):
    mac = Mac(tmp_path, ramp=True, latencies=latencies(2, 4, 2, 9, spread=0))
    timings = mac.run(builders.masked(), "--benchmark", "--json").json["graphs"][0]["timings"]
    assert [timing["median_ms"] for timing in timings] == [2, 4, 2, 9]
    counted = mac.run(builders.masked(), "--benchmark", "--warmup", 0, "--iterations", 1, "--json")
    assert counted.json["graphs"][0]["timings"][0]["median_ms"] == 5.6


def test_a_clear_gain_in_time_overrules_an_idle_power_reading(tmp_path):
    mac = Mac(tmp_path, latencies=latencies(3, 6, 3, 9), busy_mw=IDLE_ANE)
    out = mac.run(builders.masked(), *BENCHMARK, "--power").out
    assert "The ANE is working: CPU_AND_NE is 3.00x faster" in out
    assert "the times show it at work" in out
    assert "fallback" not in out


def test_power_alone_is_a_suspicion_and_with_the_times_a_verdict(tmp_path):
    mac = Mac(tmp_path, busy_mw=IDLE_ANE)
    alone = mac.run(builders.masked(), "--power", "--json").json["findings"]
    assert "does not prove it" in alone["verdict"]
    assert "--benchmark" in alone["recommendation"][0]
    both = mac.run(builders.masked(), *BENCHMARK, "--power", "--json").json["findings"]
    assert "a silent fallback" in both["verdict"]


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
    result = mac.run(builders.masked(), *BENCHMARK, "--power", "--trace", tmp_path / "t.trace", "--timeout", 2)
    assert [call["units"] for call in mac.calls("load")] == ["CPU_AND_GPU", "CPU_ONLY"]
    assert "ANECompilerService may still be at work" in result.prose
    assert "Slow first load" in result.out


def test_an_app_bundle_is_traced_through_its_executable(tmp_path):
    contents = tmp_path / "My.app" / "Contents"
    (contents / "MacOS").mkdir(parents=True)
    (contents / "Info.plist").write_bytes(plistlib.dumps({"CFBundleExecutable": "Main"}))
    (contents / "MacOS" / "Main").write_text("#!/bin/sh\ntouch ran\n")
    (contents / "MacOS" / "Main").chmod(0o755)
    assert Mac(tmp_path).run("--trace", "out.trace", "--", "My.app", cwd=tmp_path).status == 0
    assert (tmp_path / "ran").exists()


# A slow first load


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
