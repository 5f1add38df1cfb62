"""How much each finding matters: whether it needs attention, is only possible, or is minor."""

import json

import pytest

from tests import builders, mil_text, xcode
from tests.harness import BENCHMARK, EXAMPLE, FAST_ON_THE_ANE, ROOT, Mac, case, run, run_mil
from tests.mil_text import TENSOR, WIDE, analysed, recording


def chain(folder, *kinds):
    return run(mil_text.chain(folder / "model.mil", *kinds), "--json")


def plan(folder, model, rows):
    """The report of a plan in which `rows` changes some ops, by their output's name. The rest are on the ANE."""
    replay = [row | rows.get(row["output"], {}) for row in xcode.rows(run(model, "--json").ops)]
    return Mac(folder, replay=replay).run(model, "--json")


def refused(weight):
    return {"preferred": "CPU", "supported": "CPU", "weight": weight}


# Causes


@pytest.mark.parametrize(
    ("name", "finding"),
    [
        ("yolov5_2526_pools.bad", "wide pool kernel"),
        ("photo_fp32_resize.bad", "fp32 compute"),
        ("beauty_flat_norm.bad", "oversized axis"),
        ("ct2690_logsumexp.bad", "logsumexp"),
    ],
)
def test_a_reported_fault_needs_attention_and_its_twin_does_not(name, finding):
    assert run(case(name), "--json").attention == [finding]
    assert "Fix:" in run(case(name), "--markdown").visible
    assert run(case(name.replace(".bad", ".fixed")), "--json").attention == []


@pytest.mark.parametrize(
    ("kinds", "needs_attention"),
    [
        (["conv", "acos", "conv"], True),
        (["conv", "relu", "acos", "relu", "conv"], True),
        (["acos", "conv", "conv"], False),
        (["conv", "conv", "acos"], False),
        (["conv", "acos", "tiny"], False),  # The work need not go back to the ANE for that.
        (["tiny", "acos", "conv"], False),
        (["relu", "acos"], True),  # Half of the work.
    ],
)
def test_a_light_op_matters_by_where_it_lies(kinds, needs_attention, tmp_path):
    result = chain(tmp_path, *kinds)
    assert result.names("causes") == ["acos op"]
    assert result.attention == ["acos op"] * needs_attention
    assert ("acos" in result.findings["verdict"]) == needs_attention


@pytest.mark.parametrize(("relus", "needs_attention"), [(99, True), (100, False)])
def test_a_cause_needs_attention_from_one_percent_of_the_work(relus, needs_attention, tmp_path):
    assert chain(tmp_path, *["relu"] * relus, "acos").attention == ["acos op"] * needs_attention


def test_a_mask_that_is_computed_between_heavy_ops_is_beside_the_main_path(tmp_path):
    conv = "conv(weight = tensor<fp16, [256, 256, 3, 3]>([1]), x = {})"
    text = mil_text.program(
        f"{WIDE} a = {conv.format('x')}",
        "tensor<int32, [1]> twice = mul(x = length, y = int32(2))",
        "tensor<fp16, [1]> mask = cast(x = twice)",
        f"{WIDE} b = mul(x = a, y = mask)",
        f"{WIDE} y = {conv.format('b')}",
        inputs=f"{WIDE} x, tensor<int32, [1]> length",
    )
    result = run_mil(tmp_path, text)
    assert (result.names("causes"), result.attention) == (["int32 tensors"], [])
    assert "1. Minor: Ops work on int32 (2 ops: mul, cast)." in run(tmp_path / "model.mil").prose


def test_a_refused_loop_holds_the_work_of_all_its_bodys_runs():
    result = run(case("gru_loop"), "--json")
    assert {op["flops"] for op in result.ops if op["type"] == "linear"} == {100 * 2 * 32 * 32}
    assert result.attention == ["refused loop"]
    assert "88.7% of the FLOPs" in run(case("gru_loop")).prose


def test_indices_from_topk_are_only_possible_until_a_plan_shows_them(tmp_path):
    model = case("rfdetr1495_topk.bad_ios18")
    assert run(model, "--json").attention == []
    assert "Ops work on int32" in run(model, "--markdown").visible
    assert plan(tmp_path, model, {"tile_0": refused(1e-6)}).attention == ["int32 tensors"]


