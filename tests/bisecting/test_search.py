"""--bisect, through the double, which checks each cut and acts out the faults."""

import math
import shutil
import signal

import coremltools as ct
import numpy as np
import pytest
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import get_new_symbol

from tests import builders, mil_text
from tests.bisecting.helpers import ABORT, ON_THE_ANE, bisect, bisection
from tests.harness import BENCHMARK, FAST_ON_THE_ANE, PTE, Mac, case, run, sampled, snapshot

# Each has a fault, the flags that show it, and the symptom that the report calls it.
SYMPTOMS = {
    "abort at the plan": (ABORT, [], "failure"),
    "printed failure": ({"do": "noise", "stage": "plan", "words": "ANECCompile() FAILED"} | ON_THE_ANE, [], "failure"),
    "error at the load": ({"do": "raise", "stage": "load", "words": "No."} | ON_THE_ANE, BENCHMARK, "failure"),
    "abort on the GPU": ({"do": "abort", "stage": "predict", "units": "CPU_AND_GPU"}, BENCHMARK, "failure"),
    "silent refusal": ({"do": "refuse", "stage": "plan"}, [], "refusal"),
    "wrong outputs": ({"do": "corrupt", "stage": "predict"} | ON_THE_ANE, BENCHMARK, "wrong outputs"),
}


def results(found):
    return {step["result"] for step in found["steps"]}


# Each has a model, and the output of the op at fault.
MODELS = {
    "160 ops": (lambda: builders.deep(160), "op107"),
    "Llama": (lambda: case("llama_ane"), "coreml_sdpa_default_cast_fp16"),
}


@pytest.mark.parametrize(
    ("kind", "name"), [(kind, name) for start, kind in enumerate(MODELS) for name in sampled(SYMPTOMS, 2, start)]
)
def test_a_fault_in_one_op_is_found(kind, name, tmp_path):
    model, output = MODELS[kind]
    fault, flags, symptom = SYMPTOMS[name]
    settings = {"prefer": "GPU"} if "GPU" in name else {}
    before = snapshot(model())
    mac, result = bisect(tmp_path, model(), [fault | {"op": output}], *flags, **settings)
    found = bisection(result)
    assert (found["symptom"], found["outcome"], found["ops"]) == (symptom, "found", [output])
    assert len(found["steps"]) <= math.log2(len(result.ops)) + 6
    assert result.err.count("Bisecting") == len(found["steps"])
    assert all(call["home"] for call in mac.calls("plan") if ".cut." in call["path"])
    assert snapshot(model()) == before


def test_the_report_says_what_was_seen_and_a_saved_one_says_it_again(tmp_path):
    mac = Mac(tmp_path, faults=[ABORT | {"op": "op11"}])
    first = mac.run(builders.deep(24), "--bisect", "--markdown", "--save", tmp_path / "saved.json")
    assert "Verdict: The model works up to op 10, and fails once op 11 (linear) is added." in first.out
    assert "linear in layer11 (op 11 of 24). It takes" in first.out
    assert "op10 `fp16[1,8]`, and gives `fp16[1,8]`" in first.out
    assert "with `--bisect`" not in first.out
    assert run(tmp_path / "saved.json", "--markdown").out == first.out


@pytest.mark.parametrize("depth", [2, 17, 24])
def test_a_fault_that_needs_depth_is_found_where_it_begins(depth, tmp_path):
    _, result = bisect(tmp_path, builders.deep(24), [ABORT | {"depth": depth}])
    assert (bisection(result)["outcome"], bisection(result)["ops"]) == ("found", [f"op{depth}"])


@pytest.mark.parametrize(("op", "outcome", "first"), [(107, "found", 107), (30, "can't tell", 1)])
def test_a_cut_that_stayed_on_the_cpu_is_never_clean(op, outcome, first, tmp_path):
    _, result = bisect(tmp_path, builders.deep(160), [ABORT | {"op": f"op{op}"}], least_ops=100)
    found = bisection(result)
    assert (found["outcome"], found["ops"]) == (outcome, [f"op{number}" for number in range(first, op + 1)])
    assert all(step["last_op"] >= 100 for step in found["steps"] if step["result"] == "clean")
    assert f"op {op}" in result.findings["verdict"]


