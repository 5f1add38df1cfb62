"""The limit on the size of a model's weights, and the fixes that suit each size."""

import json
import os
import shutil

import pytest

from tests import builders, mil_text
from tests.harness import CASES, PTE, Mac, case, run

GIB = 1 << 30


def with_weights(folder, size, name="onnxsim1403_size.bad_small_head"):
    model = shutil.copytree(case(name), folder / "model.mlpackage")
    os.truncate(next(model.rglob("weight.bin")), size)
    return model


@pytest.mark.parametrize(("size", "is_too_large"), [(3_300_000_000, True), (2 * GIB + 1, True), (2 * GIB, False)])
def test_weights_over_2_gib_keep_the_whole_model_off_the_ane(size, is_too_large, tmp_path):
    result = run(with_weights(tmp_path, size), "--static", "--min_ane", 1, "--min_ane_compute", 1, "--json")
    assert result.names("causes") == result.attention == ["weights too large"] * is_too_large
    assert {op["forecast"] for op in result.ops} == {"CPU" if is_too_large else "ANE"}
    assert result.gates == ["not met" if is_too_large else "met"] * 2
    assert result.notes("Large model")


def test_large_weights_lead_the_other_causes_and_are_offered_int8_and_a_split(tmp_path):
    result = run(with_weights(tmp_path, 3 * GIB, "pools1"), "--json")
    assert result.names("causes") == ["weights too large", "wide pool kernel"]
    assert "the weights are too large" in result.findings["verdict"]
    assert result.findings["causes"][0]["reasons"] == ["They take 3.22 GB."]
    for words in ("int8", "bisect_model", "if the last op holds over half of the weights"):
        assert words in result.findings["causes"][0]["fix"]


def test_weights_that_are_compressed_already_are_only_offered_a_split(tmp_path):
    fix = run(with_weights(tmp_path, 3 * GIB, "llm_block_palette.fixed"), "--json").findings["causes"][0]["fix"]
    assert "int8" not in fix
    assert "Split the model" in fix


@pytest.mark.parametrize(("settings", "causes"), [({}, []), ({"prefer": "CPU"}, ["weights too large"])])
def test_a_plan_on_the_ane_overrules_the_limit_on_weights(settings, causes, tmp_path):
    report = Mac(tmp_path, **settings).run(builders.masked(), "--json").json
    report["graphs"][0]["internal"]["weight_bytes"] = 3 * GIB  # So that the double need not copy that much.
    (tmp_path / "large.json").write_text(json.dumps(report))
    result = run(tmp_path / "large.json", "--min_ane", 1, "--json")
    assert (result.names("causes"), result.gates) == (causes, ["not met" if causes else "met"])


def test_each_stage_of_a_pipeline_has_the_limit_to_itself(tmp_path):
    pipeline = tmp_path / "pipeline.mlmodelc"
    pipeline.mkdir()
    for stage, size in enumerate((GIB + GIB // 2, 3 * GIB)):
        weights = mil_text.compiled(pipeline / f"model{stage}", mil_text.long_mil(2)) / "weights"
        weights.mkdir()
        (weights / "weight.bin").touch()
        os.truncate(weights / "weight.bin", size)
    cause = run(pipeline, "--json").named("causes", "weights too large")
    assert (cause["graph"], cause["graph_count"]) == ("pipeline.mlmodelc: stage 2", 1)
    assert "bisect_model" not in cause["fix"]


def test_a_pte_is_not_offered_bisect_model(tmp_path):
    report = run(PTE / "conv.pte", "--json").json
    report["graphs"][0]["internal"]["weight_bytes"] = 3 * GIB
    (tmp_path / "large.json").write_text(json.dumps(report))
    assert "bisect_model" not in run(tmp_path / "large.json", "--json").named("causes", "weights too large")["fix"]


def test_weights_that_halving_would_not_save_are_not_offered_two_halves(tmp_path):
    findings = run(with_weights(tmp_path, 14 * GIB), "--json").findings
    assert "Halves would still be too large" in findings["causes"][0]["fix"]
    assert "the weights are too large" in findings["verdict"]


@pytest.mark.parametrize(
    ("chip", "size", "settings", "cause"),
    [
        ("Apple M2 Pro", 1_200_000_000, {"refused": ["*"]}, "weights too large"),
        ("Apple M3", 1_200_000_000, {"prefer": "CPU"}, "weights too large"),
        ("Apple M3", 1_200_000_000, {}, None),
        ("Apple M3", 1_050_000_000, {"refused": ["*"]}, "ANE compile failure"),
        ("Apple M4", 1_200_000_000, {"refused": ["*"]}, "ANE compile failure"),
    ],
)
def test_a_large_model_gets_a_note_and_on_an_older_mac_a_cause(chip, size, settings, cause, tmp_path):
    mac = Mac(tmp_path, sysctl={"machdep.cpu.brand_string": chip}, **settings)
    small = mac.run(CASES / "reports/ct1909_norm_enumerated.fixed_static.mlpackage", "--json")
    assert small.notes("Large model") == []
    report = small.json
    report["graphs"][0]["size_bytes"] = size
    (tmp_path / "large.json").write_text(json.dumps(report))
    large = run(tmp_path / "large.json", "--json")
    assert large.names("causes") == [cause] * bool(cause)
    assert "M1, M2 or M3 Mac" in large.notes("Large model")[0]
