"""Taking a plan, through the double: what can go wrong, and the ways back."""

import shutil
from unittest import mock

import pytest

from tests import builders, mil_text
from tests.harness import EXAMPLE, PTE, Mac

RELU = f"{mil_text.TENSOR} y = relu(x = x)"


@pytest.mark.parametrize(
    ("fault", "words", "tries"),
    [("abort", "crashed (SIGABRT)", 2), ("kill", "was killed", 2), ("hang", "timed out", 1)],
)
def test_a_dead_worker_costs_one_graph_its_plan(fault, words, tries, tmp_path):
    faults = [{"do": fault, "stage": "plan", "model": "partition_1", "words": "famous last words"}]
    mac = Mac(tmp_path, faults=faults)
    result = mac.run(EXAMPLE, "--json")
    first, second = result.json["graphs"]
    assert (result.status, first["source"], second["source"]) == (1, "static", "plan")
    assert words in first["no_plan"]
    assert "famous last words" in first["no_plan"]
    assert len(mac.calls("plan")) == tries + 1


def test_an_empty_plan_is_called_empty_keeps_the_static_findings_and_fails_the_gate(tmp_path):
    mac = Mac(tmp_path, faults=[{"do": "empty", "stage": "plan"}])
    result = mac.run(builders.masked())
    assert result.out.startswith("\n=== masked.mlpackage ===\n  (no dispatched operations found)\n")
    assert result.status == 0
    found = mac.run(builders.masked(), "--json")
    assert [(cause["name"], cause["source"]) for cause in found.findings["causes"]] == [("band_part op", "static")]
    assert {op["ane_supported"] for op in found.ops} == {None, False}  # Nothing is passed off as Core ML's yes.
    assert "free disk space, and this Mac has" in found.named("unchecked", "where the ops run")["detail"]
    gated = mac.run(builders.masked(), "--min_ane", "0")
    assert gated.status == 1
    assert "is empty" in gated.err


@pytest.mark.parametrize("fault", ["abort", "empty"])
def test_the_untouched_environment_is_the_way_back(fault, tmp_path):
    mac = Mac(tmp_path, faults=[{"do": fault, "stage": "plan", "private": True}])
    result = mac.run(builders.masked(), "--json", "--power")
    assert (result.status, {op["device"] for op in result.ops}) == (0, {"ANE"})
    assert [bool(call["home"]) for call in mac.calls("plan") + mac.calls("load")] == [True, False, False]


def test_a_plan_with_no_op_on_the_ane_keeps_its_reasons(tmp_path):
    mac = Mac(tmp_path, refused=["*"], analytics=mil_text.analytics())
    ops = mac.run(builders.masked(), "--json").ops
    assert [op["reason"] for op in ops] == [None, None, mil_text.REFUSAL, None, None]
    assert {op["device"] for op in ops} == {"CPU"}  # analytics.mil says ANE for four of them.


def test_unreadable_analytics_lose_only_the_reasons(tmp_path):
    result = Mac(tmp_path, refused=["band_part"], analytics=mil_text.analytics()[:700]).run(builders.masked(), "--json")
    assert (result.status, [op["device"] for op in result.ops].count("ANE")) == (0, 4)
    assert result.named("causes", "band_part op")["source"] == "likely"


def test_the_plan_wins_over_the_rules_and_the_analytics(tmp_path):
    op = Mac(tmp_path, analytics=mil_text.analytics()).run(builders.masked(), "--json").ops[2]
    assert (op["type"], op["device"], op["ane_supported"], op["reason"]) == ("band_part", "ANE", True, None)


def test_compute_units_without_the_ane_are_the_cause_and_no_op_is_blamed(tmp_path):
    mac = Mac(tmp_path, prefer="GPU")
    result = mac.run(builders.masked(), "--compute_units", "cpu_and_gpu", "--json")
    assert {(op["device"], op["ane_supported"], op["reason"]) for op in result.ops} == {("GPU", None, None)}
    findings = result.json["findings"]
    assert [cause["name"] for cause in findings["causes"]] == ["--compute_units cpu_and_gpu"]
    assert "not allowed to use the Neural Engine" in findings["verdict"]
    assert len(mac.calls("plan")) == 1


