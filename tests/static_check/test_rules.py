"""The static check: each rule at both sides of its measured limit."""

from types import SimpleNamespace

import pytest

from tests import builders, mil_text
from tests.harness import case, run, run_mil


def check(tmp_path, *statements, inputs="tensor<fp16, [1, 8, 64, 64]> x"):
    return SimpleNamespace(**run_mil(tmp_path, mil_text.program(*statements, inputs=inputs)).ops[-1])


def blob(*shape):
    return f'tensor<fp16, {list(shape)}>(BLOBFILE(path = string("@model_path/w.bin"), offset = uint64(64)))'


@pytest.mark.parametrize(
    ("inputs", "statement", "rule"),
    [
        ("tensor<fp16, [4]> x", "tensor<fp16, [4]> y = atan(x = x)", None),
        ("tensor<fp16, [4]> x", "tensor<fp16, [4]> y = acos(x = x)", "acos op"),
        ("tensor<fp32, [4]> x", "tensor<fp32, [4]> y = relu(x = x)", "fp32 compute"),
        ("tensor<fp32, [4]> x", 'tensor<fp16, [4]> y = cast(dtype = string("fp16"), x = x)', None),
        ("tensor<int32, [4]> x", "tensor<bool, [4]> y = less(x = x, y = int32(0))", "int32 tensors"),
        ("tensor<int32, [4]> a, tensor<fp16, [4]> b", "tensor<fp16, [8]> y = concat(values = (b, a))", "int32 tensors"),
        ("tensor<fp16, [4]> x", "tensor<fp16, [4]> y = reshape(shape = tensor<int32, [1]>([4]), x = x)", None),
        ("tensor<int16, [4]> i", f"tensor<fp16, [4]> y = gather(indices = i, x = {blob(9)})", "gather indices"),
        ("tensor<int16, [4]> i", f"tensor<fp16, [4]> y = gather_along_axis(indices = i, x = {blob(9)})", None),
        ("tensor<fp16, [65536]> x", "tensor<fp16, [65536]> y = relu(x = x)", None),
        ("tensor<fp16, [65537]> x", "tensor<fp16, [65537]> y = relu(x = x)", "oversized axis"),
        ("tensor<fp16, [2, 32768]> x", f"tensor<fp16, [2, 4]> y = matmul(x = x, y = {blob(32768, 4)})", None),
        ("tensor<fp16, [2, 40000]> x", f"tensor<fp16, [2, 4]> y = matmul(x = x, y = {blob(40000, 4)})", "long matmul"),
        ("tensor<fp16, [40000, 2]> x", f"tensor<fp16, [2, 4]> y = matmul(x = x, y = {blob(40000, 4)})", "long matmul"),
        ("tensor<fp16, [40000, 2]> x", f"tensor<fp16, [40000, 4]> y = matmul(x = x, y = {blob(2, 4)})", None),
    ],
)
def test_types_and_axes(inputs, statement, rule, tmp_path):
    op = check(tmp_path, statement, inputs=inputs)
    assert (op.rule, op.ane_supported, op.device) == (rule, rule is None, None)


@pytest.mark.parametrize(
    ("kernel", "stride", "refused"),
    [((16, 16), 1, False), ((1, 15), 1, False), ((31, 1), 1, False), ((32, 32), 32, False)]
    + [(kernel, 1, True) for kernel in ((17, 17), (1, 16), (32, 1))],
)
def test_conv_kernels(kernel, stride, refused, tmp_path):
    strides = f"tensor<int32, [2]> s = const()[val = tensor<int32, [2]>([{stride}, {stride}])]"
    conv = f"tensor<fp16, [1, 8, 9, 9]> y = conv(strides = s, weight = {blob(8, 8, *kernel)}, x = x)"
    op = check(tmp_path, strides, conv)
    assert (op.rule == "large conv kernel", op.flops) == (refused, 2 * 8 * 81 * 8 * kernel[0] * kernel[1])