@pytest.mark.parametrize(("weight", "needs_attention"), [(0.05, True), (0.001, False)])
def test_core_mls_cost_counts_for_more_than_our_flops(weight, needs_attention, tmp_path):
    result = plan(tmp_path, case("scores_argmax"), {"reduce_argmax_0": refused(weight)})
    assert result.attention == ["reduce_argmax op"] * needs_attention


@pytest.mark.parametrize(("conv_ms", "needs_attention"), [(5, True), (50, False)])
def test_core_mls_price_of_the_switches_counts_too(conv_ms, needs_attention, tmp_path):
    text = recording(
        analysed(f"{TENSOR} a = linear(x = x)", "ane", ane=conv_ms, bnns=500),
        analysed(f"{TENSOR} b = acos(x = x)", "bnns", 'Unsupported MIL operation "acos".', bnns=0.001),
        analysed(f"{TENSOR} y = linear(x = b)", "ane", ane=conv_ms, bnns=500),
    )
    assert run_mil(tmp_path, text).attention == ["acos op"] * needs_attention


def test_a_light_refusal_that_takes_the_rest_with_it_needs_attention(tmp_path):
    model = case("scores_argmax")
    rows = {op["output"]: {"preferred": "CPU"} for op in run(model, "--json").ops}
    result = plan(tmp_path, model, rows | {"reduce_argmax_0": refused(0.001)})
    assert result.attention == ["reduce_argmax op", "refused neighbour"]


def test_a_tiny_partition_is_weighed_against_its_whole_method():
    result = run(case("seg_parts"), "--json")
    assert result.named("causes", "large conv kernel")["flops_share"] == pytest.approx(0.227, abs=0.001)
    assert "(1 op; 12.0% of the FLOPs)" in run(case("seg_parts")).prose


def test_steps_outside_core_ml_need_attention_between_partitions():
    assert "steps outside Core ML" in run(EXAMPLE, "--json").attention


def test_a_report_that_a_release_saved_is_judged_by_the_order_of_its_ops():
    assert run(ROOT / "tests/reports/schema_1_0.3.0_yolov5_2526_pools.json", "--json").attention == ["wide pool kernel"]


# Possible findings


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("bge_enumerated.bad", "enumerated shapes"),
        ("ct2631_state_width.bad", '"memory" is 270 wide'),
        ("et19523_rmsnorm.bad", "sum of squares"),
        ("mobius61_periodic_activation.bad_short", "can't run sin"),
    ],
)
def test_a_possible_finding_is_named_in_the_verdict_and_has_one_visible_line(name, words):
    result = run(case(name), "--markdown")
    verdict = run(case(name), "--json").findings["verdict"]
    assert words in verdict
    assert result.visible.count(words) == 2
    assert result.out.count("Fix:") > result.visible.count("Fix:")


@pytest.mark.parametrize(
    ("settings", "flags", "needs_attention"),
    [
        ({}, [], False),
        ({"prefer": "CPU"}, [], True),
        ({"prefer": "CPU"}, ["--compute_units", "cpu_only"], False),
        ({"refused": ["conv", "read_state", "mul", "add"]}, [], True),  # A few ops on the ANE do not clear it.
        ({"faults": [{"do": "abort", "stage": "plan"}]}, [], True),
        ({}, BENCHMARK, True),  # Every setting takes the same time, as after a silent fallback.
        ({"latencies": FAST_ON_THE_ANE}, BENCHMARK, False),
    ],
)
def test_a_suspect_needs_attention_once_its_symptom_shows(settings, flags, needs_attention, tmp_path):
    result = Mac(tmp_path, **settings).run(case("ct2631_state_width.bad"), *flags, "--json")
    assert ("state width" in result.attention) == needs_attention


@pytest.mark.parametrize(("scale", "attention"), [(1, []), (0, ["wrong outputs", "sum of squares"])])
def test_a_sum_of_squares_needs_attention_once_the_outputs_differ(scale, attention, tmp_path):
    mac = Mac(tmp_path, latencies=FAST_ON_THE_ANE, outputs={"CPU_AND_NE": {"scale": scale}})
    assert mac.run(case("et19523_rmsnorm.bad"), *BENCHMARK, "--json").attention == attention