def test_a_failed_ane_compile_is_named_though_core_ml_only_prints_it(tmp_path):
    words = "E5RT encountered an STL exception. msg = MILCompilerForANE error: _ANECompiler : ANECCompile() FAILED."
    mac = Mac(tmp_path, refused=["*"], faults=[{"do": "noise", "stage": "plan", "words": words}])
    findings = mac.run(builders.small_matmul(), "--json").json["findings"]
    assert findings["causes"][0]["name"] == "ANE compile failure"
    assert "ANECCompile() FAILED" in findings["causes"][0]["reasons"][0]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"macos": "14.3.1"}, "needs macOS 14.4"),
        ({"library": False}, "`uv run`"),
        ({"sysctl": {"kern.hv_vmm_present": "1"}}, "is a virtual machine"),
    ],
)
def test_a_mac_that_cannot_plan_says_why_and_prints_the_static_check(settings, words, tmp_path):
    mac = Mac(tmp_path, **settings)
    result = mac.run(EXAMPLE)
    assert (result.status, result.err.count(words), result.prose.count(words)) == (1, 1, 1)
    assert "Verdict: By our static check" in result.prose
    assert not mac.calls("plan")


def test_a_virtual_machine_plans_without_the_ane_and_failed_probes_cost_nothing(tmp_path):
    mac = Mac(tmp_path, macos="14.4", sysctl={"kern.hv_vmm_present": "1", "hw.memsize": None})
    result = mac.run(builders.network(), "--compute_units", "cpu_only")
    assert result.status == 0
    assert "CPU:     2 / 2 (100.0%)" in result.out
    assert "Apple M4, macOS 14.4 (26A434), virtual machine" in result.out


def test_an_intel_mac_gets_its_plan_and_a_note(tmp_path):
    mac = Mac(tmp_path, ane=False, weight=None, sysctl={"machdep.cpu.brand_string": "Intel(R) Core(TM) i7"})
    result = mac.run(builders.masked())
    assert result.status == 0
    assert "CPU:     5 / 5" in result.out
    assert mac.run(builders.masked(), "--json").names("causes") == ["the hardware"]
    assert mac.run(builders.masked(), "--min_ane", "0").status == 1


def test_mil_that_we_cannot_read_still_gets_its_plan(tmp_path):
    model = mil_text.compiled(tmp_path / "new.mlmodelc", mil_text.program(RELU) + "trailer")
    mac = Mac(tmp_path)
    result = mac.run(model, "--json")
    assert (result.status, [(op["type"], op["device"], op["shape"]) for op in result.ops]) == (
        0,
        [("relu", "ANE", None)],
    )
    assert mac.run(model, "--static").status == 1


def test_core_ml_is_not_given_a_folder_that_would_abort_it(tmp_path):
    model = mil_text.compiled(tmp_path / "m.mlmodelc", mil_text.program(RELU))
    (model / "coremldata.bin").unlink()
    mac = Mac(tmp_path)
    result = mac.run(model)
    assert (result.status, mac.calls("plan")) == (1, [])
    assert "No plan: coremldata.bin is missing" in result.out
    assert "Core ML gave no plan. By our static check, all of" in result.out


def test_weights_that_are_an_lfs_pointer_are_named_when_the_plan_fails(tmp_path):
    model = shutil.copytree(builders.masked(), tmp_path / "m.mlpackage")
    next(model.rglob("weight.bin")).write_text("version https://git-lfs.github.com/spec/v1\n")
    result = Mac(tmp_path, faults=[{"do": "raise", "stage": "compile", "words": "Bad header."}]).run(model)
    assert "weight.bin is a Git LFS pointer" in result.err
    assert "band_part" in result.out


def test_core_ml_gets_a_clean_copy_of_a_messy_package(tmp_path):
    model = shutil.copytree(builders.masked(), tmp_path / "NO SUFFIX é")
    (model / "._Manifest.json").write_bytes(b"\0\5\26\7")
    (model / "Manifest.json").rename(tmp_path / "blob")
    (model / "Manifest.json").symlink_to("../blob")
    assert Mac(tmp_path).run(model).out.startswith("\n=== NO SUFFIX é ===\n  ANE:     5 / 5 (100.0%)\n")


def test_nested_blocks_states_layers_and_stages_are_all_walked(tmp_path):
    models = (builders.loop(), PTE / "stateful.pte", builders.two_stages(), builders.regressor())
    graphs = Mac(tmp_path).run(*models, "--json").json["graphs"]
    placed = [[op["type"] for op in graph["ops"] if op["device"] == "ANE"] for graph in graphs]
    assert {"while_loop", "less", "add", "tanh"} <= set(placed[0])
    assert "write_state" in placed[1]
    assert placed[2:] == [["innerProduct", "activation"], ["innerProduct", "activation"], []]