@pytest.mark.parametrize(("kernel", "refused"), [([8, 8], False), ([9, 1], False), ([9, 9], True), ([1, 9], True)])
def test_pool_kernels(kernel, refused, tmp_path):
    op = check(tmp_path, f"tensor<fp16, [1, 8, 9, 9]> y = max_pool(kernel_sizes = tensor<int32, [2]>({kernel}), x = x)")
    assert (op.rule == "wide pool kernel") == refused


@pytest.mark.parametrize(("result_width", "rule"), [(1, None), (31, "wide pool kernel")])
def test_a_pool_as_wide_as_its_input_is_global_only_if_it_gives_one_value(result_width, rule, tmp_path):
    pool = f"tensor<fp16, [1, 8, {result_width}]> y = max_pool(kernel_sizes = tensor<int32, [1]>([31]), x = x)"
    assert check(tmp_path, pool, inputs="tensor<fp16, [1, 8, 31]> x").rule == rule


@pytest.mark.parametrize(("scale", "refused"), [((1, 1), False), ((64, 1), False), ((64, 2), True), ((32, 1), True)])
def test_weights_quantised_per_block(scale, refused, tmp_path):
    weight = (
        f"tensor<fp16, [64, 64]> w = constexpr_blockwise_shift_scale(data = {blob(64, 64)}, scale = {blob(*scale)})"
    )
    op = check(tmp_path, weight, "tensor<fp16, [1, 64]> y = linear(weight = w, x = x)")
    assert (op.rule == "per-block weights") == refused


def test_only_what_converters_put_at_the_edge_is_normal():
    ops = run(builders.tokens(), "--json").ops
    lookup = [op["type"] for op in ops].index("gather")
    assert all(op["edge"] for op in ops[: lookup + 1])
    assert [op["edge"] for op in ops if op["dtype"] == "fp16" and op["type"] in ("mul", "add")] == [False, False]
    ops = run(builders.image(), "--json").ops
    assert [(op["type"], op["edge"]) for op in ops[:4]] == [
        ("mul", True),
        ("add", True),
        ("cast", True),
        ("conv", False),
    ]


def test_an_fp32_cond_only_passes_values_on(tmp_path):
    assert check(tmp_path, "tensor<fp32, [4]> y = cond(pred = x)", inputs="bool x").ane_supported


def test_einsum_counts_as_the_matmul_that_it_is():
    ops = run(case("einsum_attention"), "--json").ops
    share = sum(op["flops"] for op in ops if op["type"] == "einsum") / sum(op["flops"] for op in ops)
    assert share == pytest.approx(0.16, abs=0.01)


def test_a_norm_that_flattens_is_told_to_reduce_over_its_own_axes():
    cause = run(case("beauty_flat_norm.bad"), "--json").named("causes", "oversized axis")
    assert "original axes" in cause["fix"]
    assert run(case("beauty_flat_norm.fixed"), "--json").names("causes") == []


def test_a_flattened_tensor_that_is_returned_is_no_norm(tmp_path):
    flat = "tensor<fp16, [80000]>"
    statements = (f"{flat} a = reshape(x = x)", f"{flat} y = relu(x = a)", "fp16 z = reduce_mean(x = y)")
    result = run_mil(tmp_path, mil_text.program(*statements, inputs="tensor<fp16, [8, 10000]> x", result="y, z"))
    assert "original axes" not in result.named("causes", "oversized axis")["fix"]


@pytest.mark.parametrize(
    ("layer", "is_heavy"),
    [
        *((name, True) for name in ("innerProduct", "convolution3d", "batchedMatmul", "uniDirectionalLSTM")),
        *((name, True) for name in ("biDirectionalLSTM", "simpleRecurrent", "inner_product", "deconvolution")),
        *((name, False) for name in ("linear_activation", "upsample_bilinear", "activation", "softmax")),
    ],
)
def test_which_ops_are_heavy(layer, is_heavy, tmp_path):
    """An op cuts the main path only between two heavy ones."""
    statements = [f"{mil_text.WIDE} t{n + 1} = {kind}(x = t{n})" for n, kind in enumerate([layer, "acos", layer])]
    (tmp_path / "m.mil").write_text(mil_text.program(*statements, inputs=f"{mil_text.WIDE} t0", result="t3"))
    assert ("interrupts the ANE once" in run(tmp_path / "m.mil").prose) == is_heavy
