"""Models with the structure of public reports, and real architectures: each report names the real cause."""

# tests/cases/make_reports.py builds those under reports/. Those under exports/ have no weight files. The expected
# answers are model-labelled from the reports that docs/evidence.md cites; none of these models was run on a Mac.

import json

import pytest

from tests.harness import CASES, Mac, case, refusals, run


@pytest.fixture(params=["static", "plan"])
def report(request, tmp_path):
    """Each case holds without a plan, and with one that refuses just what the static check does."""

    def of(name):
        static = run(case(name), "--json")
        if request.param == "static":
            return static
        rows = [
            {"output": op["output"], "operator": op["type"], "preferred": "CPU", "weight": "-"}
            | {"supported": "CPU,ANE" if op["ane_supported"] else "CPU"}
            for op in static.ops
        ]
        return Mac(tmp_path / name, replay=rows).run(case(name), "--json")

    return of


def suspects(result):
    return {suspect["name"]: suspect for suspect in result.json["findings"]["suspects"]}


def notes(result):
    return " ".join(result.json["findings"]["notes"])


# Refusals


def test_a_large_kernel_and_a_long_input_are_found_in_their_modules(report):
    causes = {cause["name"]: cause for cause in refusals(report("wav2vec2"))}
    assert causes.keys() == {"large conv kernel", "oversized axis"}
    (conv,) = causes["large conv kernel"]["costliest"]
    assert (conv["module"], conv["in_module"]) == ("net_wav2vec2_encoder_pos_conv_embed_conv", True)
    assert conv["detail"] == "Its kernel is 128 wide. The ANE allows 15."
    assert "makes 9 convs" in causes["large conv kernel"]["fix"]
    axis = causes["oversized axis"]
    assert (axis["origin"], axis["depends_on"]) == ("input", ["x"])
    assert "160,000" in axis["costliest"][0]["detail"]


def test_a_mask_that_depends_on_no_input_becomes_a_buffer(report):
    (cause,) = refusals(report("whisper_tiny"))
    assert (cause["name"], cause["origin"], cause["op_count"]) == ("int32 tensors", "constant", 6)
    assert [op["depends_on"] for op in cause["costliest"]] == [[]] * 5
    assert "register_buffer" in cause["fix"]


def test_an_llm_has_a_wide_head_and_indices_from_its_range_shape(report):
    result = report("llm")
    head, shape = refusals(result)
    (linear,) = head["costliest"]
    assert (head["name"], linear["module"], linear["in_module"]) == ("oversized axis", None, False)
    assert "151,936" in linear["detail"]
    assert "151,936 values make 10 outputs" in head["fix"]
    assert (shape["name"], shape["depends_on"]) == ("range shape", ["mask"])
    assert "pass the position as an input" in shape["fix"]  # Padding the mask would move the write.
    assert any("indices of a slice" in op["detail"] for op in shape["costliest"])
    assert {op["ane_supported"] for op in result.ops if op["type"].startswith("slice_")} == {True}


def test_a_head_that_is_joined_again_is_refused_again(report):
    (cause,) = (cause for cause in refusals(report("llm_head_split_then_joined")) if cause["name"] == "oversized axis")
    assert cause["origin"] == "concat"
    assert "join them only in the app" in cause["fix"]


def test_per_block_weights_are_described_with_what_the_fix_costs(report):
    result = report("llm_int4_per_block")
    assert result.json["graphs"][0]["weights"][0] == "4-bit, blocks of 32"
    assert refusals(result)[0]["name"] == "per-block weights"
    assert "loses accuracy" in refusals(result)[0]["fix"]
    assert "separate outputs" in notes(result)  # The head would still be refused, and gets a head's fix.


@pytest.mark.parametrize("name", ["cache_by_index", "cache_by_mask"])
def test_a_state_write_is_not_refused(name, report):
    assert refusals(report(name)) == []


def test_a_long_waveform_is_no_vocabulary(report):
    result = report("mobius_fused_waveform.bad")
    (cause,) = refusals(result)
    assert "240,000" in cause["costliest"][0]["detail"]
    assert cause["depends_on"] == ["audio"]
    assert "front end" in cause["fix"]
    assert not {"vocabulary", "head"} & set(json.dumps(result.json["findings"]).split())


def test_shape_arithmetic_is_the_range_shapes_fault(report):
    first = refusals(report("ct2825_masked_mean.bad"))[0]
    assert first["name"] == "range shape"
    assert "EnumeratedShapes" not in first["fix"]
    assert {op["type"] for op in first["costliest"]} == {"shape", "floor_div"}
    assert "range shape" not in report("ct2825_masked_mean.fixed").out


@pytest.mark.parametrize("variant", ["bad", "bad_scaled"])
def test_a_palette_can_be_per_block(variant, report):
    result = report(f"llm_block_palette.{variant}")
    assert [cause["name"] for cause in refusals(result)] == ["per-block weights"]
    assert result.json["graphs"][0]["weights"] == ["2-bit palette, blocks of 128"]


@pytest.mark.parametrize("variant", ["bad_ios16", "bad_ios18"])
def test_indices_from_topk_are_one_cheap_finding(variant, report):
    (cause,) = refusals(report(f"rfdetr1495_topk.{variant}"))
    assert cause["origin"] == "topk"
    assert cause["flops_share"] < 0.01
    assert "Otherwise leave them" in cause["fix"]


