"""Notes for a model that runs on the ANE but may be slow there."""

import shutil

import pytest

from tests import builders, mil_text
from tests.harness import BENCHMARK, Mac, case, run, run_mil
from tests.mil_text import TENSOR

# Large inputs and outputs


def test_whole_caches_that_go_in_and_out_are_a_possible_finding():
    assert "1. Possible: 268 MB go in and 268 MB come out at each prediction" in run(case("whole_caches")).prose


@pytest.mark.parametrize(
    ("inputs", "is_told"),
    [
        ("tensor<fp32, [2000, 2000]> x", True),
        ("tensor<fp16, [2000, 2000]> x", False),
        ("state<tensor<fp16, [9000, 9000]>> x", False),
    ],
)
def test_inputs_and_outputs_are_large_from_16_mb_without_states(inputs, is_told, tmp_path):
    result = run_mil(tmp_path, mil_text.program("tensor<fp16, [1]> y = reduce_max(x = x)", inputs=inputs))
    assert bool(result.notes("Large inputs and outputs")) == is_told


@pytest.mark.parametrize(
    ("is_image", "size", "fix"), [(True, "16.8", "smaller images"), (False, "50.3", "ct.ImageType")]
)
def test_an_image_counts_at_its_own_size_and_gets_no_advice_on_fp16_or_caches(is_image, size, fix, tmp_path):
    """The sample returns its picture as an fp32 array."""
    model = shutil.copytree(case("image_output"), tmp_path / "m.mlpackage")
    if is_image:
        with builders.editing(model) as spec:
            spec.description.output[0].type.CopyFrom(spec.description.input[0].type)
    (note,) = run(model, "--json").notes("Large inputs")
    assert f"16.8 MB go in and {size} MB come out" in note
    assert (fix in note, "fp16" in note, "cache" in note) == (True, False, False)


def test_a_cache_is_spoken_of_only_if_the_model_has_one():
    for name, has_cache in {"whole_caches": True, "large_output": False}.items():
        (note,) = run(case(name), "--json").notes("Large inputs")
        assert ("cache" in note) == has_cache


# Weights and layout


KERNEL = "tensor<fp16, [16, 16, 3]>"


@pytest.mark.parametrize(
    ("first", "second", "is_computed"),
    [
        (f"pow(x = {KERNEL}([1]), y = fp16(0x1p+1))", "identity(x = a)", True),
        (f"transpose(x = {KERNEL}([1]))", "mul(x = a, y = a)", True),
        ("cast(x = tensor<fp32, [16, 16, 3]>([1]))", "transpose(x = a)", False),
        ("cast(x = tensor<int8, [16, 16, 3]>([1]))", "mul(x = a, y = tensor<fp16, [16, 1, 1]>([1]))", False),
        ("dequantize(input = tensor<int8, [16, 16, 3]>([1]), scale = fp16(0x1p+1))", "identity(x = a)", False),
    ],
)
def test_weights_count_as_computed_unless_they_are_only_decompressed(first, second, is_computed, tmp_path):
    text = mil_text.program(f"{KERNEL} a = {first}", f"{KERNEL} b = {second}", f"{TENSOR} y = conv(x = x, weight = b)")
    assert bool(run_mil(tmp_path, text).notes("A layer's weights are computed")) == is_computed


@pytest.mark.parametrize(("twin", "count"), [("bad", 1), ("fixed", 0)])
def test_small_palette_groups_are_a_possible_finding_that_a_plan_does_not_clear(twin, count, tmp_path):
    for runner in (run, Mac(tmp_path).run):
        result = runner(case(f"bioclip_grouped_palette.{twin}"), "--json")
        assert (len(result.notes("Small palette groups")), result.attention) == (count, [])


@pytest.mark.parametrize(
    ("twin", "ane_ms", "settings", "is_told"),
    [
        ("bad", 8, {}, True),
        ("bad", 6, {}, True),
        ("bad", 3, {}, False),  # It beats the GPU.
        ("bad", 14, {}, False),  # It runs like the CPU, so the ANE may not be in use.
        ("bad", 13, {"prefer": "CPU"}, False),
        ("bad", None, {}, False),
        ("fixed", 8, {}, False),
    ],
)
def test_the_layout_of_attention_is_told_only_after_a_measurement(twin, ane_ms, settings, is_told, tmp_path):
    mac = Mac(
        tmp_path, latencies={"ALL": [6], "CPU_AND_NE": [ane_ms], "CPU_AND_GPU": [6], "CPU_ONLY": [14]}, **settings
    )
    result = mac.run(case(f"whisper1716_layout.{twin}"), *(BENCHMARK if ane_ms else []), "--json")
    assert bool(result.notes("The layout of attention")) == is_told
