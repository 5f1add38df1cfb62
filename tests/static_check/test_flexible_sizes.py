"""The sizes of a model with a flexible input: inferred where that is possible, and named as unchecked where not."""

import json
import os
import shutil
import subprocess
import sys
from unittest import mock

import coremltools as ct
import numpy as np
import pytest
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import get_new_symbol

import coreml_compute_plan as tool
from tests import builders, forking, mil_text
from tests.harness import NOT_A_MAC, PTE, ROOT, SCRIPT, Mac, case, run, run_process


def refused(result):
    return [(op["type"], op["rule"]) for op in result.ops if op["ane_supported"] is False]


def conv_flops(result):
    return [op["flops"] for op in result.ops if op["type"] == "conv"]


@builders.model()
def doubled(default, largest):
    """It doubles a flexible axis, so that only inference can tell how long the result is."""
    axis = ct.RangeDim(1, largest, default=default)
    inputs = [ct.TensorType("x", ct.Shape((1, axis)), np.float16)]

    def body(x):
        return mb.relu(x=mb.concat(values=[x, x], axis=1))

    return builders.convert(body, builders.spec(1, get_new_symbol()), inputs=inputs)


def test_an_enumerated_shape_hides_no_long_axis():
    flexible = run(case("long_enum"), "--json")
    fixed = run(case("long_fixed"), "--json")
    assert refused(flexible) == refused(fixed) != []
    assert conv_flops(flexible) == conv_flops(fixed) != []
    assert "80,000" in flexible.named("causes", "oversized axis")["costliest"][0]["detail"]
    assert flexible.names("unchecked") == []
    assert any(None in op["shape"] for op in flexible.ops)


def test_an_enumerated_shape_is_no_fix():
    result = run(case("long_enum"), "--baseline", case("long_fixed"), "--json")
    changes = result.findings["changes"]
    assert (changes["fixed"], changes["remaining"]) == ([], ["oversized axis"])


@pytest.mark.parametrize(
    ("default", "largest", "reason"),
    [(8, 32_768, None), (8, 32_769, "At the largest shape"), (32_769, 40_000, "The ANE allows an axis")],
)
def test_a_refusal_at_any_declared_shape_is_a_cause(default, largest, reason):
    result = run(doubled(default, largest), "--json")
    assert (result.names("causes"), result.names("unchecked")) == (["oversized axis"] * bool(reason), [])
    assert result.attention == result.names("causes")
    assert all(cause["reasons"][0].startswith(reason) for cause in result.findings["causes"])


def test_a_cause_that_moves_to_the_largest_shape_is_not_fixed():
    result = run(doubled(8, 32_769), "--baseline", doubled(32_769, 40_000), "--json")
    changes = result.findings["changes"]
    assert (changes["fixed"], changes["remaining"]) == ([], ["oversized axis"])


@builders.model()
def wide_or_tall(width):
    """Its shape with the most values is not the one with the longest axis."""
    shapes = ct.EnumeratedShapes([(1, 8), (1, width), (64, 8_000)], default=(1, 8))
    spec = builders.spec(get_new_symbol(), get_new_symbol())
    return builders.convert(lambda x: mb.relu(x=x), spec, inputs=[ct.TensorType("x", shapes, np.float16)])


@pytest.mark.parametrize(
    ("width", "unchecked", "fixed"), [(9_000, [], ["oversized axis"]), (70_000, ["the largest shape"], [])]
)
def test_no_enumerated_shape_is_passed_over(width, unchecked, fixed):
    result = run(wide_or_tall(width), "--baseline", case("long_fixed"), "--json")
    assert (result.names("unchecked"), result.findings["changes"]["fixed"]) == (unchecked, fixed)


def test_a_flexible_partition_of_a_pte_is_sized_too():
    result = run(PTE / "range_shape.pte", "--json")
    assert (result.json["graphs"][0]["size_inference"], result.names("unchecked")) == ("done", [])


def test_a_compiled_model_has_its_sizes_unchecked(tmp_path):
    flexible = "tensor<fp16, [1, ?]>"
    text = mil_text.program(f"{flexible} y = relu(x = x)", inputs=f"{flexible} x")
    model = mil_text.compiled(tmp_path / "flexible.mlmodelc", text)
    assert run(model, "--json").names("unchecked") == ["tensor sizes"]
    for form in ([], ["--markdown"]):
        assert "Not checked: tensor sizes." in run(model, *form).out


@pytest.fixture
def no_inference():
    """As when coremltools raises on a model: the worker answers, but without shapes."""
    with mock.patch.object(tool.Sizer, "_ask", return_value=([], None)):
        yield


def test_where_inference_fails_the_sizes_are_unchecked_and_the_plan_stands(no_inference, tmp_path):
    result = Mac(tmp_path).run(case("long_enum"), "--json")
    (graph,) = result.json["graphs"]
    assert (result.status, graph["source"], graph["size_inference"]) == (0, "plan", "failed")
    assert result.names("unchecked") == ["tensor sizes"]


def test_a_cause_that_is_now_unchecked_is_not_fixed_and_the_gate_cannot_judge(no_inference):
    result = run(case("long_enum"), "--baseline", case("long_fixed"), "--no_regression", "--json")
    changes = result.findings["changes"]
    assert (changes["fixed"], changes["out_of_sight"]) == ([], ["oversized axis"])
    assert (result.status, result.gates) == (1, ["can't judge"])


@pytest.mark.parametrize("gate", ["--min_ane", "--min_ane_compute"])
def test_unknown_sizes_of_heavy_ops_leave_a_share_gate_unable_to_judge(gate, no_inference):
    result = run(case("long_enum"), "--static", gate, 50, "--json")
    assert (result.status, result.gates) == (1, ["can't judge"])
    assert "tensor sizes" in result.findings["gates"][0]["detail"]


