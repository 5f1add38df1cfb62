"""An LSTM, a GRU or a loop is told to unroll only where that is possible and worth it."""

import numpy as np
import pytest
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import types

from tests import builders, mil_text
from tests.advice.helpers import fixes, only_fix, placed, with_metadata
from tests.harness import CASES, Mac, case, refusals, run, run_mil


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


def test_a_large_lstm_is_not_called_too_little_work(tmp_path):
    steps, weight = "tensor<fp16, [16, 1024, 512]>", "tensor<fp16, [2048, 512]>([1])"
    lstm = f"{steps} y = lstm(weight_hh = {weight}, weight_ih = {weight}, x = x)"
    result = run_mil(tmp_path, mil_text.program(lstm, inputs=f"{steps} x"))
    assert result.named("causes", "lstm op")["fix"].startswith("Unroll")
    assert "too little work" not in result.out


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


@builders.model()
def loop_over_a_list(sigmoids, tanhs):
    """A recurrent layer as TensorFlow writes one: a loop that reads one list and writes another."""

    def body(x):
        steps = mb.list_scatter(ls=mb.make_list(init_length=4, elem_shape=(1, 8)), indices=[0, 1, 2, 3], value=x)

        def step(count, results):
            value = mb.linear(x=mb.list_read(ls=steps, index=count), weight=builders.weight(8, 8, dtype=np.float32))
            for gate in [mb.sigmoid] * sigmoids + [mb.tanh] * tanhs:
                value = gate(x=value)
            return mb.add(x=count, y=1), mb.list_write(ls=results, index=count, value=value)

        start = (0, mb.make_list(init_length=4, elem_shape=(1, 8)))
        _, results = mb.while_loop(_cond=lambda count, results: mb.less(x=count, y=4), _body=step, loop_vars=start)
        return mb.list_gather(ls=results, indices=[0, 1, 2, 3])

    return builders.convert(body, builders.spec(4, 1, 8, dtype=types.fp32))


@pytest.mark.parametrize(("gates", "samples"), [((3, 2), ["lstm"]), ((2, 1), ["gru"]), ((1, 0), [])])
def test_a_loop_is_sent_to_the_sample_of_its_own_cell(gates, samples):
    (fix,) = fixes(run(loop_over_a_list(*gates), "--json"), "refused loop")
    assert [name for name in ("lstm", "gru") if f'"{name}"' in fix] == samples


def test_the_list_ops_of_a_tensorflow_loop_belong_to_the_loop(tmp_path):
    source = {"com.github.apple.coremltools.source": "tensorflow==2.15.1"}
    model = with_metadata(loop_over_a_list(3, 2), tmp_path, **source)
    result = run(model, "--json")
    assert {op["rule"] for op in result.ops if op["type"] == "list_gather"} == {"fp32 compute"}
    assert result.names("causes") == ["refused loop"]
    assert "unroll=True" in result.named("causes", "refused loop")["fix"]
    assert "op_selector" not in run(model, "--show_ops").out
