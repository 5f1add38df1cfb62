"""A gate is met, not met or can't judge, and nothing that is out of sight makes it met."""

import json
import shutil

import pytest
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import types

from tests import builders, mil_text, xcode
from tests.harness import ANE_FAILURE, BENCHMARK, CASES, EXAMPLE, PTE, Mac, case, released, run


def folder(path, **models):
    path.mkdir()
    for name, model in models.items():
        shutil.copytree(model, path / f"{name}.mlpackage")
    return path


def against(baseline, model):
    return run(model, "--baseline", baseline, "--no_regression", "--json")


def test_a_cause_that_gains_ops_and_switches_is_a_regression():
    worse = against(case("pools1"), case("pools2"))
    better = against(case("pools2"), case("pools1"))
    assert (worse.status, worse.gates) == (3, ["not met"])
    assert (better.status, better.gates) == (0, ["met"])


def test_heavy_ops_outside_core_ml_leave_a_share_gate_unable_to_judge():
    result = run(case("linears_outside"), "--static", "--min_ane_compute", 95, "--json")
    assert (result.status, result.gates) == (1, ["can't judge"])
    assert "linear" in result.named("unchecked", "ops outside Core ML")["detail"]


def test_another_backend_is_unchecked_and_light_steps_block_nothing():
    assert run(PTE / "coreml_and_xnnpack.pte", "--static", "--min_ane_compute", 1).status == 1
    result = run(EXAMPLE, "--static", "--min_ane_compute", 1, "--json")
    assert (result.status, result.names("unchecked")) == (0, [])


def test_a_gate_that_fails_on_what_is_known_stays_exit_3():
    result = run(case("linears_outside"), "--static", "--min_ane", 100, "--min_ane_compute", 95, "--json")
    assert (result.status, result.gates) == (3, ["not met", "can't judge"])


@pytest.mark.parametrize("form", [[], ["--markdown"]])
@pytest.mark.parametrize(
    ("model", "minimum", "outcome"),
    [("pools1", 50, "met"), ("long_fixed", 95, "not met"), ("linears_outside", 95, "can't judge")],
)
def test_a_gates_result_stands_in_the_report_itself(model, minimum, outcome, form):
    out = run(case(model), "--static", "--min_ane_compute", minimum, *form).out
    assert f"--min_ane_compute {minimum}: {outcome}." in out


@pytest.mark.parametrize("gate", ["--min_ane", "--min_ane_compute", "--no_regression"])
def test_a_failure_that_core_ml_printed_meets_no_gate(gate, tmp_path):
    Mac(tmp_path / "before").run(builders.masked(), "--save", tmp_path / "before.json")
    flags = [gate, "--baseline", tmp_path / "before.json"] if gate == "--no_regression" else [gate, 50]
    result = Mac(tmp_path / "after", faults=[ANE_FAILURE]).run(builders.masked(), *flags, "--json")
    assert {op["device"] for op in result.ops} == {"ANE"}
    assert (result.status, result.gates) == (3, ["not met"])


@pytest.mark.parametrize(("prefer", "status"), [("CPU", 1), ("ANE", 0)])
def test_a_share_that_fell_on_another_chip_cannot_be_judged(prefer, status, tmp_path):
    Mac(tmp_path / "before").run(builders.masked(), "--save", tmp_path / "before.json")
    other = Mac(tmp_path / "after", prefer=prefer, sysctl={"machdep.cpu.brand_string": "Apple M4 Pro"})
    assert other.run(builders.masked(), "--baseline", tmp_path / "before.json", "--no_regression").status == status


@pytest.mark.parametrize("is_saved", [False, True])
def test_each_model_of_a_folder_is_judged_against_its_earlier_self(is_saved, tmp_path):
    wide, narrow = (CASES / f"reports/yolov5_2526_pools.{twin}.mlpackage" for twin in ("bad", "fixed"))
    before = folder(tmp_path / "before", first=wide, second=narrow)
    after = folder(tmp_path / "after", first=narrow, second=wide)  # The totals stay the same.
    if is_saved:
        run(before, "--save", tmp_path / "before.json")
        before = tmp_path / "before.json"
    result = against(before, after)
    assert (result.status, result.findings["changes"]["fixed"]) == (3, [])
    assert result.findings["gates"][0]["detail"].startswith("second.mlpackage")