@pytest.mark.parametrize(
    ("settings", "name"), [({}, "silent fallback"), ({"faults": [{"do": "abort", "stage": "load"}]}, "Core ML failed")]
)
def test_a_failed_run_needs_attention_though_no_rule_explains_it(settings, name, tmp_path):
    assert Mac(tmp_path, **settings).run(builders.narrow(), *BENCHMARK, "--json").attention == [name]


def test_a_limit_of_older_chips_is_minor_where_it_would_not_matter(tmp_path):
    assert chain(tmp_path, "sin", "conv", "conv").findings["verdict"].endswith("on an M4's Neural Engine (ANE).")
    assert "on an M1 or M2, some ops fall back" in chain(tmp_path, "conv", "sin", "conv").findings["verdict"]


def test_a_flag_for_display_changes_nothing_that_is_found(tmp_path):
    models = [case("fluidaudio679_scatter_cache.bad"), case("et11688_grouped_dilated.bad"), builders.narrow()]
    for runner in (run, Mac(tmp_path, prefer="CPU").run):
        plain, long = (runner(*models, "--baseline", models[0], *flags, "--json") for flags in ([], ["--show_ops"]))
        assert plain.findings == long.findings


# The main path


def test_a_cut_before_a_light_head_counts(tmp_path):
    result = chain(tmp_path, *["conv"] * 15, "acos", "head")
    assert result.ops[-1]["flops"] < 0.01 * sum(op["flops"] for op in result.ops)
    assert result.attention == ["acos op"]


def between_convs(folder, *statements):
    """The statements turn the first conv's result `a` into the second one's input `b`."""
    conv = "conv(weight = tensor<fp16, [256, 256, 3, 3]>([1]), x = {})"
    statements = [f"{WIDE} a = {conv.format('x')}", *statements, f"{WIDE} y = {conv.format('b')}"]
    return run_mil(folder, mil_text.program(*statements, inputs=f"{WIDE} x, state<{WIDE}> cache"))


def test_the_main_path_leads_through_a_state(tmp_path):
    statements = [f"{WIDE} c = acos(x = a)", "write_state(data = c, input = cache)"]
    assert between_convs(tmp_path, *statements, f"{WIDE} b = read_state(input = cache)").attention == ["acos op"]


def test_the_main_path_does_not_lead_through_a_shape(tmp_path):
    statements = ["tensor<int32, [4]> size = shape(x = a)", f"{WIDE} mask = fill(shape = size)"]
    result = between_convs(tmp_path, *statements, f"{WIDE} b = mul(x = a, y = mask)")
    assert (result.names("causes"), result.attention) == (["int32 tensors"], [])


@pytest.mark.parametrize(("tiny_device", "attention"), [("ANE", ["acos op"]), ("CPU", [])])
def test_a_cut_before_a_tiny_layer_counts_if_the_plan_goes_back_to_the_ane_for_it(tiny_device, attention, tmp_path):
    text = mil_text.chain(tmp_path / "m.mil", "conv", "acos", "tiny").read_text()
    rows = {"t2": refused(1e-6), "t3": {"preferred": tiny_device, "weight": 1e-6}}
    assert plan(tmp_path, mil_text.compiled(tmp_path / "m.mlmodelc", text), rows).attention == attention


def test_the_forecast_decides_nothing(tmp_path):
    """A saved report is judged the same once its forecast is turned on its head, or taken out."""
    models = [case(name) for name in ("pools1", "scores_argmax", "seg_parts", "llama_ane", "small_lstm")]
    report = run(*models, "--json").json

    def decisions(forecast, costs):
        for op in (op for graph in report["graphs"] for op in graph["ops"]):
            op |= {"forecast": forecast, "forecast_cost": costs}
        (tmp_path / "saved.json").write_text(json.dumps(report))
        found = run(tmp_path / "saved.json", "--static", "--min_ane_compute", 95, "--json").findings
        causes = [(cause["name"], cause["negligible"], cause["fix"]) for cause in found["causes"]]
        return found["verdict"], found["needs_attention"], causes, found["gates"]

    assert decisions("CPU", {"ANE": 9, "CPU": 0}) == decisions("ANE", {"ANE": 0, "CPU": 9}) == decisions(None, {})
