"""Real Core ML and the real macOS commands: `pytest -m mac`. No double is used here."""

import os
import shutil
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest

from coreml_compute_plan import Cutter
from tests import builders, harness

PROBE = harness.run(harness.EXAMPLE, "--static", "--json", env={"PATH": os.environ["PATH"]})
MACHINE = SimpleNamespace(**PROBE.json["machine"])
pytestmark = [pytest.mark.mac, pytest.mark.skipif(not MACHINE.macos, reason="needs a Mac")]
# GitHub's runners are virtual machines, where a load that allows more than the CPU can hang.
needs_ane = pytest.mark.skipif(MACHINE.virtual or MACHINE.has_ane is False, reason="needs a real ANE")


def run(*arguments):
    return harness.run_process(*arguments, "--json", "--timeout", "120", env={"PATH": os.environ["PATH"]})


@builders.model()
def convolutions():
    """Heavy enough for the ANE to be chosen, with one op that it refuses."""

    def body(x):
        for layer in range(8):
            x = builders.mb.conv(x=x, weight=builders.weight(128, 128, 3, 3) / np.float16(32), pad_type="same")
            x = builders.mb.cumsum(x=x, axis=1) if layer == 7 else builders.mb.relu(x=x)
        return x

    return builders.convert(body, builders.spec(1, 128, 96, 96))


def test_the_machine_is_described():
    assert MACHINE.chip
    assert MACHINE.build
    assert MACHINE.memory_bytes > 1 << 30


@pytest.mark.parametrize(
    "model",
    [builders.masked, builders.multifunction, builders.network, builders.two_stages, lambda: harness.EXAMPLE],
    ids=["package", "multifunction", "network", "pipeline", "pte"],
)
def test_every_graph_gets_a_plan(model):
    result = run(model(), "--compute_units", "cpu_only")
    assert result.status == 0, result.err
    for graph in result.json["graphs"]:
        assert (graph["source"], {op["device"] for op in graph["ops"]} - {None}) == ("plan", {"CPU"})


def test_a_plan_gives_a_report_whether_or_not_it_has_costs():
    """GitHub's Macs give no costs."""
    result = run(builders.masked(), "--compute_units", "cpu_only")
    assert (result.status, result.json["errors"]) == (0, [])
    assert "Core ML's plan puts 0 of" in result.findings["verdict"]


def test_bisect_finds_the_first_nan(tmp_path):
    """It needs no ANE. On a virtual machine, only the timing under CPU_ONLY runs, and that is all it takes."""
    np.savez(tmp_path / "inputs.npz", x=np.full((1, 8), 20, "float32"))
    flags = ["--compute_units", "cpu_only", "--benchmark", "--inputs", tmp_path / "inputs.npz", "--bisect"]
    found = run(builders.nan_from_a_root(), *flags).json["graphs"][0]["bisection"]
    assert (found["symptom"], found["compute_units"]) == ("wrong outputs", "cpu_only")
    assert (found["outcome"], found["ops"]) == ("found", ["root"])


def test_every_function_of_a_compiled_model_gets_a_plan(tmp_path):
    run(builders.multifunction(), "--compute_units", "cpu_only", "--extract", tmp_path)
    graphs = run(tmp_path / "multifunction.mlmodelc", "--compute_units", "cpu_only").json["graphs"]
    assert {graph["function"]: graph["source"] for graph in graphs} == {"prefill": "plan", "decode": "plan"}


@pytest.mark.parametrize(("model", "kept_count"), [(builders.masked, 3), (builders.tokens, 2), (builders.ranged, 1)])
def test_a_cut_compiles_and_runs_on_the_cpu(model, kept_count, tmp_path):
    cut = shutil.copytree(model(), tmp_path / "cut.mlpackage")
    (header,) = cut.glob("Data/*/*.mlmodel")
    header.write_bytes(Cutter(header, "main").cut(kept_count))
    graph = run(cut, "--compute_units", "cpu_only", "--benchmark").json["graphs"][0]
    assert (graph["source"], graph["timings"][-1]["error"]) == ("plan", None)


def test_apples_compiled_model_reads_as_its_source(tmp_path):
    source = run(builders.loop(), "--compute_units", "cpu_only", "--extract", tmp_path)
    compiled = run(tmp_path / "loop.mlmodelc", "--static")
    assert [op["type"] for op in compiled.ops] == [op["type"] for op in source.ops] != []


@pytest.mark.parametrize("model", [builders.tokens, builders.image, lambda: harness.PTE / "stateful.pte"])
def test_made_inputs_are_accepted_and_core_mls_clock_answers(model):
    timing = run(model(), "--compute_units", "cpu_only", "--benchmark").json["graphs"][0]["timings"][-1]
    assert (timing["error"], timing["clock"]) == (None, "coreml")
    assert timing["median_ms"] > 0


@needs_ane
def test_the_ane_is_planned_explained_and_faster():
    result = run(convolutions(), "--benchmark")
    assert {op["device"] for op in result.ops if op["type"] == "conv"} == {"ANE"}
    assert [op["reason_source"] for op in result.ops if op["type"] == "cumsum"] == ["coreml"]
    assert any("The ANE is working" in text for text in result.json["findings"]["comparisons"][0]["verdicts"])


@needs_ane
def test_power_shows_the_ane():
    if not shutil.which("sudo") or subprocess.run(["sudo", "-n", "-v"], capture_output=True).returncode:
        pytest.skip("run `sudo -v` first")
    (verdict,) = run(convolutions(), "--power").json["findings"]["power"].values()
    if not verdict.startswith("ANE active"):  # Some Macs have no ANE reading, and some read 0 mW from a busy one.
        assert verdict.startswith(("Unavailable: powermetrics gave no", "Unavailable: the power", "Suspect"))
        pytest.skip(f"this Mac can't show it: {verdict}")


@needs_ane
def test_a_trace_is_recorded(tmp_path):
    result = run(convolutions(), "--trace", tmp_path / "out.trace")
    if "needs full Xcode" in result.err:
        pytest.skip("needs full Xcode")
    assert result.status == 0
    assert (tmp_path / "out.trace").is_dir()