def test_a_scatter_needs_attention_and_the_ops_that_make_its_indices_do_not(report):
    result = report("fluidaudio679_scatter_cache.bad")
    assert {"scatter_along_axis op", "int32 tensors"} & set(result.attention) == {"scatter_along_axis op"}
    assert (refusals(result)[0]["op_count"], refusals(result)[0]["depends_on"]) == (1, ["position"])


def test_each_wide_pool_gets_its_own_chain_and_a_neural_network_is_sent_to_an_ml_program():
    (cause,) = refusals(run(case("yolov5_2526_pools.bad"), "--json"))
    assert "The 9x9 pool becomes 2 pools of 5x5 (stride 1, padding 2)." in cause["fix"]
    assert "The 13x13 pool becomes 2 pools of 7x7 (stride 1, padding 3)." in cause["fix"]
    network = run(case("yolov5_2526_pools.bad_neuralnetwork"), "--json")
    assert 'convert_to="mlprogram"' in network.named("unchecked", "the layers")["detail"]


# Chips


@pytest.mark.parametrize("variant", ["bad", "bad_short"])
def test_sin_needs_an_m3(variant, report):
    result = report(f"mobius61_periodic_activation.{variant}")
    assert {op["type"]: op["needs_chip"] for op in result.ops if op["needs_chip"]} == {"sin": "M3"}
    assert any("the ANE of an M1 or M2 can't run sin" in note for note in result.notes("Older chips"))


# Suspects


@pytest.mark.parametrize(
    ("name", "suspect", "words"),
    [
        ("ct2631_state_width.bad", "state width", '"memory" is 270 wide'),
        ("llm_shifted_state.bad", "state written by concat", '"keys" is written by `concat`'),
        ("llm_multifunction_state.bad", "multifunction states", "has 1 state"),
        ("ct2450_deconv_stride.bad_fp16", "conv_transpose stride", "stride of 16"),
        ("ct1909_norm_enumerated.fixed_range", "range shape", "range [1..3,2048,2048]"),
    ],
)
def test_a_suspect_is_named_and_refuses_nothing(name, suspect, words, report):
    result = report(name)
    assert list(suspects(result)) == [suspect]
    assert words in suspects(result)[suspect]["detail"]
    assert refusals(result) == []
    assert run(case(name), "--static", "--min_ane", "100").status == 0


def test_fp32_does_not_hide_the_stride(report):
    result = report("ct2450_deconv_stride.bad")
    assert [cause["name"] for cause in refusals(result)] == ["fp32 compute"]
    assert list(suspects(result)) == ["conv_transpose stride"]


def test_state_fixes_are_in_the_users_own_tool(report):
    assert "register_buffer" in suspects(report("et19635_hybrid_states.bad"))["state width"]["fix"]
    assert "package" in suspects(report("llm_multifunction_state.bad"))["multifunction states"]["fix"]


def test_fixed_shapes_are_offered_first():
    for name in ("ct1909_norm_enumerated.bad", "ct1909_norm_enumerated.fixed_range"):
        (suspect,) = suspects(run(case(name), "--json", "--show_ops")).values()
        assert "fixed shapes" in suspect["fix"].split(",")[0]


@pytest.mark.parametrize("name", ["et11688_grouped_dilated.bad", "et11688_grouped_dilated.bad_pte"])
def test_a_pattern_with_one_report_is_no_suspect_even_after_a_crash(name, tmp_path):
    crashed = Mac(tmp_path, faults=[{"do": "abort", "stage": "plan"}]).run(case(name), "--json")
    assert (suspects(crashed), crashed.attention) == ({}, ["Core ML failed"])


def test_a_plan_on_the_ane_clears_the_suspects_until_a_prediction_fails(tmp_path):
    model = case("ct2631_state_width.bad")
    planned = Mac(tmp_path / "a").run(model, "--json", "--show_ops")
    assert (suspects(planned), notes(planned)) == ({}, "")
    words = "ANEProgramProcessRequestDirect() Failed with status=0x1d"
    failing = Mac(tmp_path / "b", faults=[{"do": "raise", "stage": "predict", "words": words}])
    assert list(suspects(failing.run(model, "--json", "--power"))) == ["state width"]


@pytest.mark.parametrize("name", ["cache_by_mask", "llm_multifunction_state.fixed", "llm"])
def test_a_stateful_model_without_a_plan_hears_of_states(name):
    assert len(run(case(name), "--json").notes("States")) == 1


@pytest.mark.parametrize(
    "model",
    [model for model in sorted(CASES.glob("reports/*.fixed*")) if not model.name.startswith("ct2825")],
    ids=lambda model: model.stem,
)
def test_a_fixed_twin_draws_no_alarm(model):
    result = run(model, "--json", "--show_ops")
    assert refusals(result) == []
    assert suspects(result).keys() == ({"range shape"} if model.stem.endswith("range") else set())
    assert {op["needs_chip"] for op in result.ops} == {None}


def test_the_maintainer_sees_what_the_model_is():
    (graph,) = run(case("llm"), "--json").json["graphs"]
    assert (graph["outputs"], graph["export_route"]) == (["var_163 fp16[1,1,151936]"], "TorchScript")
    markdown = run(case("llm_int4_per_block"), "--markdown").out
    for fact in ("4-bit, blocks of 32", "fp16[1,1,151936]", "TorchScript"):
        assert fact in markdown