@pytest.mark.parametrize("stage", ["compile", "plan"])
def test_if_every_cut_is_rejected_or_fails_on_the_cpu_too_it_cannot_tell(stage, tmp_path):
    faults = [{"do": "raise", "stage": stage, "model": ".cut", "words": "Bad cut."}, ABORT]
    _, result = bisect(tmp_path, builders.deep(160), faults)
    found = bisection(result)
    assert (found["outcome"], results(found), len(found["ops"])) == ("can't tell", {"can't tell"}, 160)
    assert len(found["steps"]) <= math.log2(160) + 6
    assert "can't tell at which op" in result.findings["verdict"]
    assert "Bad cut." in result.notes("The model fails")[0]


def test_where_steps_could_not_tell_it_gives_the_range_of_ops(tmp_path):
    """The cuts that end at op 10 or 11 fail on the CPU too."""
    faults = [{"do": "raise", "stage": "plan", "model": ".cut", "depth": 10, "most_ops": 11}, ABORT | {"op": "op11"}]
    _, result = bisect(tmp_path, builders.deep(24), faults)
    assert (bisection(result)["outcome"], bisection(result)["ops"]) == ("found", ["op10", "op11", "op12"])
    assert "works up to op 9, and fails once ops 10 to 12 are added" in result.findings["verdict"]


def test_a_cut_that_fails_in_another_way_is_not_guilty(tmp_path):
    other = {"do": "raise", "stage": "plan", "model": ".cut", "depth": 10, "most_ops": 14} | ON_THE_ANE
    _, result = bisect(tmp_path, builders.deep(24), [other, ABORT | {"op": "op20"}])
    assert (bisection(result)["ops"], "can't tell" in results(bisection(result))) == (["op20"], True)


@builders.model()
def linears_and_then_matmuls():
    def body(x):
        for _ in range(10):
            x = mb.linear(x=x, weight=builders.weight(8, 8))
        for number in range(30):
            x = mb.matmul(x=x, y=x, name=f"matmul{number}")
        return x

    return builders.convert(body, builders.spec(8, 8))


def test_a_silent_refusal_is_found_where_it_begins_and_not_where_its_share_passes_a_half(tmp_path):
    _, result = bisect(tmp_path, linears_and_then_matmuls(), [], refused=["matmul"])
    assert (bisection(result)["ops"], result.attention) == (["matmul0"], ["unexplained refusal"])


def test_no_cut_ends_with_a_write_to_a_state(tmp_path):
    types = [op["type"] for op in run(PTE / "stateful.pte", "--json").ops]
    write = types.index("write_state") + 1
    _, result = bisect(tmp_path, PTE / "stateful.pte", [ABORT | {"depth": write}])
    assert bisection(result)["op_numbers"] == [write, write + 1]
    assert write not in [step["last_op"] for step in bisection(result)["steps"]]


def test_a_fault_that_no_cut_has_blames_no_op(tmp_path):
    _, result = bisect(tmp_path, builders.deep(24), [ABORT | {"model": "deep_24.mlmodelc"}])
    assert (bisection(result)["outcome"], results(bisection(result))) == ("can't tell", {"clean"})


@pytest.mark.parametrize(
    ("fault", "flags"),
    [
        (None, []),
        (None, BENCHMARK),
        ({"do": "abort", "stage": "plan"}, []),
        ({"do": "abort", "stage": "load"}, BENCHMARK),
        ({"do": "raise", "stage": "compile"}, []),
        ({"do": "hang", "stage": "plan"}, []),
    ],
)
def test_without_a_symptom_it_says_so_and_compiles_no_cut(fault, flags, tmp_path):
    mac = Mac(tmp_path, faults=[fault] if fault else [], latencies=FAST_ON_THE_ANE)
    result = mac.run(builders.deep(24), "--bisect", *flags, "--save", tmp_path / "saved.json")
    assert "--bisect had no symptom to search for" in result.prose
    assert "with `--bisect`" not in result.prose
    assert not any(".cut" in call["path"] for call in mac.calls("compile"))
    assert fault or (result.status, len(mac.calls("compile"))) == (0, 1)
    assert run(tmp_path / "saved.json", "--json").json["graphs"][0]["bisection"] is None


@pytest.mark.parametrize("settings", [{"library": False}, {"sysctl": {"kern.hv_vmm_present": "1"}}])
def test_where_core_ml_was_never_asked_it_does_not_say_that_there_is_no_symptom(settings, tmp_path):
    result = Mac(tmp_path, **settings).run(builders.deep(24), "--bisect")
    assert (result.status, "no symptom" in result.prose) == (1, False)


