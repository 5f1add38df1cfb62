"""The command, as a user runs it. Tests of single sections, and the fake Mac, are under tests/."""

import hashlib
import json
import os
import pty
import shutil
import signal
import subprocess
import sys

import pytest

from tests import builders, mil_text
from tests.harness import BENCHMARK, EXAMPLE, PTE, ROOT, SCRIPT, STOP_SIGNALS, Mac, run, run_process, sampled, snapshot

EXPECTED = json.loads((PTE / "expected.json").read_text())
MASKED = {"refused": ["band_part"], "analytics": mil_text.analytics()}

# Off a Mac


def test_the_example_names_its_steps_cause_and_fix():
    result = run_process(EXAMPLE, "--json", script=SCRIPT)
    assert (result.status, result.err) == (0, "")
    assert [step["kind"] for step in result.json["methods"][0]["steps"]] == ["coreml", "kernel", "coreml"]
    cause = result.named("causes", "cumsum op")
    assert cause["costliest"][0]["module"] == "mix"
    assert "torch.ones(128, 128).triu()" in cause["fix"]


def test_a_static_result_says_so_first_and_places_nothing(tmp_path):
    mac = Mac(tmp_path)
    for runner, flags in ((run, []), (mac.run, ["--static"])):
        out = runner(builders.masked(), *flags).out
        assert out.startswith("\n=== masked.mlpackage ===\n  Verdict:")
        assert "static check" in " ".join(out.split("\n\n")[0].split())
        assert "  ANE: " not in out
        assert {op["device"] for op in runner(builders.masked(), "--json", *flags).ops} == {None}
    assert not mac.calls("compile")


