"""The reader of MIL text, on the forms that it must take."""

import pytest

import coreml_compute_plan as tool
from tests import mil_text
from tests.harness import run


def read(tmp_path, *statements, **header):
    (tmp_path / "model.mil").write_text(mil_text.program(*statements, **header))
    return tool._read_mil(tool._whole(tmp_path / "model.mil"))[0]


def test_ops_with_no_one_or_several_outputs_and_any_argument(tmp_path):
    function = read(
        tmp_path,
        'tensor<string, []> s = const()[val = tensor<string, []>("a \\"; } -> (x) = {")]',
        "tensor<fp16, [?, 2]> a, int32 b = split(axis = int32(-1), eps = fp16(0x1.5p-17), x = x)[name = s]",
        "write_state(data = a, input = cache)",
        "tensor<fp16, [4]> y = concat(pad = fp32(-inf), values = (a, tensor<fp16, [2]>([1, 2]), b))",
        inputs="state<tensor<fp16, [1, 4]>> cache, tensor<fp32, [?, 4]> x",
    )
    assert [(node.type, [output[:3] for output in node.outputs]) for node in function.nodes] == [
        ("split", [("a", "fp16", (None, 2)), ("b", "int32", ())]),
        ("write_state", []),
        ("concat", [("y", "fp16", (4,))]),
    ]
    members = [(tensor.dtype, tensor.const) for tensor in function.nodes[2].args.values()]
    assert members == [("fp32", True), ("fp16", False), ("fp16", True), ("int32", False)]
    assert [(feature.name, feature.kind) for feature in function.inputs] == [("cache", "state"), ("x", "multiArray")]


@pytest.mark.parametrize("label", ["", "block0"])
@pytest.mark.parametrize("attributes", ["", '[name = string("loop")]'])
def test_nested_blocks(label, attributes, tmp_path):
    """No public model.mil has any, so each likely spelling is tried."""
    function = read(
        tmp_path,
        f"int32 n, list<tensor<fp16, [4]>, ?> l = while_loop(loop_vars = (x, x)){attributes} {label}(int32 i) {{"
        f" bool go = less(x = i, y = int32(3)); }} -> (go) {label}(int32 i) {{ fp16 t = tanh(x = x); }} -> (t)",
        "fp16 y = relu(x = x)",
    )
    assert [node.type for node in function.nodes] == ["while_loop", "less", "tanh", "relu"]
    assert [tensor.name for tensor in function.nodes[0].outputs] == ["n", "l"]
    assert (function.nodes[1].args["x"].dtype, function.outputs) == ("int32", ["y"])


def test_flexible_shapes(tmp_path):
    attributes = (
        '[FlexibleShapeInformation = tuple<>((("DefaultShapes", {{"a", [2, 4]}, {"b", [8]}}),'
        ' ("RangeDims", {{"a", [[1, -1], [4, 4]]}}),'
        ' ("EnumeratedShapes", {{"1f", {{"b", [8]}}}, {"2e", {{"b", [9]}}}})))]'
    )
    inputs = read(tmp_path, inputs="tensor<fp16, [?, 4]> a, tensor<fp16, [?]> b", attributes=attributes).inputs
    assert [tool._signature(feature) for feature in inputs] == ["a fp16[2,4] (range [1..,4])", "b fp16[8] (or [9])"]


def test_text_and_protobuf_give_the_same_ops(tmp_path):
    (tmp_path / "model.mil").write_text(mil_text.long_mil(1000))
    ops = run(mil_text.long_package(tmp_path / "m.mlpackage", 1000), "--json").ops
    assert (len(ops), ops) == (1000, run(tmp_path / "model.mil", "--json").ops)
