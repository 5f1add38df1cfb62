"""The reader of MIL text, on the forms that it must take."""

import pytest

from tests import mil_text
from tests.harness import run, run_mil


def read(tmp_path, *statements, **header):
    return run_mil(tmp_path, mil_text.program(*statements, **header)).json["graphs"][0]


def test_ops_with_no_one_or_several_outputs_and_any_argument(tmp_path):
    graph = read(
        tmp_path,
        'tensor<string, []> s = const()[val = tensor<string, []>("a \\"; } -> (x) = {")]',
        "tensor<fp16, [?, 2]> a, int32 b = split(axis = int32(-1), eps = fp16(0x1.5p-17), x = x)[name = s]",
        "write_state(data = a, input = cache)",
        "tensor<fp16, [4]> z = concat(pad = fp32(-inf), values = (a, tensor<int32, [2]>([1, 2])))",
        "tensor<fp16, [4]> y = concat(pad = fp32(-inf), values = (a, tensor<fp16, [2]>([1, 2]), b))",
        inputs="state<tensor<fp16, [1, 4]>> cache, tensor<fp32, [?, 4]> x",
    )
    assert [(op["type"], op["output"], op["dtype"], op["shape"]) for op in graph["ops"]] == [
        ("split", "a", "fp16", [None, 2]),
        ("write_state", None, None, None),
        ("concat", "z", "fp16", [4]),
        ("concat", "y", "fp16", [4]),
    ]
    # A literal is a constant, whatever its type. The split's second output is not.
    assert [op["rule"] for op in graph["ops"][2:]] == [None, "int32 tensors"]
    assert [(given["name"], given["kind"]) for given in graph["inputs"]] == [("cache", "state"), ("x", "multiArray")]


@pytest.mark.parametrize("label", ["", "block0"])
@pytest.mark.parametrize("attributes", ["", '[name = string("loop")]'])
def test_nested_blocks(label, attributes, tmp_path):
    """No public model.mil has any, so each likely spelling is tried."""
    ops = read(
        tmp_path,
        f"int32 n, list<tensor<fp16, [4]>, ?> l = while_loop(loop_vars = (x, x)){attributes} {label}(int32 i) {{"
        f" bool go = less(x = i, y = int32(3)); }} -> (go) {label}(int32 i) {{ fp16 t = tanh(x = x); }} -> (t)",
        "fp16 r = relu(x = x)",
        "fp32 y = cast(x = r)",
    )["ops"]
    assert [op["type"] for op in ops] == ["while_loop", "less", "tanh", "relu", "cast"]
    assert ops[0]["output"] == "n"
    assert ops[1]["rule"] == "int32 tensors"  # The block's own input was declared.
    assert ops[4]["edge"]  # The function's output is y, not that of a block.


def test_flexible_shapes(tmp_path):
    attributes = (
        '[FlexibleShapeInformation = tuple<>((("DefaultShapes", {{"a", [2, 4]}, {"b", [8]}}),'
        ' ("RangeDims", {{"a", [[1, -1], [4, 4]]}}),'
        ' ("EnumeratedShapes", {{"1f", {{"b", [8]}}}, {"2e", {{"b", [9]}}}})))]'
    )
    read(tmp_path, inputs="tensor<fp16, [?, 4]> a, tensor<fp16, [?]> b", attributes=attributes)
    assert "`a fp16[2,4] (range [1..,4])`, `b fp16[8] (or [9])`" in run(tmp_path / "model.mil", "--markdown").out


def test_text_and_protobuf_give_the_same_ops(tmp_path):
    (tmp_path / "model.mil").write_text(mil_text.long_mil(1000))
    ops = run(mil_text.long_package(tmp_path / "m.mlpackage", 1000), "--json").ops
    assert len(ops) == 1000
    assert ops == run(tmp_path / "model.mil", "--json").ops