def test_models_that_came_or_went_are_named_and_fix_nothing(tmp_path):
    before = folder(tmp_path / "before", kept=builders.narrow(), dropped=builders.masked())
    after = folder(tmp_path / "after", kept=builders.narrow(), added=builders.small_matmul())
    changes = against(before, after).findings["changes"]
    assert (changes["came"], changes["went"], changes["fixed"]) == (["added.mlpackage"], ["dropped.mlpackage"], [])


def test_a_flag_for_display_changes_no_comparison():
    model = CASES / "reports/fluidaudio679_scatter_cache.bad.mlpackage"
    plain, long = (run(model, "--baseline", model, *flags, "--json").findings for flags in ([], ["--show_ops"]))
    assert plain["changes"] == long["changes"]
    assert "rank 5" not in json.dumps(long["changes"])


def test_a_heavy_op_that_a_plan_gives_no_device_is_named_and_not_called_fixed(tmp_path):
    model = CASES / "exports/wav2vec2.mlpackage"
    rows = xcode.rows(run(model, "--json").ops)
    for row in rows:
        if row["operator"] == "ios18.conv":
            row |= {"preferred": "-", "weight": "-"}
    flags = ["--plan", xcode.write(tmp_path, rows), "--baseline", model, "--min_ane_compute", 95]
    result = run(model, *flags, "--json")
    assert "conv" in result.named("unchecked", "ops with no device")["detail"]
    assert (result.gates, result.findings["changes"]["fixed"]) == (["not met"], [])


def test_a_part_that_a_recorded_plan_does_not_cover_is_unchecked(tmp_path):
    second = run(EXAMPLE, "--json").json["graphs"][1]["ops"]
    result = run(EXAMPLE, "--plan", xcode.write(tmp_path, xcode.rows(second)), "--min_ane", 1, "--json")
    assert (result.status, result.names("unchecked")) == (1, ["parts without a plan"])


def test_a_gate_does_not_pass_a_folder_with_a_model_that_could_not_be_read(tmp_path):
    (tmp_path / "good.mil").write_text(mil_text.program(f"{mil_text.TENSOR} y = relu(x = x)"))
    (tmp_path / "empty.mlpackage").mkdir()
    result = run(tmp_path / "good.mil", tmp_path / "empty.mlpackage", "--static", "--min_ane", 1, "--json")
    assert (result.status, result.names("unchecked")) == (1, ["empty.mlpackage"])
    assert "empty.mlpackage" in result.findings["gates"][0]["detail"]


def test_a_large_kernel_is_not_fixed_by_a_stride_for_which_we_have_no_rule(tmp_path):
    for stride in (1, 2):
        arguments = f"strides = tensor<int32, [1]>([{stride}]), weight = tensor<fp16, [16, 16, 31]>([0]), x = x"
        (tmp_path / str(stride)).write_text(mil_text.program(f"{mil_text.TENSOR} y = conv({arguments})"))
    result = against(tmp_path / "1", tmp_path / "2")
    assert (result.status, result.names("unchecked")) == (1, ["large kernels with a stride"])
    assert result.findings["changes"]["out_of_sight"] == ["large conv kernel"]


def test_a_model_that_gives_way_to_one_that_cannot_be_checked_meets_no_gate(tmp_path):
    before = folder(tmp_path / "before", kept=builders.narrow(), encoder=builders.small_matmul())
    after = folder(tmp_path / "after", kept=builders.narrow())
    shutil.copy(builders.network(), after / "encoder.mlmodel")
    assert against(before, after).gates == ["can't judge"]


def test_a_function_that_was_left_out_is_not_fixed(tmp_path):
    run(builders.multifunction(), "--function", "decode", "--save", tmp_path / "decode.json")
    result = against(builders.multifunction(), tmp_path / "decode.json")
    assert (result.gates, result.findings["changes"]["out_of_sight"]) == (["can't judge"], ["band_part op"])


def test_no_cause_in_either_is_said_only_where_it_is_so(tmp_path):
    before = folder(tmp_path / "before", kept=builders.narrow(), other=builders.small_matmul())
    after = folder(tmp_path / "after", kept=builders.narrow(), added=builders.masked())
    assert "no cause in either" in run(before, "--baseline", before).out
    assert "no cause in either" not in run(after, "--baseline", before).out


