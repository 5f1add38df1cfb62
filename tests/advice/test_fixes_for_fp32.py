"""A fix suits the model in hand: its constants, its inputs and outputs, and the tool that made it."""

import shutil
import struct

import numpy as np
import pytest
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import types

from tests import builders, mil_text
from tests.harness import Mac, case, released, run, run_mil
from tests.mil_text import TENSOR

OFFERS_THE_GPU = "compute units `ALL`"


def fixes(result, name):
    return [cause["fix"] for cause in result.findings["causes"] if cause["name"] == name]


def with_metadata(model, target, **metadata):
    with builders.editing(shutil.copytree(model, target / "m.mlpackage")) as spec:
        spec.description.metadata.userDefined.update(metadata)
    return target / "m.mlpackage"


# fp32 in a model that is otherwise fp16


@pytest.mark.parametrize(
    "model", [case("norms_in_fp32"), case("ultralytics24999_rtdetr.bad"), released("0.5.0_unread_constants")]
)
def test_fp32_with_no_large_constant_may_be_on_purpose_and_names_no_constant(model):
    (fix,) = fixes(run(model, "--json"), "fp32 compute")
    assert fix.startswith("These ops may be fp32 on purpose")
    assert OFFERS_THE_GPU in fix
    assert "exceeds fp16's limit" not in fix


def scaled_in_fp32(folder, values, is_stored):
    """A compiled model with two fp32 ops, of which the first has a constant with these values."""
    tensor = f"tensor<fp32, [{len(values)}]>"
    blob = 'BLOBFILE(path = string("@model_path/weights/weight.bin"), offset = uint64(64))'
    value = blob if is_stored else f"[{', '.join(float(number).hex() for number in values)}]"
    text = mil_text.program(
        f"{TENSOR} a = relu(x = x)",
        f'{tensor} scale = const()[name = string("scale"), val = {tensor}({value})]',
        "tensor<fp32, [1, 16, 16]> b = mul(x = a, y = scale)",
        "tensor<fp32, [1, 16, 16]> y = exp(x = b)",
    )
    model = mil_text.compiled(folder / "m.mlmodelc", text)
    (model / "weights").mkdir()
    header = struct.pack("<IIQQ", 0xDEADBEEF, 2, 4 * len(values), 128)
    (model / "weights/weight.bin").write_bytes(bytes(64) + header.ljust(64, b"\0") + np.float32(values).tobytes())
    return model


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize(("value", "is_named"), [(65_504, False), (65_600, True), (-1e9, True), (-3e38, False)])
def test_a_constant_is_named_only_if_we_saw_it_overflow_and_only_for_its_op(value, is_named, is_stored, tmp_path):
    causes = run(scaled_in_fp32(tmp_path, [0.5, value], is_stored), "--json").findings["causes"]
    blamed = [op["output"] for cause in causes if "65,504: scale." in cause["fix"] for op in cause["costliest"]]
    assert blamed == ["b"] * is_named


@pytest.mark.parametrize(("count", "is_named"), [(2**18, True), (2**18 + 1, False)])
def test_a_constant_of_over_a_mebibyte_is_not_read(count, is_named, tmp_path):
    result = run(scaled_in_fp32(tmp_path, [1e6] * count, is_stored=True), "--json")
    assert any("65,504: scale." in fix for fix in fixes(result, "fp32 compute")) == is_named


def test_the_constants_of_a_zipped_model_are_read_on_a_mac_too(tmp_path):
    archive = shutil.make_archive(tmp_path / "m", "zip", case("norm_variance"))
    (fix,) = fixes(Mac(tmp_path, refused=["batch_norm"]).run(archive, "--json"), "fp32 compute")
    assert "batch_norm_0_variance_0" in fix


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (builders.fp32, "fp32 compute"),
        (lambda: builders.int4("per_block"), "per-block weights"),
        (lambda: case("long_lstm"), "lstm op"),
    ],
)
def test_the_gpu_is_offered_where_the_ane_costs_accuracy_or_is_out_of_reach(model, cause):
    (fix,) = fixes(run(model(), "--json"), cause)
    assert OFFERS_THE_GPU in fix


# Precision risks, and computed weights


def test_a_sum_of_squares_gets_no_rewrite_in_its_one_line():
    model = case("gemma4_vision.bad_norm_only")
    prose = run(model).prose
    assert "First compare the outputs with fp32's" in prose
    assert "vector_norm" not in prose
    for words in ("GroupNorm", "TensorFlow", "tiny"):
        assert words in run(model, "--show_ops").prose


@pytest.mark.parametrize(("twin", "risks"), [("bad", ["masked row"]), ("bad_fp32_fill", ["masked row"]), ("fixed", [])])
def test_an_infinite_fill_under_a_padding_mask_is_a_possible_risk(twin, risks):
    result = run(case(f"cactus734_mask.{twin}"), "--json")
    assert result.names("precision_risks") == risks
    assert "masked row" not in result.attention


