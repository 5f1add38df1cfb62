"""The fix for fp32 compute goes by the model's constants, and by what would overflow in fp16."""

import re
import shutil
import struct

import numpy as np
import pytest

from tests import builders, mil_text
from tests.advice.helpers import fixes
from tests.harness import Mac, case, released, run, run_mil
from tests.mil_text import TENSOR

OFFERS_THE_GPU = "compute units `ALL`"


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


# What would overflow


def test_in_fp32_the_warning_is_in_the_advice_to_convert(tmp_path):
    result = run_mil(tmp_path, mil_text.calls("fp32", "square(x = x)", "reduce_mean(x = a)"))
    assert result.names("precision_risks") == []
    assert "vector_norm" in result.named("causes", "fp32 compute")["fix"]
    assert "sum of squares" not in result.findings["verdict"]
    assert "once these ops are fp16, a sum of squares can overflow" in run(tmp_path / "model.mil").prose


def test_the_mask_of_transformers_is_named_before_it_becomes_infinite(tmp_path):
    result = run_mil(tmp_path, mil_text.calls("fp32", "mul(x = x, y = fp32(-0x1.fffffep+127))"))
    assert "-3.4e+38" in result.named("causes", "fp32 compute")["fix"]


@pytest.mark.parametrize("name", ["katago_accumulate.fixed", "photo_fp32_resize.bad"])
def test_fp32_between_casts_may_be_deliberate(name):
    fix = run(case(name), "--json").named("causes", "fp32 compute")["fix"]
    assert fix.startswith("These ops may be fp32 on purpose")
    assert "compare the outputs" in fix
    assert "FLOAT16" not in fix
    assert "exceeds fp16's limit" not in fix


@pytest.mark.parametrize(("constant", "is_blamed"), [(-1e9, True), (-1e4, False)])
def test_a_mask_value_is_blamed_only_if_it_is_too_large_for_fp16(constant, is_blamed, tmp_path):
    wide = "tensor<fp32, [1, 16, 16]>"
    text = mil_text.program(
        f"{mil_text.TENSOR} a = relu(x = x)",
        f'{wide} b = cast(x = a, dtype = string("fp32"))',
        f"{wide} y = mul(x = b, y = fp32({constant.hex()}))",
    )
    assert (
        "a constant exceeds fp16's limit" in run_mil(tmp_path, text).named("causes", "fp32 compute")["fix"]
    ) == is_blamed


def test_an_fp32_op_beside_a_stored_constant_is_first_told_of_that_constant():
    fix = run(case("norm_variance"), "--json").named("causes", "fp32 compute")["fix"]
    assert re.findall(r"batch_norm_0_\w+", fix) == ["batch_norm_0_variance_0"]
