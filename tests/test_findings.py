"""Causes, their prices and their order, and the notes."""

import json

import pytest

from tests import builders, mil_text
from tests.harness import PTE, Mac, run, run_mil
from tests.mil_text import TENSOR, analysed, recording


def findings(tmp_path, text):
    return run_mil(tmp_path, text).json["findings"]


@pytest.mark.parametrize(
    ("model", "settings", "cause", "fix"),
    [
        (builders.fp32, {"refused": ["*"]}, "fp32 compute", "compute_precision=ct.precision.FLOAT16"),
        (builders.lstm, {"refused": ["lstm"]}, "lstm op", "unroll the cell"),
        (builders.ranged, {"refused": ["*"]}, "range shape", "ct.EnumeratedShapes"),
        (builders.ranged, {"prefer": "CPU"}, "range shape", "ct.EnumeratedShapes"),
        (builders.vocabulary_head, {"refused": ["linear"]}, "oversized axis", "separate outputs"),
        (lambda: builders.int4("per_block"), {"refused": ["linear"]}, "per-block weights", 'granularity="per_channel"'),
        (builders.small_matmul, {"prefer": "CPU"}, "too small for the ANE", "a larger batch"),
    ],
)
def test_a_public_complaint_gets_its_cause_and_fix(model, settings, cause, fix, tmp_path):
    mac = Mac(tmp_path, **settings)
    assert f"Likely main cause: {cause}." in mac.run(model(), "--json").json["findings"]["verdict"]
    assert mac.run(model()).out.count(fix) == 1
    if model is not builders.small_matmul:  # Only Core ML can say what it does not choose.
        static = run(model()).out
        assert cause in static.lower()
        assert fix in static


def test_per_channel_weights_are_not_blamed():
    assert "none of 1 op" in run(builders.int4("per_channel")).out


def test_a_pte_gets_executorchs_fixes():
    assert "generate_compile_specs(compute_precision=ct.precision.FLOAT16)" in run(PTE / "conv_fp32_gpu.pte").out
    out = run(PTE / "range_shape.pte").out
    assert "x fp32[2,16] (range [2..64,16])" in out
    assert "generate_enumerated_shapes_compile_spec" in out
    assert "ange shape" not in run(PTE / "enumerated_shapes.pte").out


def test_a_few_fp32_ops_in_an_fp16_model_get_another_fix(tmp_path):
    relu = f"{TENSOR} y = relu(x = x)"
    (cause,) = findings(tmp_path, mil_text.program(relu, relu, "tensor<fp32, [4]> z = mul(x = x)"))["causes"]
    assert cause["name"] == "fp32 compute"
    assert cause["fix"].startswith("the rest is fp16 already")


def test_a_cheap_op_that_splits_the_route_outranks_a_dearer_one_at_its_end(tmp_path):
    causes = findings(
        tmp_path,
        recording(
            analysed(f"{TENSOR} a = linear(x = x)", "ane", ane=0.1, bnns=5),
            analysed(f"{TENSOR} b = acos(x = a)", "bnns", 'Unsupported MIL operation "acos".', bnns=0.01),
            analysed(f"{TENSOR} c = linear(x = b)", "ane", ane=0.1, bnns=5),
            analysed(f"{TENSOR} y = tan(x = c)", "bnns", 'Unsupported MIL operation "tan".', bnns=0.3),
        ),
    )["causes"]
    assert [cause["name"] for cause in causes] == ["acos op", "tan op"]
    assert causes[0]["route_ms"] == pytest.approx([0.51 + 5 * 0.125, 0.51 + 2 * 0.125])
    assert (causes[1]["route_ms"], causes[1]["cost_share"]) == (None, pytest.approx(0.3 / 0.51))


@pytest.mark.parametrize(
    ("cpu_ms", "names"), [(0.2, ["acos op", "refused neighbour"]), (0.05, ["too small for the ANE", "acos op"])]
)
def test_a_neighbour_is_blamed_only_if_fixing_it_would_help(cpu_ms, names, tmp_path):
    text = recording(
        analysed(f"{TENSOR} a = linear(x = x)", "bnns", ane=0.01, bnns=cpu_ms),
        analysed(f"{TENSOR} b = acos(x = a)", "bnns", 'Unsupported MIL operation "acos".', bnns=0.01),
        analysed(f"{TENSOR} y = linear(x = b)", "bnns", ane=0.01, bnns=cpu_ms),
    )
    assert [cause["name"] for cause in findings(tmp_path, text)["causes"]] == names


