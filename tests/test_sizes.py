"""The sizes of a model with a flexible input: inferred where that is possible, and named as unchecked where not."""

import shutil
from unittest import mock

import coremltools as ct
import numpy as np
import pytest
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import get_new_symbol

from tests import builders, forking, mil_text
from tests.harness import PTE, ROOT, Mac, case, run, run_process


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
    ("default", "largest", "causes", "notes"),
    [(8, 32_768, [], 0), (8, 32_769, [], 1), (32_769, 40_000, ["oversized axis"], 0)],
)
def test_the_default_shape_gives_the_causes_and_the_largest_a_note(default, largest, causes, notes):
    result = run(doubled(default, largest), "--json")
    assert (result.names("causes"), result.names("unchecked")) == (causes, [])
    assert len(result.notes("At the largest shape")) == notes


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
    with mock.patch("subprocess.call", side_effect=OSError):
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
def test_unchecked_sizes_alone_leave_a_share_gate_its_status(gate, no_inference):
    result = run(case("long_enum"), "--static", gate, 50, "--json")
    assert (result.status, result.gates) == (0, ["met"])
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
