"""A fix is in the terms of the tool that made the model, and asks for no setting that it has already."""

import json

import pytest

from tests import builders
from tests.advice.helpers import only_fix, with_metadata
from tests.harness import BENCHMARK, PTE, Mac, run, run_mil
from tests.mil_text import TENSOR, analysed, recording


def test_a_pte_gets_executorchs_fixes():
    assert "generate_compile_specs(compute_precision=ct.precision.FLOAT16)" in run(PTE / "conv_fp32_gpu.pte").out
    out = run(PTE / "range_shape.pte", "--show_ops").prose
    assert "x fp32[2,16] (range [2..64,16])" in out
    assert "generate_enumerated_shapes_compile_spec" in out
    assert run(PTE / "enumerated_shapes.pte", "--json").names("suspects") == ["enumerated shapes"]


def test_a_pte_is_told_of_the_quantiser_that_it_was_made_with(tmp_path):
    assert "op_linear_quantizer_config" in run(PTE / "llm_int4_cpu_only.pte").out
    data = (PTE / "llm_int4_cpu_only.pte").read_bytes()
    (tmp_path / "m.pte").write_bytes(data.replace(b"op_linear_quantizer_config", b"some_other_compile_setting"))
    assert "PerAxis(0)" in run(tmp_path / "m.pte").out


def test_a_pte_is_not_told_to_export_with_its_own_compute_units(tmp_path):
    result = Mac(tmp_path).run(PTE / "conv.pte", *BENCHMARK, "--json")
    assert result.findings["comparisons"][0]["recommendation"] == "Use ALL, as the .pte already does."


@pytest.mark.parametrize("setting", ["precision", "compute units"])
def test_a_cause_is_not_told_a_setting_of_its_own_export(setting, tmp_path):
    report = Mac(tmp_path, prefer="GPU").run(PTE / "conv.pte", "--compute_units", "all", "--json").json
    (graph,) = report["graphs"]
    if setting == "precision":
        for op in graph["ops"]:
            op |= {"dtype": "fp32", "ane_supported": False, "rule": "fp32 compute"}
    else:
        graph["app_compute_units"] = "cpu_and_ne"
    (tmp_path / "saved.json").write_text(json.dumps(report))
    assert "generate_compile_specs" not in run(tmp_path / "saved.json", "--json").findings["causes"][0]["fix"]


def test_a_model_with_fixed_inputs_is_not_told_to_fix_them(tmp_path):
    text = recording(analysed(f"{TENSOR} y = novel(x = x)", "bnns", "Found non-constant tensor shape", bnns=1))
    assert "depend on the model's values" in only_fix(run_mil(tmp_path, text))


def test_a_model_from_create_ml_is_not_told_to_convert(tmp_path):
    spec = builders.network_spec()
    spec.description.metadata.userDefined["com.apple.createml.version"] = "15.0.0"
    (tmp_path / "m.mlmodel").write_bytes(spec.SerializeToString())
    program = with_metadata(builders.fp32(), tmp_path, **{"com.apple.createml.version": "15.0.0"})
    mac = Mac(tmp_path, refused=["innerProduct"])
    assert "ct.convert" in mac.run(builders.network()).out
    for result in (run(tmp_path / "m.mlmodel"), mac.run(tmp_path / "m.mlmodel"), run(program)):
        assert "Create ML" in result.prose
        assert "ct.convert" not in result.out
