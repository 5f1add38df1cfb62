"""Our forecast of a static result: what it says, what it ranks, and that it is never taken for Core ML's."""

import itertools
import random
import re

import pytest

from tests import builders, mil_text
from tests.harness import CASES, PTE, Mac, case, refusals, run, run_mil

BIG = "tensor<fp16, [1, 256, 64, 64]>"


def convs(tmp_path, *kinds, tensor=BIG, channels=256):
    """A chain of ops, in which each `conv` is 3x3."""
    weight = f"tensor<fp16, [{channels}, {channels}, 3, 3]>([1])"
    statements = []
    for number, kind in enumerate(kinds):
        arguments = f"weight = {weight}, " if kind == "conv" else ""
        statements.append(f"{tensor} t{number + 1} = {kind}({arguments}x = t{number})")
    (tmp_path / "m.mil").write_text(mil_text.program(*statements, inputs=f"{tensor} t0", result=f"t{len(kinds)}"))
    return tmp_path / "m.mil"


def test_it_stays_in_the_json_sets_no_device_and_prints_no_time(tmp_path):
    model = convs(tmp_path, "conv", "acos", "conv")
    out = run(model).out
    assert "forecast" not in out  # It differs in nothing from what can run on the ANE.
    assert not re.search(r"\bms\b", out)
    assert [(op["forecast"], op["device"]) for op in run(model, "--json").ops] == [
        ("ANE", None),
        ("CPU", None),
        ("ANE", None),
    ]


def route_price(ops, devices):
    """In switches: a start on the ANE costs a launch, a move to it a switch too, and a move or an end off it one."""
    moves = {("start", "ANE"): 1, ("CPU", "ANE"): 2, ("ANE", "CPU"): 1}
    price = sum(moves.get(move, 0) for move in itertools.pairwise(["start", *devices, "CPU"]))
    return price + sum(op["forecast_cost"][device] for op, device in zip(ops, devices, strict=True))


@pytest.mark.parametrize("seed", range(20))
def test_no_other_route_is_cheaper(seed, tmp_path):
    kinds = random.Random(seed).choices(["conv", "conv", "acos", "transpose", "add"], k=9)
    side = 24 + 2 * seed  # A conv then gains from under one switch to several.
    model = convs(tmp_path, *kinds, tensor=f"tensor<fp16, [1, 64, {side}, {side}]>", channels=64)
    ops = run(model, "--json").ops
    choices = [("ANE", "CPU") if op["ane_supported"] else ("CPU",) for op in ops]
    cheapest = min(route_price(ops, devices) for devices in itertools.product(*choices))
    assert route_price(ops, [op["forecast"] for op in ops]) == pytest.approx(cheapest, rel=1e-5)


def test_a_cheap_op_in_mid_model_outranks_a_harmless_one_at_the_start(tmp_path):
    causes = run(convs(tmp_path, "tan", "tan", "conv", "acos", "conv"), "--json").json["findings"]["causes"]
    assert [cause["name"] for cause in causes] == ["acos op", "tan op"]


def test_a_cause_that_costs_nothing_is_called_negligible():
    result = run(CASES / "exports/whisper_tiny.mlpackage", "--json")
    assert [cause["negligible"] for cause in refusals(result)] == [True]
    assert result.findings["needs_attention"] == []


def test_one_op_that_holds_a_small_model_on_the_cpu(tmp_path):
    model = convs(tmp_path, "conv", "conv", "acos", "conv", "conv", tensor="tensor<fp16, [1, 64, 32, 32]>", channels=64)
    result = run(model, "--json")
    assert {op["forecast"] for op in result.ops} == {"CPU"}
    assert (refusals(result)[0]["forecast_moved"], result.findings["close_calls"]) == (5, ["m.mil"])
    assert result.notes() == []


def test_a_model_that_is_too_small_is_told_so_and_passes_the_gates():
    result = run(builders.small_matmul(), "--static", "--min_ane", 100, "--min_ane_compute", 100, "--json")
    assert (result.status, result.attention, result.notes()) == (0, [], [])
    assert "may keep it all on the CPU, since there is too little work" in run(builders.small_matmul()).prose


@pytest.mark.parametrize("model", [builders.ranged, lambda: PTE / "enumerated_shapes.pte", builders.loop])
def test_there_is_none_where_it_would_mean_nothing(model):
    assert "forecast" not in run(model()).prose
    assert {op["forecast"] for op in run(model(), "--json").ops} == {None}


def test_a_plan_has_no_forecast(tmp_path):
    mac = Mac(tmp_path)
    assert {op["forecast"] for op in mac.run(builders.masked(), "--json").ops} == {None}
    assert "forecast" not in mac.run(builders.masked()).out


def test_one_small_partition_does_not_make_a_model_too_small():
    assert "too little work" not in run(case("seg_parts")).out


@pytest.mark.parametrize(("perm", "ratio"), [([0, 2, 1, 3], 68.8 / 87.4), ([0, 1, 3, 2], 68.8 / 2.44)])
def test_a_transpose_that_moves_the_last_axis_is_slow_on_the_cpu(perm, ratio, tmp_path):
    statement = f"{BIG} y = transpose(perm = tensor<int32, [4]>({perm}), x = x)"
    (op,) = run_mil(tmp_path, mil_text.program(statement, inputs=f"{BIG} x")).ops
    assert op["forecast_cost"]["CPU"] / op["forecast_cost"]["ANE"] == pytest.approx(ratio)


def test_fused_attention_counts_both_of_its_matrix_products(tmp_path):
    query, keys = "tensor<fp16, [1, 2, 8, 4]>", "tensor<fp16, [1, 2, 16, 4]>"
    attention = f"{query} y = scaled_dot_product_attention(query = q, key = k, value = k)"
    (op,) = run_mil(tmp_path, mil_text.program(attention, inputs=f"{query} q, {keys} k")).ops
    heads, queries, key_count, width = 2, 8, 16, 4
    assert op["flops"] == 2 * (2 * heads * queries * key_count * width)


def test_two_refusals_that_share_a_cut_are_each_worth_the_whole_cut(tmp_path):
    """Fixing only one of the two saves no switch, so each is ranked by what it saves as the last fix."""
    model = convs(tmp_path, "conv", "acos", "tan", "conv", "asin", "asin", "asin")
    assert run(model, "--json").names("causes") == ["acos op", "tan op", "asin op"]


@pytest.mark.parametrize(("other", "is_negligible"), [(["conv"] * 9, True), ([], False)])
def test_a_cause_is_negligible_only_if_it_is_so_in_every_graph(other, is_negligible, tmp_path):
    for name, kinds in {"one": ["conv"] * 9, "other": other}.items():
        (tmp_path / name).mkdir()
        convs(tmp_path / name, *kinds, "acos", tensor="tensor<fp16, [1, 1024, 64, 64]>", channels=1024)
    (cause,) = refusals(run(tmp_path, "--json"))
    assert (cause["graph_count"], cause["negligible"]) == (2, is_negligible)
