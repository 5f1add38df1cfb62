"""The static check: each rule at both sides of its measured limit, and the API names in the fixes."""

import inspect
import re
from types import SimpleNamespace

import coremltools as ct
import pytest

from tests import builders, mil_text
from tests.harness import SCRIPT, run, run_mil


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


@pytest.mark.parametrize(
    ("kernel", "refused"), [([8, 8], False), ([9, 1], False), ([64, 64], False), ([9, 9], True), ([1, 9], True)]
)
def test_pool_kernels(kernel, refused, tmp_path):
    op = check(tmp_path, f"tensor<fp16, [1, 8, 9, 9]> y = max_pool(kernel_sizes = tensor<int32, [2]>({kernel}), x = x)")
    assert (op.rule == "wide pool kernel") == refused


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


def test_the_coremltools_names_in_the_fixes_exist():
    text = SCRIPT.read_text(encoding="utf-8")
    names = set(re.findall(r"(?<![\w.])ct((?:\.\w+)+)(?:\((?:\.\.\., )?(\w+)=)?", text))
    assert len(names) >= 8
    for name, keyword in names:
        found = ct
        for part in name.split(".")[1:]:
            found = getattr(found, part)
        assert not keyword or keyword in inspect.signature(found).parameters