@pytest.mark.parametrize("name", EXPECTED)
def test_a_pte_reads_as_executorch_reads_it(name, tmp_path):
    result = run(PTE / name, "--json", "--extract", tmp_path / "out")
    methods = {method["name"]: method["steps"] for method in result.json["methods"]}
    assert methods.keys() == EXPECTED[name].keys()
    for method, steps in EXPECTED[name].items():
        for ours, theirs in zip(methods[method], steps, strict=True):
            kind = "coreml" if "ops" in theirs else next(iter(theirs))
            assert (ours["kind"], ours["name"]) == (kind, theirs.get("kernel") or theirs["delegate"])
            if kind != "coreml":
                assert ours["graph"] is None
                continue
            graph = result.json["graphs"][ours["graph"]]
            assert [op["type"] for op in graph["ops"]] == theirs["ops"]
            assert graph["function"] == theirs["function"]
            assert graph["app_compute_units"] == theirs["compile_specs"]["compute_units"]
            package = tmp_path / "out" / graph["extracted"][0]
            files = (path for path in package.rglob("*") if path.is_file())
            hashes = {str(path.relative_to(package)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
            assert (package.suffix, hashes) == (".mlpackage", theirs["sha256"])
    assert result.status == (0 if result.json["graphs"] else 1)


def test_a_pte_that_excludes_the_ane_says_so_first_and_gets_no_forecast():
    result = run(PTE / "llm_int4_cpu_only.pte", "--json")
    assert result.names("causes") == ["compute_units=cpu_only", "per-block weights"]
    assert result.named("causes", "per-block weights")["graph_count"] == 6
    assert "compute_units=cpu_only" in result.findings["verdict"]
    assert {op["forecast"] for op in result.ops} == {None}


def test_a_pte_without_core_ml_shows_its_steps_and_fails():
    result = run(PTE / "xnnpack_only.pte")
    assert result.status == 1
    assert "XnnpackBackend" in result.out
    assert "has no Core ML partition" in result.err
    assert "bf16" in result.err  # Its author may have used CoreMLPartitioner already.


def test_models_that_are_not_programs():
    assert "made of glmRegressor" in run(builders.regressor()).out
    network = run(builders.network(), "--json")
    assert (network.names("unchecked"), network.ops[0]["type"]) == (["the layers"], "innerProduct")
    graphs = run(builders.two_stages(), "--json").json["graphs"]
    assert [graph["label"] for graph in graphs] == [f"two_stages.mlmodel: stage {n}" for n in (1, 2)]
    assert {op["ane_supported"] for graph in graphs for op in graph["ops"]} == {None}


def test_function_applies_where_it_matches_and_fails_if_nowhere():
    report = run(
        PTE / "llm_int4_cpu_only.pte", builders.multifunction(), EXAMPLE, "--function", "prefill", "--json"
    ).json
    assert [graph["function"] for graph in report["graphs"]] == ["prefill"] * 4 + ["main"] * 2
    assert [[step["graph"] for step in m["steps"]] for m in report["methods"]] == [[0, None, 1, None, 2], [4, None, 5]]
    result = run(builders.multifunction(), "--function", "encode")
    assert (result.status, result.out) == (1, "")
    assert "There are: decode, prefill" in result.err


def test_flags_answer_to_executorchs_and_to_dashed_spellings():
    plain = run(EXAMPLE, "--show_non_ane", "--compute_units", "all")
    assert "Refused op types:\n        1  cumsum" in plain.out
    assert run("--model_path", EXAMPLE, "--show-non-ane", "--compute-units=all").out == plain.out
    assert run("--show_non_ane", f"--model-path={EXAMPLE}").out == plain.out


@pytest.mark.parametrize(
    "flags",
    [
        "--json --markdown",
        "--min_ane 101",
        "--min_ane nan",
        "--timeout 0",
        "--timeout 5%",
        "--benchmark --iterations 0",
        "--benchmark --shape x=1,-2",
        "--shape x=1",
        "--benchmark --static",
        "--trace out.txt",
        "--no_regression",
        "--plan p.mlperf --static",
        "--plan p.mlperf --benchmark",
        "--compute_units npu",
    ],
)
def test_wrong_usage_is_exit_2(flags):
    result = run(EXAMPLE, *flags.split())
    assert (result.status, result.out) == (2, "")


@pytest.mark.parametrize("flag", ["--warmup", "--iterations"])
def test_a_flag_for_timing_without_a_measurement_is_not_ignored_in_silence(flag):
    assert "no effect without --benchmark" in run(EXAMPLE, flag, 5).err


def test_no_model_is_exit_2_and_version_is_exit_0():
    assert run().status == 2
    assert run("--worker").status == 2
    assert run("--version").out.startswith("coreml-compute-plan 0.")


@pytest.mark.parametrize("flags", ["--benchmark", "--power", "--trace out.trace"])
def test_measuring_off_a_mac_prints_the_static_check_and_fails(flags, tmp_path):
    result = run(EXAMPLE, *flags.split(), cwd=tmp_path)
    assert result.status == 1
    assert "static check" in result.prose
    assert "needs macOS" in result.err


def test_one_bad_model_does_not_cost_the_others(tmp_path):
    result = run(tmp_path / "gone.pte", EXAMPLE)
    assert result.status == 1
    assert "gone.pte does not exist" in result.err
    assert "cumsum" in result.out


def test_outputs_never_overwrite_or_enter_the_model(tmp_path):
    model = shutil.copytree(builders.masked(), tmp_path / "m.mlpackage")
    assert run(EXAMPLE, "--extract", tmp_path, "--save", tmp_path / "r.json").status == 0
    assert "nothing to keep" in run(model, "--extract", tmp_path / "new", "--save", tmp_path / "new" / "r.json").err
    before = snapshot(tmp_path)
    for arguments, words in (
        ([EXAMPLE, "--extract", tmp_path], "never overwrites"),
        ([EXAMPLE, "--save", tmp_path / "r.json"], "never overwrites"),
        ([EXAMPLE, "--extract", tmp_path / "r.json"], "needs a folder"),
        ([EXAMPLE, "--save", tmp_path / "no" / "r.json"], "folder is missing"),
        ([model, "--save", model / "r.json"], "would write inside m.mlpackage"),
        ([tmp_path, "--extract", model / "Data" / "out"], "would write inside m.mlpackage"),
    ):
        result = run(*arguments)
        assert result.status == 1
        assert words in result.err
    assert snapshot(tmp_path) == before


# On a Mac


def test_a_plan_opens_with_executorchs_lines(tmp_path):
    mac = Mac(tmp_path, **MASKED)
    before = snapshot(builders.masked())
    result = mac.run(builders.masked(), "--show_non_ane", "--show_ops", runner=run_process, script=SCRIPT)
    assert (result.status, result.err) == (0, "")
    assert result.out.startswith(
        "\n=== masked.mlpackage ===\n"
        "  ANE:     4 / 5 ( 80.0%)\n"
        "  CPU:     1 / 5 ( 20.0%)\n"
        "\n  Non-ANE op types:\n"
        "        1  ios18.band_part\n\n"
    )
    assert "3   band_part   mask     fp16[1,16,16]   CPU" in result.out
    assert mil_text.REFUSAL in result.prose
    assert "\nMachine: Apple M4, 16 GB, macOS 27.0.1 (26A434); " in result.out
    assert [(call["units"], call["importable"]) for call in mac.calls("plan")] == [("CPU_AND_NE", [])]
    assert snapshot(builders.masked()) == before


def test_every_function_of_a_package_is_planned(tmp_path):
    before = snapshot(builders.multifunction())
    graphs = Mac(tmp_path).run(builders.multifunction(), "--json").json["graphs"]
    assert [(graph["function"], graph["source"], len(graph["ops"])) for graph in graphs] == [
        ("prefill", "plan", 5),
        ("decode", "plan", 1),
    ]
    assert [(op["device"], op["shape"]) for op in graphs[1]["ops"]] == [("ANE", [1, 128, 128])]
    assert snapshot(builders.multifunction()) == before


def test_each_method_that_shares_a_partition_gets_its_own_function(tmp_path):
    graphs = Mac(tmp_path).run(PTE / "two_methods_shared.pte", "--json").json["graphs"]
    rows = {graph["function"]: {(op["device"], op["shape"][0]) for op in graph["ops"]} for graph in graphs}
    assert rows == {"decode": {("ANE", 1)}, "prefill": {("ANE", 8)}}


def test_extract_on_a_mac_keeps_the_compiled_model_its_analytics_and_swift(tmp_path):
    assert Mac(tmp_path, **MASKED).run(PTE / "conv.pte", "--extract", tmp_path / "out").status == 0
    suffixes = ["analytics.mil", "mlmodelc", "mlpackage", "swift"]
    assert sorted(os.listdir(tmp_path / "out")) == [f"conv_forward_partition_1.{suffix}" for suffix in suffixes]


@pytest.mark.parametrize("number", sampled(STOP_SIGNALS, 3, start=1), ids=lambda number: number.name)
def test_an_interruption_prints_what_had_finished_and_leaves_nothing(number, tmp_path):
    mac = Mac(tmp_path, faults=[{"do": "hang", "stage": "load", "units": "CPU_AND_GPU"}])
    process = mac.start(builders.masked(), *BENCHMARK, "--json")
    mac.wait_for("hang")
    process.send_signal(number)
    out, err = process.communicate(timeout=60)
    graph = json.loads(out)["graphs"][0]
    assert (process.returncode, graph["source"]) == (130, "plan")
    assert [timing["compute_units"] for timing in graph["timings"]] == ["all"]
    assert "Interrupted" in err
    mac.assert_clean()


def test_under_nohup_a_closed_terminal_does_not_stop_the_run(tmp_path):
    mac = Mac(tmp_path)
    app = ["sh", "-c", "until [ -e closed ]; do sleep 0.1; done"]
    process = mac.start("--trace", "out.trace", "--", *app, cwd=tmp_path, ignoring=[signal.SIGHUP])
    mac.wait_for("recording")
    process.send_signal(signal.SIGHUP)
    (tmp_path / "closed").touch()
    _, err = process.communicate(timeout=60)
    assert (process.returncode, "Interrupted" in err) == (0, False)


def test_a_terminal_sees_progress_a_hint_and_one_password_prompt(tmp_path):
    mac = Mac(tmp_path, password=True)
    ours, theirs = pty.openpty()
    process = mac.start(builders.masked(), "--power", stdin=theirs, stderr=theirs)
    out, _ = process.communicate(timeout=120)
    shown = os.read(ours, 1 << 16).decode()
    assert "[1 of 1, 0 s] Planning masked.mlpackage" in shown
    assert "--markdown" in shown
    assert "ANE active" in out
    assert "Planning" not in out
    order = [call.get("arguments", call["call"]) for call in mac.calls() if call["call"] in ("sudo", "plan")]
    assert order[:3] == [["-n", "-v"], ["-v"], "plan"]
    assert all(arguments[:2] == ["-n", "powermetrics"] for arguments in order[3:])


# Saved reports


def test_a_saved_report_renders_as_the_original_did(tmp_path):
    mac = Mac(tmp_path, **MASKED)
    saved = tmp_path / "saved.json"
    original = mac.run(builders.masked(), *BENCHMARK, "--power", "--markdown", "--save", saved)
    assert "### Compute Unit Comparison" in original.out
    assert run(saved, "--markdown").out == original.out
    assert run(saved, "--json").out == saved.read_text()
    assert "  ANE:     4 / 5 ( 80.0%)" in run(saved).out
    assert "can't change a plan" in run(saved, "--compute_units", "all").err


def test_a_saved_plan_is_not_passed_off_as_one_under_the_default_units(tmp_path):
    Mac(tmp_path).run(builders.masked(), "--compute_units", "all", "--save", tmp_path / "saved.json")
    assert run(tmp_path / "saved.json").status == 0
    assert run(tmp_path / "saved.json", "--compute_units", "cpu_and_ne").status == 1


def test_of_two_models_the_verdict_names_the_one_that_is_worse_off(tmp_path):
    model = shutil.copytree(builders.fp32(), tmp_path / "Static")
    verdict = run(model, EXAMPLE, "--json").findings["verdict"]
    assert "none of Static can run" in verdict
    assert "2 of 2 models need attention" in verdict


def test_a_saved_report_beside_a_model_compares_them(tmp_path):
    Mac(tmp_path, **MASKED).run(builders.masked(), "--save", tmp_path / "before.json")
    result = run(tmp_path / "before.json", builders.masked(), "--json")
    assert [(graph["model"], graph["source"]) for graph in result.json["graphs"]] == [
        ("masked.mlpackage (before.json)", "plan"),
        ("masked.mlpackage", "static"),
    ]
    assert [model["machine"]["chip"] for model in result.json["models"]] == ["Apple M4", None]
    assert result.named("causes", "band_part op")["graph_count"] == 2


# --min_ane


def test_min_ane_with_a_plan(tmp_path):
    saved = tmp_path / "saved.json"
    result = Mac(tmp_path, refused=["cumsum"]).run(EXAMPLE, "--min_ane", "78", "--save", saved)
    assert result.status == 3  # 7 of 8 ops, but the kernel between the partitions counts too.
    assert "7 of 9 ops (77.8%)" in result.err
    assert run(saved, "--min_ane", "77.7").status == 0


def test_min_ane_with_the_static_check():
    result = run(EXAMPLE, "--min_ane", "0")
    assert result.status == 1
    assert "add --static" in result.err
    result = run(builders.masked(), "--static", "--min_ane", "80")
    assert result.status == 0
    assert "static check" in result.err
    models = (builders.masked(), PTE / "conv_fp32_gpu.pte", PTE / "llm_int4_cpu_only.pte")
    result = run(*models, "--static", "--min_ane", "1", "--json")
    assert (result.status, result.gates) == (3, ["met", "not met", "not met"])
    assert run(builders.network(), "--static", "--min_ane", "0").status == 1


# As a library


def python(code, env=None):
    env = os.environ | {"PATH": os.devnull} | (env or {})
    return subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=env, capture_output=True, text=True)


def test_importing_loads_neither_coremltools_nor_numpy():
    code = "import sys, coreml_compute_plan; print({'coremltools', 'numpy'} & set(sys.modules))"
    assert python(code).stdout == "set()\n"


def test_analyze_one_gives_executorchs_rows_or_raises(tmp_path):
    code = f"""
from coreml_compute_plan import _COMPUTE_UNIT_CHOICES, analyze_one
print(analyze_one({str(builders.multifunction())!r}, _COMPUTE_UNIT_CHOICES["cpu_only"])[-2:])"""
    mac = Mac(tmp_path)
    assert python(code, mac.env).stdout == "[('prefill', 'ios18.relu', 'CPU'), ('decode', 'ios18.matmul', 'CPU')]\n"
    mac.assert_clean()
    assert "ComputePlanError: There is no compute plan" in python(code).stderr


def test_device_names_and_compute_units():
    import coremltools as ct
    from coremltools.models.compute_device import MLGPUComputeDevice

    from coreml_compute_plan import _COMPUTE_UNIT_CHOICES, _device_name

    subclass = type("Mine", (MLGPUComputeDevice,), {"__init__": lambda self: None})
    assert [_device_name(device) for device in (None, subclass(), 1)] == ["unknown", "GPU", "int"]
    assert {unit.name.lower(): unit for unit in ct.ComputeUnit} == _COMPUTE_UNIT_CHOICES
