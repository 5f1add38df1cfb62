"""Which cause a refusal gets, its price, and the order of the causes."""

import re

import pytest

from tests import builders, mil_text
from tests.harness import Mac, run, run_mil
from tests.mil_text import TENSOR, analysed, recording


def findings(tmp_path, text):
    return run_mil(tmp_path, text).json["findings"]


@pytest.mark.parametrize(
    ("model", "settings", "cause", "fix"),
    [
        (builders.fp32, {"refused": ["*"]}, "fp32 compute", "compute_precision=ct.precision.FLOAT16"),
        (builders.lstm, {"refused": ["lstm"]}, "lstm op", "Leave it on the CPU"),
        (builders.ranged, {"refused": ["*"]}, "range shape", "ct.EnumeratedShapes"),
        (builders.ranged, {"prefer": "CPU"}, "range shape", "ct.EnumeratedShapes"),
        (builders.vocabulary_head, {"refused": ["linear"]}, "oversized axis", "separate outputs"),
        (lambda: builders.int4("per_block"), {"refused": ["linear"]}, "per-block weights", 'granularity="per_channel"'),
        (builders.small_matmul, {"prefer": "CPU"}, "too small for the ANE", "a larger batch"),
    ],
)
def test_a_public_complaint_gets_its_cause_and_fix(model, settings, cause, fix, tmp_path):
    mac = Mac(tmp_path, **settings)
    first = mac.run(model(), "--json").findings["causes"][0]
    assert (first["name"], first["source"]) == (cause, "likely")
    assert fix in first["fix"]
    if model is not builders.small_matmul:  # Only Core ML can say what it does not choose.
        static = run(model(), "--json").findings
        (found,) = static["causes"] + static["suspects"]
        assert found["name"] == cause
        assert fix in found["fix"]


def test_per_channel_weights_are_not_blamed():
    assert run(builders.int4("per_channel"), "--json").names("causes") == []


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


def test_normal_ops_are_no_cause_but_the_headlines_share_is_the_tables(tmp_path):
    text = recording(
        analysed(f"{TENSOR} a = cast(x = x)", "bnns", "Invalid input tensor format: fp32", bnns=9),
        analysed(f"{TENSOR} y = relu(x = a)", "ane", ane=1, bnns=2),
    )
    result = run_mil(tmp_path, text)
    assert result.names("causes") == []
    assert re.findall(r"\d+ of \d+ ops?|[\d.]+%", result.findings["verdict"]) == ["1 of 2 ops", "10.0%"]
    assert "which is normal" in result.findings["verdict"]


def test_a_classifiers_labelling_is_not_blamed_on_fp32():
    causes = run(builders.classifier(), "--json").findings["causes"]
    assert [(cause["kind"], cause["op_count"]) for cause in causes] == [("normal", 1)]


def test_a_second_obstacle_behind_the_first_is_named(tmp_path):
    text = mil_text.program("tensor<fp32, [1, 128256]> y = linear(x = x)")
    found = findings(tmp_path, text)
    assert [cause["name"] for cause in found["causes"]] == ["fp32 compute"]
    assert "128,256 values make 8 outputs" in found["notes"][0]


def test_with_several_models_the_verdict_and_the_advice_name_theirs():
    found = run(builders.small_matmul(), builders.fp32(), builders.narrow(), "--json").json["findings"]
    assert re.findall(r"\w+\.mlpackage", found["verdict"]) == ["fp32.mlpackage"]
    assert found["recommendation"][0].startswith("For fp32 compute in fp32.mlpackage: ")


@pytest.mark.parametrize("op", ["non_maximum_suppression", "acos"])
def test_our_guess_is_never_given_as_core_mls_reason(op, tmp_path):
    message = "No engine for this."
    text = recording(analysed(f"tensor<int32, [4]> y = {op}(x = x)", "bnns", message, bnns=1))
    found = findings(tmp_path, text)
    assert [(cause["name"], cause["source"]) for cause in found["causes"]] == [("No engine for this", "coreml")]
    assert "int32" not in found["verdict"]