def test_a_refusal_that_a_rule_explains_is_no_symptom(tmp_path):
    _, result = bisect(tmp_path, builders.fp32(), [], refused="*")
    assert result.json["graphs"][0]["bisection"] is None


def test_each_partition_with_a_symptom_has_a_finding_of_its_own(tmp_path):
    faults = [ABORT | {"depth": depth, "model": f"partition_{depth}"} for depth in (2, 3)]
    _, result = bisect(tmp_path, PTE / "three_partitions.pte", faults)
    assert [bool(graph["bisection"]) for graph in result.json["graphs"]] == [False, True, True]
    assert sum("--extract" in note for note in result.notes()) == 2


def test_a_step_that_times_out_ends_the_search(tmp_path):
    faults = [{"do": "hang", "stage": "plan", "model": ".cut", "most_ops": 8}, ABORT | {"op": "op3"}]
    _, result = bisect(tmp_path, builders.deep(24), faults)
    found = bisection(result)
    assert [step["result"] for step in found["steps"]] == ["symptom", "can't tell"]
    assert (found["outcome"], found["shortest_failing"]) == ("can't tell", 13)
    assert "--bisect stopped early: Core ML timed out" in result.err


def test_after_a_timeout_no_other_partition_is_searched(tmp_path):
    faults = [{"do": "hang", "stage": "plan", "model": ".cut"}, ABORT]
    mac, result = bisect(tmp_path, PTE / "three_partitions.pte", faults)
    assert (len(mac.calls("hang")), bisection(result)["steps"][0]["detail"]) == (1, "It did not finish.")


def test_ctrl_c_prints_the_range_reached_so_far(tmp_path):
    faults = [{"do": "hang", "stage": "plan", "model": ".cut", "depth": 14, "most_ops": 17}, ABORT | {"op": "op15"}]
    mac = Mac(tmp_path, faults=faults)
    process = mac.start(builders.deep(24), "--bisect")
    mac.wait_for("hang")
    process.send_signal(signal.SIGINT)
    out, _ = process.communicate(timeout=60)
    assert process.returncode == 130
    assert "Unconfirmed: the model works up to op 13, and fails once ops 14 to 19 are added" in " ".join(out.split())
    mac.assert_clean()


def test_extract_keeps_the_shortest_failing_cut_and_says_that_it_holds_weights(tmp_path):
    mac = Mac(tmp_path, faults=[ABORT | {"op": "op11"}])
    result = mac.run(builders.deep(24), "--bisect", "--extract", tmp_path / "out")
    cut = run(tmp_path / "out" / "deep_24.cut.mlpackage", "--json")
    assert (len(cut.ops), cut.json["graphs"][0]["defect"]) == (11, None)
    assert [output.split()[0] for output in cut.json["graphs"][0]["outputs"]] == ["op8", "op11"]
    assert "deep_24.cut.mlpackage" in result.prose
    assert "holds the weights of its ops" in result.prose


@pytest.mark.parametrize(
    ("model", "function"),
    [
        (lambda: PTE / "stateful.pte", "main"),
        (lambda: PTE / "two_methods_shared.pte", "decode"),
        (lambda: case("cache_by_mask"), "main"),
        (builders.multifunction, "prefill"),
        (lambda: case("llm_int4_per_block"), "main"),
        (lambda: shutil.make_archive(builders.FOLDER / "zipped", "zip", builders.deep(24)), "main"),
    ],
    ids=["states", "shared methods", "cache", "functions", "compressed and flexible", "zip"],
)
def test_it_takes_models_of_every_kind(model, function, tmp_path):
    graph = next(graph for graph in run(model(), "--json").json["graphs"] if graph["function"] == function)
    *_, output = (op["output"] for op in graph["ops"] if op["output"])
    fault = {"do": "raise", "stage": "load", "op": output} | ON_THE_ANE
    flags = ["--function", graph["method"] or function, *BENCHMARK]
    _, result = bisect(tmp_path, model(), [fault], *flags)
    assert bisection(result)["ops"] == [output]
    assert bisection(result)["outcome"] == "found"


# Flexible shapes


@pytest.mark.parametrize("name", ["abort at the plan", "silent refusal", "wrong outputs"])
def test_a_fixed_copy_that_is_clean_proves_the_suspect(name, tmp_path):
    fault, flags, _ = SYMPTOMS[name]
    before = snapshot(builders.ranged())
    _, result = bisect(tmp_path, builders.ranged(), [fault | {"flexible": True}], *flags)
    assert (bisection(result)["outcome"], len(bisection(result)["steps"])) == ("flexible shape", 3)
    assert (result.named("causes", "range shape")["source"], result.names("suspects")) == ("experiment", [])
    assert "a copy with fixed shapes works" in result.findings["verdict"]
    assert snapshot(builders.ranged()) == before


