"""Rules and fixes that fit the model in hand. The cases in tests/cases/advice are model-labelled."""

import importlib
import json
import os
import re
import shutil

import coremltools as ct
import pytest
from coremltools.converters.mil import Builder as mb

from tests import builders, mil_text
from tests.harness import BENCHMARK, CASES, PTE, Mac, case, refusals, run, run_mil
from tests.mil_text import TENSOR, WIDE, analysed, recording

CONV = "conv(weight = tensor<fp16, [256, 256, 3, 3]>([1]), x = {})"
GIB = 1 << 30


def placed(folder, call, position, tensor=WIDE):
    """The report of one op that comes before two convs, between them or after them. Its input is {} in `call`."""
    calls = [(WIDE, CONV), (WIDE, CONV)]
    calls.insert(["before", "between", "after"].index(position), (tensor, call))
    statements = [f"{kind} t{n + 1} = {text.replace('{}', f't{n}')}" for n, (kind, text) in enumerate(calls)]
    return run_mil(folder, mil_text.program(*statements, inputs=f"{WIDE} t0, tensor<int32, [1]> at", result="t3"))


def only_fix(result):
    (cause,) = refusals(result)
    return cause["fix"]


def with_weights(folder, size, name="onnxsim1403_size.bad_small_head"):
    model = shutil.copytree(case(name), folder / "model.mlpackage")
    os.truncate(next(model.rglob("weight.bin")), size)
    return model


# Weights over 2 GiB


@pytest.mark.parametrize(("size", "is_too_large"), [(3_300_000_000, True), (2 * GIB + 1, True), (2 * GIB, False)])
def test_weights_over_2_gib_keep_the_whole_model_off_the_ane(size, is_too_large, tmp_path):
    result = run(with_weights(tmp_path, size), "--static", "--min_ane", 1, "--min_ane_compute", 1, "--json")
    assert result.names("causes") == result.attention == ["weights too large"] * is_too_large
    assert {op["forecast"] for op in result.ops} == {"CPU" if is_too_large else "ANE"}
    assert result.gates == ["not met" if is_too_large else "met"] * 2
    assert result.notes("Large model")


def test_large_weights_lead_the_other_causes_and_are_offered_int8_and_a_split(tmp_path):
    result = run(with_weights(tmp_path, 3 * GIB, "pools1"), "--json")
    assert result.names("causes") == ["weights too large", "wide pool kernel"]
    assert "the weights are too large" in result.findings["verdict"]
    assert result.findings["causes"][0]["reasons"] == ["They take 3.22 GB."]
    for words in ("int8", "bisect_model", "if the last op holds over half of the weights"):
        assert words in result.findings["causes"][0]["fix"]


def test_weights_that_are_compressed_already_are_only_offered_a_split(tmp_path):
    fix = run(with_weights(tmp_path, 3 * GIB, "llm_block_palette.fixed"), "--json").findings["causes"][0]["fix"]
    assert "int8" not in fix
    assert "Split the model" in fix


@pytest.mark.parametrize(("settings", "causes"), [({}, []), ({"prefer": "CPU"}, ["weights too large"])])
def test_a_plan_on_the_ane_overrules_the_limit_on_weights(settings, causes, tmp_path):
    report = Mac(tmp_path, **settings).run(builders.masked(), "--json").json
    report["graphs"][0]["internal"]["weight_bytes"] = 3 * GIB  # So that the double need not copy that much.
    (tmp_path / "large.json").write_text(json.dumps(report))
    result = run(tmp_path / "large.json", "--min_ane", 1, "--json")
    assert (result.names("causes"), result.gates) == (causes, ["not met" if causes else "met"])


