"""Following a refused tensor back to its origin and its module, and the fix that the origin calls for."""

import pytest

from tests import builders, mil_text
from tests.harness import case, refusals, run, run_mil
from tests.mil_text import TENSOR
from tests.static_check.helpers import check


@pytest.mark.parametrize(
    ("tensor", "source", "words"),
    [
        ("tensor<fp16, [1024, 4]>", "x", "triangular matrix"),
        ("tensor<fp16, [48000, 4]>", "x", "in the app"),
        ("tensor<int32, [16, 4]>", "x", "pass in the mask or the table rows"),
        ("tensor<fp16, [16, 4]>", "tensor<fp16, [16, 4]>([1])", "register_buffer"),
    ],
)
def test_a_cumsum_gets_the_fix_for_its_type_length_and_origin(tensor, source, words, tmp_path):
    (cause,) = refusals(check(tmp_path, f"{tensor} x", f"{tensor} y = cumsum(axis = int32(-2), x = {source})"))
    assert words in cause["fix"]


def test_ops_of_one_origin_are_one_finding_and_of_two_are_two(tmp_path):
    result = check(
        tmp_path,
        "tensor<int32, [4]> pos, tensor<fp16, [4]> x",
        "tensor<int32, [4]> a = mul(x = pos, y = int32(2))",
        "tensor<bool, [4]> b = less(x = a, y = int32(2))",
        "tensor<int32, [1]> c = reduce_argmax(x = x)",
        "tensor<int32, [4]> y = sub(x = c, y = a)",
    )
    found = {cause["name"]: (cause["origin"], cause["op_count"]) for cause in refusals(result)}
    assert found == {"int32 tensors": ("input", 2), "reduce_argmax op": ("reduce_argmax", 2)}
    assert [op["depends_on"] for op in result.ops] == [["pos"], ["pos"], ["x"], ["pos", "x"]]


def test_int32_ops_go_with_a_refused_op_only_if_it_made_their_integers(tmp_path):
    ids = "tensor<int32, [4]>"
    statements = [f"{ids} b = argsort(x = x)", f"{ids} c = add(x = b)", f"{ids} d = mul(x = ids)"]
    statements += [f"{ids} y = cumsum(x = d)"]
    causes = refusals(check(tmp_path, f"{ids} ids, tensor<fp16, [4]> x", *statements, result="c, y"))
    counts = {cause["name"]: cause["op_count"] for cause in causes}
    assert counts == {"argsort op": 2, "int32 tensors": 1, "cumsum op": 1}


def test_a_module_is_named_only_as_far_as_the_next_op_with_weights():
    result = run(case("seg"), "--json")
    modules = {cause["costliest"][0]["type"]: cause["costliest"][0]["module"] for cause in refusals(result)}
    assert modules == {"conv": None, "max_pool": None, "reduce_argmax": "head"}
    assert "max_pool (op 7 of 19), whose output is aten_max_pool2d_default_1_cast_fp16 fp16[1,64,128,128]" in (
        run(case("seg")).prose
    )
    assert "2 pools of 5x5" in result.named("causes", "wide pool kernel")["fix"]


def test_a_bias_that_two_layers_share_names_neither(tmp_path):
    bias = "tensor<fp16, [16]> first_bias = const()[val = tensor<fp16, [16]>([0])]"
    layers = [f"{TENSOR} {name} = linear(bias = first_bias, x = {x})" for name, x in (("a", "x"), ("b", "a"))]
    assert check(tmp_path, f"{TENSOR} x", bias, *layers, f"{TENSOR} y = acos(x = b)").ops[-1]["module"] is None


def test_random_numbers_are_not_called_constant(tmp_path):
    (cause,) = refusals(check(tmp_path, f"{TENSOR} x", f"{TENSOR} y = random_normal(shape = tensor<int32, [1]>([4]))"))
    assert "buffer" not in cause["fix"]


def test_a_loops_counters_are_the_loops_fault():
    (cause,) = refusals(run(builders.loop(), "--json"))
    assert cause["origin"] == "while_loop"
    assert "Unroll" in cause["fix"]


def test_slice_indices_refuse_nothing_inside_a_model_but_an_index_used_as_data_does(tmp_path):
    inputs = f"tensor<int32, [3]> pos, {TENSOR} x"
    begin = "tensor<int32, [3]> begin = add(x = pos, y = int32(1))"
    cut = f"{TENSOR} y = slice_by_size(begin = begin, x = x)"
    assert refusals(check(tmp_path, inputs, begin, cut)) == []
    assert refusals(check(tmp_path, inputs, begin, cut, result="y, begin"))[0]["op_count"] == 1
    assert refusals(check(tmp_path, inputs, cut.replace("= begin", "= pos")))[0]["op_count"] == 1
    assert refusals(check(tmp_path, inputs, begin, cut.replace("slice_by_size", "slice_update")))[0]["op_count"] == 2


@pytest.mark.parametrize(("op", "supported"), [("reshape", True), ("expand_dims", True), ("add", True), ("pad", False)])
def test_some_ops_take_any_axis(op, supported, tmp_path):
    tensor = "tensor<fp16, [1, 480000]>"
    (found,) = check(tmp_path, f"{tensor} x", f"{tensor} y = {op}(x = x)").ops
    assert (found["ane_supported"], found["needs_chip"]) == (supported, None)


@pytest.mark.parametrize(
    ("weight", "module"),
    [
        ("net_encoder_3_conv_bias_to_fp16", "net_encoder_3_conv"),
        ("p_m_lm_head_weight_to_fp16", "m_lm_head"),
        ("weight_19_to_fp16", None),
        ("linear_14_bias_0_to_fp16", None),
        ("const_102", None),
        ("var_2_weight_to_fp16", None),
    ],
)
def test_a_module_is_read_from_a_weights_name_through_its_compression(weight, module, tmp_path):
    ops = check(
        tmp_path,
        f"{TENSOR} x",
        f"tensor<int8, [16, 16]> {weight} = const()[val = tensor<int8, [16, 16]>([1])]",
        f"tensor<fp16, [16, 16]> w = constexpr_blockwise_shift_scale(data = {weight}, scale = fp16(1))",
        f"{TENSOR} a = linear(weight = w, x = x)",
        f"{TENSOR} b = relu(x = a)",
        f"{TENSOR} y = acos(x = b)",
    ).ops
    assert [(op["module"], op["in_module"]) for op in ops] == [(None, False), (None, False), (module, False)]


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