def test_a_constant_counts_only_if_core_ml_gives_it_a_device(tmp_path):
    mac = Mac(tmp_path, placed=["constexpr_blockwise_shift_scale"], prefer="unknown")
    result = mac.run(builders.int4("per_channel"))
    assert "\n  unknown:     2 / 2 (100.0%)\n" in result.out
    without_a_device = Mac(tmp_path / "other", prefer="unknown").run(builders.int4("per_channel"))
    assert "\n  unknown:     1 / 1 (100.0%)\n" in without_a_device.out


def test_what_core_ml_printed_survives_its_crash(tmp_path):
    faults = [{"do": "noise", "stage": "plan", "model": "decode", "words": "ANECCompile() FAILED"}]
    mac = Mac(tmp_path, faults=[*faults, {"do": "abort", "stage": "plan", "model": "decode"}])
    report = mac.run(builders.multifunction(), "--function", "decode", "--json").json
    assert (
        report["graphs"][0]["no_plan"]
        == "Core ML crashed (SIGABRT). The last thing it printed was: ANECCompile() FAILED"
    )
    assert report["findings"]["needs_attention"] == ["ANE compile failure"]


def test_an_error_without_words_is_still_an_error(tmp_path):
    result = Mac(tmp_path, faults=[{"do": "raise", "stage": "plan"}]).run(builders.masked())
    assert result.status == 1
    assert "No plan: RuntimeError" in result.out


def test_a_plan_in_which_nothing_supports_the_ane_points_to_its_compiler(tmp_path):
    cause = Mac(tmp_path, refused=["*"]).run(builders.classifier(), "--json").findings["causes"][0]
    assert (cause["name"], cause["source"]) == ("ANE compile failure", "likely")


def test_ops_without_a_device_are_in_the_verdict(tmp_path):
    rows = [{"output": name, "operator": "op", "preferred": "-", "supported": "-", "weight": "-"} for name in "abcd"]
    rows.append({"output": "mask", "operator": "op", "preferred": "ANE", "supported": "ANE", "weight": "1"})
    out = Mac(tmp_path, replay=rows).run(builders.masked(), "--markdown").out
    assert "gives 4 ops no device" in out
    assert "The plan says too little" in out


@pytest.mark.parametrize("units", ["cpu_only", "cpu_and_ne"])
def test_a_crashed_plan_gets_no_placement_verdict(units, tmp_path):
    mac = Mac(tmp_path, faults=[{"do": "abort", "stage": "plan"}])
    findings = mac.run(builders.masked(), "--compute_units", units, "--json").json["findings"]
    assert findings["verdict"].startswith("Core ML failed on this model.")
    assert "By our static check" in findings["verdict"]
    assert [(cause["name"], cause["source"]) for cause in findings["causes"]] == [("band_part op", "static")]


def test_a_failure_that_core_ml_printed_leads_the_verdict_whatever_the_plan_says(tmp_path):
    mac = Mac(tmp_path, faults=[{"do": "noise", "stage": "plan", "words": "ANECCompile() FAILED"}])
    result = mac.run(builders.masked(), "--json")
    assert {op["device"] for op in result.ops} == {"ANE"}
    assert result.findings["verdict"].startswith("Core ML printed a failure of the Neural Engine")


def test_on_python_3_14_the_remedy_is_one_that_works_there(tmp_path):
    with mock.patch("platform.python_version", lambda: "3.14.0"):
        err = Mac(tmp_path, library=False).run(EXAMPLE).err
    assert "`uv run`" in err
    assert "pip install --pre -U coremltools" in err


@pytest.mark.parametrize("units", ["cpu_and_ne", "cpu_and_gpu"])
def test_a_virtual_mac_is_sent_to_the_cpu_or_the_static_gate(units, tmp_path):
    mac = Mac(tmp_path, sysctl={"kern.hv_vmm_present": "1"})
    err = mac.run(EXAMPLE, "--compute_units", units).err
    assert "`--compute_units cpu_only`. For a gate, use `--static`" in err
    assert mac.calls("plan") == []


def test_an_empty_plan_under_all_is_sent_to_cpu_and_ne(tmp_path):
    mac = Mac(tmp_path, faults=[{"do": "empty", "stage": "plan", "units": "ALL"}])
    findings = mac.run(builders.masked(), "--compute_units", "all", "--json").json["findings"]
    assert "--compute_units cpu_and_ne" in findings["recommendation"][-1]
