"""Suspects: patterns that others' reports blame, though no rule refuses them."""

import importlib

import coremltools as ct
import pytest
from coremltools.converters.mil import Builder as mb

from tests import builders
from tests.harness import Mac, case, run


def test_a_per_channel_scale_is_named_and_not_told_its_own_granularity():
    result = run(case("ct2688_channel_scale.bad"), "--markdown")
    assert "without `enable_per_channel_scale=True`" in result.visible
    assert "granularity" not in result.out
    assert "enable_per_channel_scale" not in run(case("ct2688_channel_scale.fixed"), "--json").out
    assert "enable_per_channel_scale" not in run(case("llm_block_palette.bad_scaled"), "--json").out


@pytest.mark.parametrize("is_scaled", [True, False])
@pytest.mark.parametrize("granularity", ["per_tensor", "per_grouped_channel"])
def test_a_per_channel_scale_is_a_suspect_at_any_granularity(granularity, is_scaled, tmp_path):
    # coremltools 8.2 imports its compression passes only along with PyTorch, which this test does without.
    importlib.import_module("coremltools.optimize.coreml._quantization_passes")
    optimize = ct.optimize.coreml
    model = builders.convert(lambda x: mb.linear(x=x, weight=builders.weight(64, 64)), builders.spec(1, 64))
    config = optimize.OpPalettizerConfig("uniform", 4, granularity=granularity, enable_per_channel_scale=is_scaled)
    optimize.palettize_weights(model, optimize.OptimizationConfig(config)).save(str(tmp_path / "m.mlpackage"))
    assert run(tmp_path / "m.mlpackage", "--json").names("suspects") == ["per-channel scale"] * is_scaled


@pytest.mark.parametrize("name", ["centred_norm", "final_l2", "range_states"])
def test_a_pattern_that_working_models_have_needs_no_attention(name):
    result = run(case(name), "--json")
    assert result.names("precision_risks") + result.names("suspects")
    assert result.attention == []
    assert result.findings["verdict"].startswith("By our static check, all of this model can run")


def test_enumerated_shapes_are_a_suspect_without_being_asked_for():
    assert run(case("bge_enumerated.bad"), "--json").names("suspects") == ["enumerated shapes"]
    assert run(case("bge_enumerated.fixed"), "--json").names("suspects") == []


@pytest.mark.parametrize("twin", ["bad", "fixed"])
def test_the_number_of_states_is_a_suspect_only_after_a_failure(twin, tmp_path):
    model = case(f"qwen_deep_stateful.{twin}")
    assert run(model, "--json", "--show_ops").names("suspects") == []
    mac = Mac(tmp_path, faults=[{"do": "noise", "stage": "plan", "words": "ANECCompile() FAILED"}])
    assert "fewer layers" in mac.run(model, "--json").named("suspects", "many states")["fix"]