def test_an_unknown_message_is_one_cause_whatever_its_sizes(tmp_path):
    ops = (analysed(f"{TENSOR} y = op(x = x)", "bnns", f"Something new about axis {n}.", bnns=1) for n in (3, 4))
    (cause,) = findings(tmp_path, recording(*ops))["causes"]
    assert (cause["name"], cause["op_count"], cause["source"]) == ("Something new about axis N", 2, "coreml")


def test_a_recording_without_the_ane_blames_no_op(tmp_path):
    text = mil_text.program(analysed(f"{TENSOR} y = acos(x = x)", "mps_graph", mps_graph=1, bnns=2))
    assert [cause["kind"] for cause in findings(tmp_path, text)["causes"]] == ["excluded"]


def test_normal_edge_ops_stay_out_of_the_verdict(tmp_path):
    mac = Mac(tmp_path, refused=["cast"])
    out = mac.run(PTE / "conv.pte").out
    assert "  ANE:     4 / 6 ( 66.7%)" in out
    assert "Estimated compute:  ANE 100.0%, not counting 2 normal edge ops" in out
    assert "Try:" not in out
    verdict = mac.run(PTE / "conv.pte", "--json").json["findings"]["verdict"]
    assert verdict.startswith("Core ML puts 4 of 4 ops on the ANE (100.0% of the estimated compute), not counting 2")


def test_notes_appear_only_when_they_apply(tmp_path):
    assert "column fp16[1,512,128,1] takes 32x its size, 4.06 MB more" in run(builders.narrow()).out
    report = run(builders.masked(), "--json").json
    assert "1 GB" not in json.dumps(report)
    report["graphs"][0]["size_bytes"] = 1_200_000_000
    (tmp_path / "big.json").write_text(json.dumps(report))
    assert "Over 1 GB: the Core ML model takes 1.20 GB" in run(tmp_path / "big.json").out


@pytest.mark.parametrize(
    ("items", "folded"),
    [
        ("a b c", "a > b > c"),
        ("s " + "a b " * 32 + "e", "s > (a > b) x32 > e"),
        ("a b a b c " * 3, "((a > b) x2 > c) x3"),
        ("a a a b", "(a) x3 > b"),
    ],
)
def test_repeats_fold(items, folded, tmp_path):
    steps = [{"kind": "kernel", "name": name} for name in items.split()]
    report = {"schema": 1, "graphs": [], "methods": [{"model": "m", "name": "forward", "steps": steps}]}
    (tmp_path / "saved.json").write_text(json.dumps(report))
    assert f"forward:  {folded}\n" in run(tmp_path / "saved.json").out


def test_a_classifiers_labelling_is_not_blamed_on_fp32():
    out = run(builders.classifier()).out
    assert "none of 4 ops, not counting 1 normal edge op" in out


def test_a_second_obstacle_behind_the_first_is_named(tmp_path):
    text = mil_text.program("tensor<fp32, [1, 128256]> y = linear(x = x)")
    found = findings(tmp_path, text)
    assert [cause["name"] for cause in found["causes"]] == ["fp32 compute"]
    assert found["notes"][0].startswith("Oversized axis: behind its first refusal, linear (y) has this one too")


def test_with_several_models_the_verdict_and_the_advice_name_theirs():
    found = run(builders.small_matmul(), builders.fp32(), builders.narrow(), "--json").json["findings"]
    assert found["verdict"].startswith("3 models; the summary has each. fp32.mlpackage: Static check")
    assert "refuses 2 of 2 ops" in found["verdict"]
    assert found["recommendation"][0].startswith("First, for fp32 compute in fp32.mlpackage: ")


@pytest.mark.parametrize("op", ["non_maximum_suppression", "acos"])
def test_our_guess_is_never_given_as_core_mls_reason(op, tmp_path):
    message = "No engine for this."
    text = recording(analysed(f"tensor<int32, [4]> y = {op}(x = x)", "bnns", message, bnns=1))
    found = findings(tmp_path, text)
    assert [(cause["name"], cause["source"]) for cause in found["causes"]] == [("No engine for this", "coreml")]
    assert "int32" not in found["verdict"]