MASK = "tensor<bool, [1, 16, 16]>"
CAUSAL = "tensor<bool, [16, 16]>([true])"


@pytest.mark.parametrize(
    ("mask", "is_risk"),
    [
        ("cast(x = padding)", True),
        (f"logical_or(x = padding, y = {CAUSAL})", True),
        (f"logical_not(x = {CAUSAL})", False),
        (f"gather(x = {CAUSAL}, indices = padding)", False),  # The rows of a causal mask, at a position.
        ("less(x = scores, y = fp16(0x1p+0))", False),
    ],
)
@pytest.mark.parametrize("is_added", [False, True])
def test_a_fill_is_a_risk_only_under_a_mask_from_an_input(mask, is_risk, is_added, tmp_path):
    other = "fp16(0x0p+0)" if is_added else "scores"
    text = mil_text.program(
        f"{TENSOR} scores = matmul(x = x, y = x)",
        f"{MASK} mask = {mask}",
        f"{TENSOR} filled = select(a = fp16(-inf), b = {other}, cond = mask)",
        f"{TENSOR} masked = " + ("add(x = scores, y = filled)" if is_added else "identity(x = filled)"),
        f"{TENSOR} y = softmax(x = masked)",
        inputs=f"{TENSOR} x, {TENSOR} padding",
    )
    assert run_mil(tmp_path, text).names("precision_risks") == ["masked row"] * is_risk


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


# Inputs and outputs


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


def test_an_output_that_is_too_long_only_in_its_last_cast_is_to_be_fp16():
    (note,) = run(case("head_fp32_out"), "--json").notes("Older chips")
    assert "Ask for an fp16 output" in note
    assert run(case("head_fp16_out"), "--json").notes("Older chips") == []


# The model's origin


@builders.model()
def loop_over_a_list(sigmoids, tanhs):
    """A recurrent layer as TensorFlow writes one: a loop that reads one list and writes another."""

    def body(x):
        steps = mb.list_scatter(ls=mb.make_list(init_length=4, elem_shape=(1, 8)), indices=[0, 1, 2, 3], value=x)

        def step(count, results):
            value = mb.linear(x=mb.list_read(ls=steps, index=count), weight=builders.weight(8, 8, dtype=np.float32))
            for gate in [mb.sigmoid] * sigmoids + [mb.tanh] * tanhs:
                value = gate(x=value)
            return mb.add(x=count, y=1), mb.list_write(ls=results, index=count, value=value)

        start = (0, mb.make_list(init_length=4, elem_shape=(1, 8)))
        _, results = mb.while_loop(_cond=lambda count, results: mb.less(x=count, y=4), _body=step, loop_vars=start)
        return mb.list_gather(ls=results, indices=[0, 1, 2, 3])

    return builders.convert(body, builders.spec(4, 1, 8, dtype=types.fp32))


@pytest.mark.parametrize(("gates", "samples"), [((3, 2), ["lstm"]), ((2, 1), ["gru"]), ((1, 0), [])])
def test_a_loop_is_sent_to_the_sample_of_its_own_cell(gates, samples):
    (fix,) = fixes(run(loop_over_a_list(*gates), "--json"), "refused loop")
    assert [name for name in ("lstm", "gru") if f'"{name}"' in fix] == samples


def test_the_list_ops_of_a_tensorflow_loop_belong_to_the_loop(tmp_path):
    source = {"com.github.apple.coremltools.source": "tensorflow==2.15.1"}
    model = with_metadata(loop_over_a_list(3, 2), tmp_path, **source)
    result = run(model, "--json")
    assert {op["rule"] for op in result.ops if op["type"] == "list_gather"} == {"fp32 compute"}
    assert result.names("causes") == ["refused loop"]
    assert "unroll=True" in result.named("causes", "refused loop")["fix"]
    assert "op_selector" not in run(model, "--show_ops").out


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


@pytest.mark.parametrize(("table", "has_lookup"), [("table", True), ("model_embed_tokens", False)])
def test_a_tied_weight_does_not_put_the_output_layer_in_the_embedding(table, has_lookup, tmp_path):
    weight = "tensor<fp16, [70000, 16]>"
    lookup = f"gather(x = {table}_weight, indices = x)" if has_lookup else "relu(x = x)"
    text = mil_text.program(
        f"{weight} {table}_weight = const()[val = {weight}([1])]",
        f"{TENSOR} a = {lookup}",
        f"tensor<fp16, [1, 16, 70000]> y = linear(x = a, weight = {table}_weight)",
    )
    assert run_mil(tmp_path, text).ops[-1]["module"] is None
    assert f"linear that shares the tied weight of {table} (op 2 of 2)" in run(tmp_path / "model.mil").prose