def test_what_the_search_explains_is_no_change_against_a_baseline(tmp_path):
    fault, flags, _ = SYMPTOMS["wrong outputs"]
    mac = Mac(tmp_path, faults=[fault | {"flexible": True}], latencies=FAST_ON_THE_ANE)
    plain, searched = tmp_path / "plain.json", tmp_path / "searched.json"
    mac.run(builders.ranged(), *flags, "--save", plain)
    mac.run(builders.ranged(), *flags, "--bisect", "--save", searched)
    for before, after in ((plain, searched), (searched, plain)):
        result = run(after, "--baseline", before, "--no_regression", "--json")
        assert (result.gates, result.findings["changes"]["fixed"]) == (["met"], [])


@builders.model()
def two_flexible_functions():
    descriptor = ct.utils.MultiFunctionDescriptor()
    for name in ("first", "second"):
        descriptor.add_function(str(builders.ranged()), "main", name)
    descriptor.default_function_name = "first"
    ct.utils.save_multifunction(descriptor, str(builders.FOLDER / "two.mlpackage"))
    return ct.models.MLModel(str(builders.FOLDER / "two.mlpackage"), skip_model_load=True)


def test_each_function_of_several_gets_its_own_fixed_copy(tmp_path):
    _, result = bisect(tmp_path, two_flexible_functions(), [ABORT | {"flexible": True}])
    assert [graph["bisection"]["outcome"] for graph in result.json["graphs"]] == ["flexible shape"] * 2


@builders.model()
def ranged_with_an_fp32_op():
    def body(x):
        x = mb.linear(x=x, weight=builders.weight(16, 16))
        return mb.cast(x=mb.exp(x=mb.cast(x=x, dtype="fp32")), dtype="fp16")

    inputs = [ct.TensorType("x", ct.Shape((ct.RangeDim(1, 64), 16)), np.float16)]
    precision = ct.precision.FLOAT32
    return builders.convert(body, builders.spec(get_new_symbol(), 16), inputs=inputs, compute_precision=precision)


def test_a_fixed_copy_proves_nothing_if_an_op_changed_its_precision(tmp_path):
    _, result = bisect(tmp_path, ranged_with_an_fp32_op(), [ABORT | {"flexible": True}])
    first, *cuts = bisection(result)["steps"]
    assert (first["result"], first["detail"]) == ("can't tell", "Some ops changed their precision.")
    assert cuts


def test_if_the_fixed_copy_cannot_be_made_the_search_goes_on(tmp_path):
    model = shutil.copytree(builders.ranged(), tmp_path / "m.mlpackage")
    next(model.rglob("weight.bin")).write_bytes(b"")
    _, result = bisect(tmp_path, model, [ABORT])
    first, *cuts = bisection(result)["steps"]
    assert (first["result"], bool(cuts)) == ("can't tell", True)
    assert "could not fix the shapes" in first["detail"]


# Where it can't run, and where it is offered


@pytest.mark.parametrize("kind", ["compiled", "network", "pipeline", "off a Mac"])
def test_where_it_cannot_run_it_says_what_it_needs_and_gives_the_usual_report(kind, tmp_path):
    models = {"network": builders.network, "pipeline": builders.two_stages, "off a Mac": builders.masked}
    text = mil_text.program(f"{mil_text.TENSOR} y = relu(x = x)")
    model = models[kind]() if kind in models else mil_text.compiled(tmp_path / "m.mlmodelc", text)
    result = (run if kind == "off a Mac" else Mac(tmp_path).run)(model, "--bisect")
    assert result.status == 1
    assert ("needs macOS" if kind == "off a Mac" else "needs one ML program in an .mlpackage or a .pte") in result.err
    assert "Op type" in result.out


@pytest.mark.parametrize("name", SYMPTOMS)
def test_a_report_with_a_symptom_ends_with_the_command(name, tmp_path):
    fault, flags, _ = SYMPTOMS[name]
    result = Mac(tmp_path, faults=[fault], latencies=FAST_ON_THE_ANE).run(builders.deep(24), *flags, "--markdown")
    assert result.out.endswith("with `--benchmark --bisect`.\n" if flags else "with `--bisect`.\n")
    assert "bisect_model" not in result.out
