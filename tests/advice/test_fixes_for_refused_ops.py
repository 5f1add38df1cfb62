"""A refused op's fix is possible where that op lies. The cases in tests/cases/advice are model-labelled."""

import re

import pytest

from tests import mil_text
from tests.advice.helpers import only_fix, placed
from tests.harness import case, refusals, run, run_mil
from tests.mil_text import TENSOR, analysed, recording


@pytest.mark.parametrize(
    ("position", "words"), [("before", "pass"), ("between", "split it in two"), ("after", "Only the outputs")]
)
@pytest.mark.parametrize("op", ["cumsum", "one_hot", "range_1d", "crop_resize", "resample", "sin"])
def test_only_an_op_at_either_end_is_moved_into_the_app(op, position, words, tmp_path):
    result = placed(tmp_path, f"{op}(axis = int32(9), x = {{}})", position)
    (advice,) = [cause["fix"] for cause in refusals(result)] + result.notes("Older chips")
    assert words in advice
    assert ("in the app" in advice) == (position != "between")


@pytest.mark.parametrize("message", ['Unsupported MIL operation "novel".', "Slice has an invalid negative step"])
def test_an_op_that_core_ml_refused_between_layers_is_not_moved_into_the_app(message, tmp_path):
    text = recording(
        analysed(f"{TENSOR} a = linear(x = x)", "ane", ane=0.1, bnns=5),
        analysed(f"{TENSOR} b = novel(x = a)", "bnns", message, bnns=0.01),
        analysed(f"{TENSOR} y = linear(x = b)", "ane", ane=0.1, bnns=5),
    )
    assert "in the app" not in only_fix(run_mil(tmp_path, text))


def test_the_reported_ops_between_layers_are_not_moved_into_the_app():
    (resample,) = run(case("ct1875_resample.bad"), "--json").notes("Older chips")
    cumsum = run(case("hift_fp32.bad"), "--json").named("causes", "cumsum op")["fix"]
    for advice in (resample, cumsum):
        assert "split it in two there" in advice


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("one_argmax", "pass its result in"),
        ("scores_argmax", "Return the scores"),
        ("scores_argmax_inside", "split it in two"),
        ("rne1459_full_logits.fixed", "Keep it in the model"),
    ],
)
def test_only_a_few_scores_at_the_end_are_returned(name, words):
    assert words in only_fix(run(case(name), "--json"))


def test_no_figure_is_promised_for_a_large_argmax():
    model = case("rne1459_full_logits.fixed")
    (cause,) = refusals(run(model, "--json"))
    assert (cause["negligible"], cause["route_ms"], cause["loss_ms"]) == (True, None, None)
    assert re.findall(r"^ {5}(\w+): ", run(model, "--show_ops").out, re.MULTILINE) == ["Where", "Why", "Fix"]


@pytest.mark.parametrize(
    ("mode", "indices", "words"),
    [
        ("update", "at", "blend with a mask"),
        ("update", "tensor<int32, [1]>([3])", "blend with a mask"),
        ("add", "at", "conv_transpose"),
        ("max", "at", "split it in two"),
    ],
)
def test_only_a_scatter_that_overwrites_becomes_a_blend(mode, indices, words, tmp_path):
    call = f'scatter(data = {{}}, indices = {indices}, mode = string("{mode}"))'
    assert words in only_fix(placed(tmp_path, call, "between"))


def test_an_overlap_add_becomes_a_conv_transpose():
    fix = run(case("hift_fp32.bad"), "--json").named("causes", "scatter op")["fix"]
    assert "conv_transpose" in fix
    assert "mask" not in fix


def test_a_scatter_with_computed_constant_indices_is_not_stored_as_a_buffer(tmp_path):
    text = mil_text.program(
        "tensor<int32, [1]> at = add(x = int32(1), y = int32(2))",
        f'{TENSOR} y = scatter(data = x, indices = at, mode = string("update"))',
    )
    assert "register_buffer" not in run_mil(tmp_path, text).named("causes", "scatter op")["fix"]


def test_indices_made_from_activations_are_not_left_to_the_app(tmp_path):
    ints = "tensor<int32, [1, 16, 16]>"
    text = mil_text.program(
        f"{ints} a = cast(x = x)",
        f"{ints} b = add(x = a, y = at)",
        f"{ints} y = mul(x = b)",
        inputs=f"{TENSOR} x, {ints} at",
    )
    assert "in the app" not in only_fix(run_mil(tmp_path, text))


def test_a_wide_layer_inside_a_model_is_no_head(tmp_path):
    long = "tensor<fp16, [1, 70000]>"
    text = mil_text.program(f"{long} a = linear(x = x)", f"{long} b = relu(x = a)", f"{TENSOR} y = linear(x = b)")
    assert "add the results" in only_fix(run_mil(tmp_path, text))


def test_chunks_are_counted_from_the_longest_axis():
    fix = run(case("two_long_axes"), "--json").named("causes", "oversized axis")["fix"]
    assert re.findall(r"at least (\d+) chunks", fix) == ["21"]