def test_a_gate_that_is_met_says_that_the_weights_are_missing(tmp_path):
    model = shutil.copytree(builders.masked(), tmp_path / "model.mlpackage")
    next(model.rglob("weight.bin")).unlink()
    result = run(model, "--static", "--min_ane", 1, "--baseline", builders.masked(), "--no_regression", "--json")
    assert ["incomplete" in gate["detail"] for gate in result.findings["gates"]] == [True, True]


def test_a_refused_loops_body_counts_against_a_share_gate():
    result = run(case("gru_loop"), "--static", "--min_ane_compute", 12, "--json")
    assert (result.gates, result.names("unchecked")) == (["not met"], [])
    assert run(case("gru_loop"), "--static", "--min_ane_compute", 11).status == 0


@builders.model()
def open_ended_loop(body_op):
    def body(x, steps):
        def step(count, value):
            count = mb.add(x=count, y=1)
            if body_op == "linear":
                return count, mb.linear(x=value, weight=builders.weight(4, 4))
            return count, mb.tanh(x=value)

        x = mb.linear(x=x, weight=builders.weight(4, 4096))
        limit = mb.squeeze(x=steps)
        return mb.while_loop(_cond=lambda count, value: mb.less(x=count, y=limit), _body=step, loop_vars=(0, x))[1]

    return builders.convert(body, builders.spec(1, 4096), builders.spec(1, dtype=types.int32))


@pytest.mark.parametrize(("body_op", "outcome"), [("linear", "can't judge"), ("tanh", "met")])
def test_a_heavy_loop_whose_runs_we_cannot_count_leaves_a_share_gate_in_doubt(body_op, outcome):
    assert run(open_ended_loop(body_op), "--static", "--min_ane_compute", 95, "--json").gates == [outcome]


def test_a_loop_that_a_release_counted_once_leaves_a_share_gate_in_doubt():
    assert run(released("0.3.0_gru_loop"), "--static", "--min_ane_compute", 95, "--json").gates == ["can't judge"]


def test_a_plan_without_costs_is_said_to_go_by_flops(tmp_path):
    err = Mac(tmp_path, weight=None).run(builders.masked(), "--min_ane_compute", 95).err
    assert "100.0% of the FLOPs (the plan has no costs)" in err


def test_a_saved_report_keeps_its_gates_until_new_ones_are_given(tmp_path):
    saved = tmp_path / "saved.json"
    flags = ["--static", "--min_ane", 100, "--baseline", case("pool5"), "--no_regression"]
    first = run(case("pool13"), *flags, "--save", saved, "--markdown")
    again = run(saved, "--markdown")
    assert (first.status, again.status, again.err, again.out) == (3, 0, "", first.out)
    assert run(saved, "--json").out == saved.read_text()
    assert run(saved, "--static", "--min_ane", 1, "--json").gates == ["met"]


def test_a_report_that_a_release_saved_keeps_its_gates():
    saved = released("0.3.0_folder_with_gates")
    result = run(saved, "--json")
    assert (result.status, result.findings["gates"]) == (0, json.loads(saved.read_text())["findings"]["gates"])


@pytest.mark.parametrize(("refused", "outcome"), [(["matmul"], "not met"), (["linear", "relu", "band_part"], "met")])
def test_the_share_of_several_graphs_is_weighed_by_their_flops(refused, outcome, tmp_path):
    """One function is all on the ANE and the other all off it. The one with the matmul has nearly all the work."""
    mac = Mac(tmp_path, refused=refused)
    minimum = 10 if outcome == "not met" else 90
    assert mac.run(builders.multifunction(), "--min_ane_compute", minimum, "--json").gates == [outcome]


def test_a_new_heavy_loop_whose_runs_we_cannot_count_is_no_minor_cause():
    result = run(open_ended_loop("linear"), "--baseline", builders.small_matmul(), "--no_regression", "--json")
    assert "new cause" in result.findings["gates"][0]["detail"]
    assert "possible problem" in result.findings["verdict"]


def test_a_gate_that_is_met_names_a_measured_fallback(tmp_path):
    mac = Mac(tmp_path, latencies={units: [5] for units in ("ALL", "CPU_AND_NE", "CPU_AND_GPU", "CPU_ONLY")})
    (gate,) = mac.run(builders.masked(), *BENCHMARK, "--min_ane", 50, "--json").findings["gates"]
    assert gate["outcome"] == "met"
    assert "fell back from the ANE" in gate["detail"]