def test_each_stage_of_a_pipeline_has_the_limit_to_itself(tmp_path):
    pipeline = tmp_path / "pipeline.mlmodelc"
    pipeline.mkdir()
    for stage, size in enumerate((GIB + GIB // 2, 3 * GIB)):
        weights = mil_text.compiled(pipeline / f"model{stage}", mil_text.long_mil(2)) / "weights"
        weights.mkdir()
        (weights / "weight.bin").touch()
        os.truncate(weights / "weight.bin", size)
    cause = run(pipeline, "--json").named("causes", "weights too large")
    assert (cause["graph"], cause["graph_count"]) == ("pipeline.mlmodelc: stage 2", 1)
    assert "bisect_model" not in cause["fix"]


# Other rules


def test_fused_attention_may_ignore_a_constant_mask_too():
    assert run(case("openelm_causal_mask.bad"), "--json").attention == ["fused attention mask"]
    assert run(case("openelm_causal_mask.fixed"), "--json").attention == []


def test_a_per_channel_scale_is_named_and_not_told_its_own_granularity():
    result = run(case("ct2688_channel_scale.bad"), "--markdown")
    assert "without `enable_per_channel_scale=True`" in result.visible
    assert "granularity" not in result.out
    assert "enable_per_channel_scale" not in run(case("ct2688_channel_scale.fixed"), "--json").out
    assert "enable_per_channel_scale" not in run(case("llm_block_palette.bad_scaled"), "--json").out


@pytest.mark.parametrize("is_scaled", [True, False])
@pytest.mark.parametrize("granularity", ["per_tensor", "per_grouped_channel"])
def test_a_per_channel_scale_is_a_suspect_at_any_granularity(granularity, is_scaled, tmp_path):
    # coremltools 8.2 imports its compression passes only along with PyTorch, which this test does without.
    importlib.import_module("coremltools.optimize.coreml._quantization_passes")
    optimize = ct.optimize.coreml
    model = builders.convert(lambda x: mb.linear(x=x, weight=builders.weight(64, 64)), builders.spec(1, 64))
    config = optimize.OpPalettizerConfig("uniform", 4, granularity=granularity, enable_per_channel_scale=is_scaled)
    optimize.palettize_weights(model, optimize.OptimizationConfig(config)).save(str(tmp_path / "m.mlpackage"))
    assert run(tmp_path / "m.mlpackage", "--json").names("suspects") == ["per-channel scale"] * is_scaled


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


def test_on_older_chips_a_linear_is_limited_in_its_input_alone():
    (note,) = run(case("wide_input_linear"), "--json").notes("Older chips")
    assert "Split this layer's input" in note
    assert "add the results" in note
    assert "outputs of at most" not in note
    assert run(case("wide_output_linear"), "--json").notes() == []


def test_a_refused_op_type_is_counted_apart_from_the_ops_that_go_with_it():
    assert "reduce_argmax (1 op and 5 supporting ops" in run(case("one_argmax"), "--show_ops").prose


@pytest.mark.parametrize("name", ["centred_norm", "final_l2", "range_states"])
def test_a_pattern_that_working_models_have_needs_no_attention(name):
    result = run(case(name), "--json")
    assert result.names("precision_risks") + result.names("suspects")
    assert result.attention == []
    assert result.findings["verdict"].startswith("By our static check, all of this model can run")


# Advice that is possible for the model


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
    prose = run(case("rne1459_full_logits.fixed"), "--show_ops").prose
    assert "Gain:" not in prose
    assert "would save" not in prose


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


def test_eager_attention_is_told_to_make_its_fill_finite():
    fix = run(case("bert_sdpa"), "--json").named("precision_risks", "fused attention mask")["fix"]
    assert "make its fill finite" in fix
    assert "The outputs stay the same" not in fix
    assert run(case("bert_eager"), "--json").attention == ["infinite mask"]


def test_a_small_lstm_is_left_on_the_cpu_with_or_without_a_plan(tmp_path):
    for runner in (run, Mac(tmp_path, refused=["lstm"], prefer="CPU").run):
        prose = runner(case("small_lstm"), "--show_ops").prose
        assert "Leave it on the CPU" in prose
        assert "Unroll" not in prose


def test_an_lstm_on_the_main_path_is_unrolled_and_told_what_the_sample_covers(tmp_path):
    fix = only_fix(placed(tmp_path, "lstm(x = {})", "between"))
    assert "Unroll the cell" in fix
    assert "one layer in one direction" in fix
    assert "one layer in one direction" in only_fix(run(case("gru_loop"), "--json"))


def test_no_report_says_both_to_leave_a_model_on_the_cpu_and_to_rewrite_it():
    rewritten = []
    for model in sorted(CASES.glob("[ar]*/*.mlpackage")):
        result = run(model, "--json")
        fixes = [cause["fix"] for cause in refusals(result)]
        if any(fix and "Leave it on the CPU" not in fix for fix in fixes):
            assert "Leave it on the CPU" not in result.out, model.name
            rewritten.append(model.stem)
    assert "yolov5_2526_pools.bad" in rewritten


# Settings that the model has already


def test_a_pte_is_not_told_to_export_with_its_own_compute_units(tmp_path):
    result = Mac(tmp_path).run(PTE / "conv.pte", *BENCHMARK, "--json")
    assert result.findings["comparisons"][0]["recommendation"] == "Use ALL, as the .pte already does."


@pytest.mark.parametrize("setting", ["precision", "compute units"])
def test_a_cause_is_not_told_a_setting_of_its_own_export(setting, tmp_path):
    report = Mac(tmp_path, prefer="GPU").run(PTE / "conv.pte", "--compute_units", "all", "--json").json
    (graph,) = report["graphs"]
    if setting == "precision":
        for op in graph["ops"]:
            op |= {"dtype": "fp32", "ane_supported": False, "rule": "fp32 compute"}
    else:
        graph["app_compute_units"] = "cpu_and_ne"
    (tmp_path / "saved.json").write_text(json.dumps(report))
    assert "generate_compile_specs" not in run(tmp_path / "saved.json", "--json").findings["causes"][0]["fix"]


def test_a_model_with_fixed_inputs_is_not_told_to_fix_them(tmp_path):
    text = recording(analysed(f"{TENSOR} y = novel(x = x)", "bnns", "Found non-constant tensor shape", bnns=1))
    assert "depend on the model's values" in only_fix(run_mil(tmp_path, text))


def test_a_pte_is_not_offered_bisect_model(tmp_path):
    report = run(PTE / "conv.pte", "--json").json
    report["graphs"][0]["internal"]["weight_bytes"] = 3 * GIB
    (tmp_path / "large.json").write_text(json.dumps(report))
    assert "bisect_model" not in run(tmp_path / "large.json", "--json").named("causes", "weights too large")["fix"]


def test_weights_that_halving_would_not_save_are_not_offered_two_halves(tmp_path):
    findings = run(with_weights(tmp_path, 14 * GIB), "--json").findings
    assert "Halves would still be too large" in findings["causes"][0]["fix"]
    assert "the weights are too large" in findings["verdict"]


def test_a_large_lstm_is_not_called_too_little_work(tmp_path):
    steps, weight = "tensor<fp16, [16, 1024, 512]>", "tensor<fp16, [2048, 512]>([1])"
    lstm = f"{steps} y = lstm(weight_hh = {weight}, weight_ih = {weight}, x = x)"
    result = run_mil(tmp_path, mil_text.program(lstm, inputs=f"{steps} x"))
    assert result.named("causes", "lstm op")["fix"].startswith("Unroll")
    assert "too little work" not in result.out


# Fixes that name the real thing


def test_an_fp32_op_beside_a_stored_constant_is_first_told_of_that_constant():
    fix = run(case("norm_variance"), "--json").named("causes", "fp32 compute")["fix"]
    assert re.findall(r"batch_norm_0_\w+", fix) == ["batch_norm_0_variance_0"]


def test_an_infinite_mask_names_its_constant_and_warns_of_a_test_on_one_device():
    prose = run(case("mask_infinite")).prose
    assert "It multiplies by mul_0_y_0, which is -inf" in prose
    assert "on one device only" in prose


def test_chunks_are_counted_from_the_longest_axis():
    fix = run(case("two_long_axes"), "--json").named("causes", "oversized axis")["fix"]
    assert re.findall(r"at least (\d+) chunks", fix) == ["21"]


def test_a_matmul_whose_input_is_too_long_for_older_chips_has_its_input_split():
    (note,) = run(case("arcface_normalize.bad"), "--json").notes("Older chips")
    assert "Split this layer's input" in note
    assert "embedding" not in note


@pytest.mark.parametrize(
    ("name", "cause", "is_unrolled"),
    [("long_lstm", "lstm op", False), ("gru_loop", "refused loop", True), ("gru_range", "refused loop", False)],
)
def test_only_a_known_and_modest_number_of_steps_is_unrolled(name, cause, is_unrolled):
    fix = run(case(name), "--json").named("causes", cause)["fix"]
    assert ("Unroll the cell" in fix, fix.startswith("Leave this layer")) == (is_unrolled, not is_unrolled)


@pytest.mark.parametrize("name", ["gru_fixed", "loop_counter_first", "loop_counter_second"])
def test_a_refused_loop_is_called_a_loop_and_its_runs_are_counted(name):
    result = run(case(name), "--json")
    assert result.attention == result.names("causes") == ["refused loop"]
    (loop,) = result.named("causes", "refused loop")["costliest"]
    assert (loop["type"], loop["extent"]) == ("while_loop", 100)


def test_a_compiled_model_with_a_stray_manifest_is_read():
    result = run(case("stray_manifest"), "--json")
    assert (result.status, result.json["models"][0]["format"], bool(result.ops)) == (0, "mlmodelc", True)


# On the ANE, but slow


def test_whole_caches_that_go_in_and_out_are_a_possible_finding():
    assert "1. Possible: 268 MB go in and 268 MB come out at each prediction" in run(case("whole_caches")).prose


@pytest.mark.parametrize(
    ("inputs", "is_told"),
    [
        ("tensor<fp32, [2000, 2000]> x", True),
        ("tensor<fp16, [2000, 2000]> x", False),
        ("state<tensor<fp16, [9000, 9000]>> x", False),
    ],
)
def test_inputs_and_outputs_are_large_from_16_mb_without_states(inputs, is_told, tmp_path):
    result = run_mil(tmp_path, mil_text.program("tensor<fp16, [1]> y = reduce_max(x = x)", inputs=inputs))
    assert bool(result.notes("Large inputs and outputs")) == is_told


@pytest.mark.parametrize(("twin", "count"), [("bad", 1), ("fixed", 0)])
def test_small_palette_groups_are_a_possible_finding_that_a_plan_does_not_clear(twin, count, tmp_path):
    for runner in (run, Mac(tmp_path).run):
        result = runner(case(f"bioclip_grouped_palette.{twin}"), "--json")
        assert (len(result.notes("Small palette groups")), result.attention) == (count, [])


@pytest.mark.parametrize(
    ("twin", "ane_ms", "settings", "is_told"),
    [
        ("bad", 8, {}, True),
        ("bad", 6, {}, True),
        ("bad", 3, {}, False),  # It beats the GPU.
        ("bad", 14, {}, False),  # It runs like the CPU, so the ANE may not be in use.
        ("bad", 13, {"prefer": "CPU"}, False),
        ("bad", None, {}, False),
        ("fixed", 8, {}, False),
    ],
)
def test_the_layout_of_attention_is_told_only_after_a_measurement(twin, ane_ms, settings, is_told, tmp_path):
    mac = Mac(
        tmp_path, latencies={"ALL": [6], "CPU_AND_NE": [ane_ms], "CPU_AND_GPU": [6], "CPU_ONLY": [14]}, **settings
    )
    result = mac.run(case(f"whisper1716_layout.{twin}"), *(BENCHMARK if ane_ms else []), "--json")
    assert bool(result.notes("The layout of attention")) == is_told


@pytest.mark.parametrize(
    ("refused", "ane_ms", "is_told"), [(["band_part"], 9, True), (["band_part"], 2, False), ([], 9, False)]
)
def test_a_recommendation_of_another_device_says_that_fixing_a_cause_may_change_it(refused, ane_ms, is_told, tmp_path):
    mac = Mac(
        tmp_path, refused=refused, latencies={"ALL": [9], "CPU_AND_NE": [ane_ms], "CPU_AND_GPU": [4], "CPU_ONLY": [14]}
    )
    assert ("may change that" in mac.run(builders.masked(), *BENCHMARK).prose) == is_told
