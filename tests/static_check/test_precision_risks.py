"""Precision risks, and advice that could change a model's outputs."""

import pytest

from tests import mil_text
from tests.harness import Mac, case, run, run_mil

RISKS = {"et19523_rmsnorm": "sum of squares", "ct2690_logsumexp": "logsumexp", "et16057_sdpa": "fused attention mask"}


def statements(dtype, *calls):
    """A program of one op for each call. Their results are a, b, c and so on."""
    tensor = f"tensor<{dtype}, [1, 16, 16]>"
    lines = [f"{tensor} {name} = {call}" for name, call in zip("abcdef", calls, strict=False)]
    return mil_text.program(*lines, inputs=f"{tensor} x, {tensor} z", result="abcdef"[len(calls) - 1])


@pytest.mark.parametrize(("name", "risk"), RISKS.items())
def test_a_reported_pattern_is_a_risk_and_its_fixed_twin_has_none(name, risk):
    assert run(case(f"{name}.bad"), "--json").names("precision_risks") == [risk]
    assert run(case(f"{name}.fixed"), "--json").names("precision_risks") == []


def test_logsumexp_gets_the_threshold_for_its_own_size():
    assert "7.6" in run(case("ct2690_logsumexp.bad"), "--json").named("precision_risks", "logsumexp")["detail"]


def test_subtracting_the_maximum_does_not_save_a_logsumexp_of_too_many_values(tmp_path):
    long, single = "tensor<fp16, [1, 400, 400]>", "tensor<fp16, [1, 1, 1]>"
    lines = [
        f"{single} a = reduce_max(x = x)",
        f"{long} b = sub(x = x, y = a)",
        f"{single} y = reduce_log_sum_exp(x = b)",
    ]
    assert run_mil(tmp_path, mil_text.program(*lines, inputs=f"{long} x")).names("precision_risks") == ["logsumexp"]


def test_a_plan_on_the_ane_clears_no_risk_and_a_risk_fails_no_gate(tmp_path):
    result = Mac(tmp_path).run(case("et19523_rmsnorm.bad"), "--min_ane", 100, "--json")
    assert (result.status, result.names("precision_risks")) == (0, ["sum of squares"])


@pytest.mark.parametrize(
    ("calls", "risks"),
    [
        (["square(x = x)", "reduce_mean(x = a)"], ["sum of squares"]),
        (["mul(x = x, y = x)", "reduce_sum(x = a)"], ["sum of squares"]),
        (["pow(x = x, y = fp16(0x1p+1))", "reduce_mean(x = a)"], ["sum of squares"]),
        (["square(x = x)", "add(x = a, y = fp16(0x1p-10))", "reduce_mean(x = b)"], ["sum of squares"]),
        (["square(x = x)", "mul(x = a, y = fp16(0x1p-9))", "reduce_sum(x = b)"], ["sum of squares"]),
        (["reduce_sum_square(x = x)"], ["sum of squares"]),
        (["softplus(x = x)"], ["softplus"]),
        (["mul(x = x, y = fp16(-inf))"], ["infinite mask"]),
        (["mul(x = x, y = fp16(-0x1.388p+13))"], []),
        (["select(a = fp16(-inf), b = x, cond = z)"], []),
        (["mul(x = x, y = z)", "reduce_sum(x = a)"], []),
        (["pow(x = x, y = fp16(0x1p-1))", "reduce_mean(x = a)"], []),
        (["tanh(x = x)", "square(x = a)", "reduce_mean(x = b)"], []),
        (["log(x = x)", "reduce_mean(x = a)", "sub(x = a, y = b)", "square(x = c)", "reduce_mean(x = d)"], []),
        (["log(x = x)", "sub(x = a, y = z)", "square(x = b)", "reduce_mean(x = c)"], ["sum of squares"]),
        (["abs(x = x)", "reduce_max(x = a)", "real_div(x = x, y = b)", "square(x = c)", "reduce_mean(x = d)"], []),
        (["reduce_max(x = x)", "real_div(x = x, y = a)", "square(x = b)", "reduce_mean(x = c)"], ["sum of squares"]),
        (["reduce_max(x = x)", "sub(x = x, y = a)", "reduce_log_sum_exp(x = b)"], []),
        (["reduce_max(x = z)", "sub(x = x, y = a)", "reduce_log_sum_exp(x = b)"], ["logsumexp"]),
        (["scaled_dot_product_attention(query = x, key = x, value = x)"], []),
    ],
)
def test_what_is_a_risk(calls, risks, tmp_path):
    assert run_mil(tmp_path, statements("fp16", *calls)).names("precision_risks") == risks


def test_in_fp32_the_warning_is_in_the_advice_to_convert(tmp_path):
    result = run_mil(tmp_path, statements("fp32", "square(x = x)", "reduce_mean(x = a)"))
    assert result.names("precision_risks") == []
    assert "vector_norm" in result.named("causes", "fp32 compute")["fix"]
    assert "sum of squares" not in result.findings["verdict"]
    assert "once these ops are fp16, a sum of squares can overflow" in run(tmp_path / "model.mil").prose


def test_the_mask_of_transformers_is_named_before_it_becomes_infinite(tmp_path):
    result = run_mil(tmp_path, statements("fp32", "mul(x = x, y = fp32(-0x1.fffffep+127))"))
    assert "-3.4e+38" in result.named("causes", "fp32 compute")["fix"]


def test_a_conversion_that_brings_a_risk_is_not_only_called_fixed(tmp_path):
    for dtype in ("fp32", "fp16"):
        (tmp_path / dtype).write_text(statements(dtype, "square(x = x)", "reduce_mean(x = a)"))
    out = run(tmp_path / "fp16", "--baseline", tmp_path / "fp32").prose
    for words in ("Fixed: fp32 compute", "New warnings: sum of squares", "compare the outputs"):
        assert words in out


@pytest.mark.parametrize("name", ["katago_accumulate.fixed", "photo_fp32_resize.bad"])
def test_fp32_between_casts_may_be_deliberate(name):
    fix = run(case(name), "--json").named("causes", "fp32 compute")["fix"]
    assert "on purpose" in fix
    assert "compare the outputs" in fix
    assert "FLOAT16" not in fix
    assert "-1e9" not in fix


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


def test_a_risk_is_numbered_as_the_plan_lists_its_op(tmp_path):
    result = Mac(tmp_path, placed=["const"]).run(case("et19523_rmsnorm.bad"), "--json")
    types = [op["type"] for op in result.ops]
    assert "const" in types[: types.index("reduce_mean")]
    place = f"(op {types.index('reduce_mean') + 1} of {len(types)})"
    assert place in result.named("precision_risks", "sum of squares")["detail"]
