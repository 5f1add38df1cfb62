"""Precision risks: the patterns that may overflow or give NaN in fp16, and the safe forms that draw no warning."""

import pytest

from tests import mil_text
from tests.harness import Mac, case, run, run_mil
from tests.mil_text import TENSOR

RISKS = {"et19523_rmsnorm": "sum of squares", "ct2690_logsumexp": "logsumexp", "et16057_sdpa": "fused attention mask"}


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
    assert run_mil(tmp_path, mil_text.calls("fp16", *calls)).names("precision_risks") == risks


def test_a_conversion_that_brings_a_risk_is_not_only_called_fixed(tmp_path):
    for dtype in ("fp32", "fp16"):
        (tmp_path / dtype).write_text(mil_text.calls(dtype, "square(x = x)", "reduce_mean(x = a)"))
    out = run(tmp_path / "fp16", "--baseline", tmp_path / "fp32").prose
    for words in ("Fixed: fp32 compute", "New warnings: sum of squares", "compare the outputs"):
        assert words in out


def test_a_risk_is_numbered_as_the_plan_lists_its_op(tmp_path):
    result = Mac(tmp_path, placed=["const"]).run(case("et19523_rmsnorm.bad"), "--json")
    types = [op["type"] for op in result.ops]
    assert "const" in types[: types.index("reduce_mean")]
    place = f"(op {types.index('reduce_mean') + 1} of {len(types)})"
    assert place in result.named("precision_risks", "sum of squares")["detail"]


# Bounded inputs


@pytest.mark.parametrize(
    ("guards", "is_risk"),
    [
        ([f"minimum(x = x, y = fp16({(10.390625).hex()}))"], False),
        ([f"minimum(x = fp16({(10.390625).hex()}), y = x)"], False),
        ([f"minimum(x = x, y = fp16({(11.0).hex()}))"], True),
        (["minimum(x = x, y = x)"], True),
        (["clip(alpha = fp16(-0x1p+5), beta = fp16(0x1p+3), x = x)"], False),
        (["clip(alpha = fp16(0x0p+0), beta = fp16(0x1p+4), x = x)"], True),
        (["minimum(x = x, y = fp16(0x1p+3))", "maximum(x = t0, y = fp16(-0x1p+3))"], False),
        (["minimum(x = x, y = fp16(0x1p+3))", "maximum(x = t0, y = x)"], True),
        (["maximum(x = x, y = fp16(0x1p+3))"], True),
        (["tanh(x = x)"], False),
        (["log(x = x)"], True),
    ],
)
def test_a_softplus_whose_input_is_bounded_is_safe(guards, is_risk, tmp_path):
    statements = [f"{TENSOR} t{number} = {guard}" for number, guard in enumerate(guards)]
    text = mil_text.program(*statements, f"{TENSOR} y = softplus(x = t{len(guards) - 1})")
    assert run_mil(tmp_path, text).names("precision_risks") == ["softplus"] * is_risk


def test_katagos_form_of_softplus_draws_nothing():
    assert run(case("bounded_softplus"), "--json").names("precision_risks") == []


# Masks


def test_fused_attention_may_ignore_a_constant_mask_too():
    assert run(case("openelm_causal_mask.bad"), "--json").attention == ["fused attention mask"]
    assert run(case("openelm_causal_mask.fixed"), "--json").attention == []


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


# What a risk is told


def test_eager_attention_is_told_to_make_its_fill_finite():
    fix = run(case("bert_sdpa"), "--json").named("precision_risks", "fused attention mask")["fix"]
    assert "make its fill finite" in fix
    assert "The outputs stay the same" not in fix
    assert run(case("bert_eager"), "--json").attention == ["infinite mask"]


def test_an_infinite_mask_names_its_constant_and_warns_of_a_test_on_one_device():
    prose = run(case("mask_infinite")).prose
    assert "It multiplies by mul_0_y_0, which is -inf" in prose
    assert "on one device only" in prose


def test_a_sum_of_squares_gets_no_rewrite_in_its_one_line():
    model = case("gemma4_vision.bad_norm_only")
    prose = run(model).prose
    assert "First compare the outputs with fp32's" in prose
    assert "vector_norm" not in prose
    for words in ("GroupNorm", "TensorFlow", "tiny"):
        assert words in run(model, "--show_ops").prose