def test_a_report_that_an_earlier_version_saved_has_its_sizes_unchecked():
    result = run(ROOT / "tests/reports/schema_1_0.2.0_long_enum.json", "--json")
    assert "tensor sizes" in result.names("unchecked")


def test_a_model_with_fixed_shapes_starts_no_worker():
    with mock.patch.object(forking, "Worker") as worker:
        assert run(case("long_fixed")).status == 0
    worker.assert_not_called()


def test_inference_reads_no_weight(tmp_path):
    model = shutil.copytree(builders.ranged(), tmp_path / "model.mlpackage")
    next(model.rglob("weight.bin")).unlink()
    (graph,) = run_process(model, "--json").json["graphs"]
    assert graph["size_inference"] == "done"
    assert graph["ops"][0]["flops"] == 2 * 4 * 16 * 16


def flops(result):
    return [op["flops"] for op in result.ops]


@pytest.mark.parametrize("name", ["split12", "pad5"])
def test_sizes_that_depend_on_integers_in_the_weight_file_are_those_of_the_fixed_twin(name):
    flexible = run(case(f"{name}_enum"), "--static", "--min_ane_compute", 95, "--json")
    assert (flexible.gates, flexible.names("unchecked")) == (["not met"], [])
    assert flops(flexible) == flops(run(case(f"{name}_fixed"), "--json"))


def test_the_integers_of_a_pte_are_read_too(tmp_path):
    (tmp_path / "model.pte").write_bytes(builders.pte(case("pad5_enum")))
    assert flops(run(tmp_path / "model.pte", "--json")) == flops(run(case("pad5_fixed"), "--json"))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32"])
def test_integers_of_every_type_are_read(dtype, tmp_path):
    def body(x):
        table = mb.const(val=np.arange(100, 112, dtype=dtype))
        rank = mb.slice_by_index(x=mb.shape(x=x), begin=[0], end=[1])  # Keeps the converter from folding the table.
        width = mb.cast(x=mb.gather(x=table, indices=rank), dtype="int32")
        return mb.tile(x=x, reps=mb.concat(values=[[1], width], axis=0))

    inputs = [ct.TensorType("x", ct.Shape((ct.RangeDim(1, 8, default=3), 2)), np.float16)]
    builders.convert(body, builders.spec(get_new_symbol(), 2), inputs=inputs).save(str(tmp_path / "m.mlpackage"))
    assert flops(run(tmp_path / "m.mlpackage", "--json"))[-1] == 3 * 2 * 103


@pytest.mark.parametrize("content", [None, b"", bytes(400), b"version https://git-lfs" + bytes(400)])
@pytest.mark.parametrize("name", ["split12_enum", "pad5_enum"])
def test_without_those_integers_the_sizes_are_unchecked(name, content, tmp_path):
    model = shutil.copytree(case(name), tmp_path / "model.mlpackage")
    weights = next(model.rglob("weight.bin"))
    weights.unlink() if content is None else weights.write_bytes(content)
    assert run(model, "--json").names("unchecked") == ["tensor sizes"]


def test_pruned_weights_do_not_stop_inference():
    result = run(case("pruned_flexible"), "--json")
    assert (result.json["graphs"][0]["size_inference"], result.names("unchecked")) == ("done", [])


def test_one_worker_sizes_all_the_models_of_a_run_and_its_baseline():
    with mock.patch.object(forking, "Worker", wraps=forking.Worker) as worker:
        graphs = run(case("ten_enum"), "--baseline", case("long_enum"), "--json").json["graphs"]
    assert ([graph["size_inference"] for graph in graphs], worker.call_count) == (["done"] * 10, 1)


def test_sizes_are_inferred_when_the_script_is_piped_into_python():
    command = [sys.executable, "-", case("oversized_enum"), "--static", "--min_ane_compute", "95", "--json"]
    done = subprocess.run(command, input=SCRIPT.read_bytes(), env=os.environ | NOT_A_MAC, capture_output=True)
    assert (done.returncode, json.loads(done.stdout)["findings"]["unchecked"]) == (3, [])


def test_sizes_are_inferred_without_what_windows_lacks(monkeypatch):
    monkeypatch.delattr(os, "killpg")
    assert run(case("oversized_enum"), "--json").names("causes") == ["oversized axis"]


@pytest.mark.parametrize(("fault", "words"), [("abort", "died"), ("exhaust", "died"), ("hang", "ran out of time")])
def test_a_worker_that_dies_or_hangs_costs_one_model_and_meets_no_gate(fault, words, tmp_path):
    mac = Mac(tmp_path, faults=[{"do": fault, "stage": "open", "model": "oversized_enum"}])
    flags = ["--static", "--min_ane", 1, "--min_ane_compute", 1, "--json"]
    result = mac.run(case("oversized_enum"), case("export_enum"), *flags)
    assert (result.status, result.gates) == (1, ["can't judge"] * 2 + ["met"] * 2)
    assert words in result.named("unchecked", "tensor sizes")["detail"]


def test_inference_that_ran_out_of_time_meets_no_regression_gate():
    flags = ["--baseline", case("pool5"), "--no_regression", "--timeout", 0.1, "--json"]
    assert run_process(case("oversized_enum"), *flags).gates == ["can't judge"]


def test_integers_whose_header_is_damaged_are_not_believed(tmp_path):
    model = shutil.copytree(case("pad5_enum"), tmp_path / "model.mlpackage")
    weights = next(model.rglob("weight.bin"))
    weights.write_bytes(weights.read_bytes().replace((0xDEADBEEF).to_bytes(4, "little"), bytes(4)))
    assert run(model, "--json").names("unchecked") == ["tensor sizes"]
