"""The promise of --bisect, as seeded properties: a fault at a random op, on an awkward or an obliging double."""

import math
import random

import pytest

from tests import generated
from tests.harness import FAST_ON_THE_ANE, PTE, Mac, case, run, seeds

QUICK_BENCHMARK = ["--benchmark", "--warmup", 0, "--iterations", 1]
# The faults of each kind, which act only where the op runs on that device, and the flags that show them.
KINDS = {
    "abort at the plan": ([{"do": "abort", "stage": "plan", "on": "ANE"}], []),
    "abort under all": ([{"do": "abort", "stage": "plan", "on": "ANE"}], ["--compute_units", "all"]),
    "printed failure": (
        [
            {"do": "noise", "stage": "plan", "on": "ANE", "words": "ANECCompile({path}) FAILED"},
            {"do": "refuse", "stage": "plan", "on": "ANE"},
        ],
        [],
    ),
    "silent refusal": ([{"do": "refuse", "stage": "plan", "on": "ANE"}], []),
    "error at the load": ([{"do": "raise", "stage": "load", "on": "ANE", "words": "No {path}"}], QUICK_BENCHMARK),
    "abort on the GPU": ([{"do": "abort", "stage": "predict", "on": "GPU"}], QUICK_BENCHMARK),
    "wrong outputs": ([{"do": "corrupt", "stage": "predict", "on": "ANE"}], QUICK_BENCHMARK),
    "NaN on the CPU too": ([{"do": "nan", "stage": "predict"}], QUICK_BENCHMARK),
}


def random_model(dice, folder):
    if dice.random() < 0.25:
        return dice.choice([case("llama_ane"), case("cache_by_mask"), PTE / "stateful.pte"])
    blocks = [["conv", "relu"], ["head", "tanh", "add"], ["greater", "conv", "select"], ["gelu"]]
    kinds = [kind for block in dice.choices(blocks, k=dice.randint(3, 30)) for kind in block]
    return generated.package(folder / "model.mlpackage", {"main": ["conv", *kinds]})


def random_habits(dice, op_count):
    """Settings for the double, further faults, and what to add to the planted fault."""
    depth = dice.randint(1, op_count)
    only_some_cuts = {"model": ".cut", "depth": depth, "most_ops": depth + dice.randint(0, 5)}
    other_failure = {"do": dice.choice(["raise", "kill"]), "stage": dice.choice(["plan", "load"]), "words": "Other."}
    habits = [
        ({"trailing_on_cpu": dice.randint(1, 4)}, [], {}),
        ({"by_cost": True}, [], {}),
        ({"least_ops": dice.randint(2, op_count // 2 + 2)}, [], {}),
        ({"gpu_below": depth}, [], {}),
        ({"rounding": 0.004}, [], {}),
        ({"weight": None}, [], {}),
        ({}, [other_failure | only_some_cuts | {"units": "CPU_AND_NE"}], {}),
        ({}, [{"do": "raise", "stage": "compile"} | only_some_cuts], {}),
        ({}, [{"do": "empty", "stage": "plan", "private": True}], {}),
        ({}, [], {"spares": dice.choice([[False, False, True], [False, False, True, True], [False, True, True]])}),
    ]
    return [habit for habit in habits if dice.random() < 0.3]


def search(folder, model, kind, output, habits=()):
    planted, flags = KINDS[kind]
    settings = {"latencies": FAST_ON_THE_ANE, "uses_gpu": True}
    faults = []
    extra = {"op": output}
    for more_settings, more_faults, addition in habits:
        settings |= more_settings
        faults += more_faults
        extra |= addition
    result = Mac(folder, faults=faults + [fault | extra for fault in planted], **settings).run(
        model, "--bisect", *flags, "--json"
    )
    (graph,) = result.json["graphs"]
    found = graph["bisection"]
    assert not found or len(found["steps"]) <= math.log2(len(graph["ops"])) + 6
    return found


@pytest.mark.parametrize("seed", seeds(4, 16))
def test_the_op_at_fault_is_among_the_ops_whatever_the_habits(seed, tmp_path, record_property):
    dice = random.Random(seed)
    model = random_model(dice, tmp_path)
    ops = run(model, "--json").ops
    kind = list(KINDS)[seed % len(KINDS)]
    for attempt in range(20):  # A fault in an op that stays on the CPU does not show in the whole model.
        output = dice.choice([op["output"] for op in ops if op["output"]])
        found = search(tmp_path / str(attempt), model, kind, output, random_habits(dice, len(ops)))
        if found:
            break
    assert output in found["ops"], found
    record_property("exact", (found["outcome"], found["ops"]) == ("found", [output]))


def can_be_exact(ops, number):
    """A cut can end at this op and at the one before, once the model has read an input, and both give floats."""
    pair = ops[number - 1 : number + 1]
    has_read_an_input = any(op["type"] in ("linear", "conv") for op in ops[:number])
    return has_read_an_input and all(op["output"] and op["dtype"].startswith("fp") for op in pair)


@pytest.mark.parametrize("seed", seeds(4, 16))
def test_a_steady_fault_on_an_obliging_double_is_found_exactly(seed, tmp_path):
    dice = random.Random(seed)
    model = random_model(dice, tmp_path)
    ops = run(model, "--json").ops
    kind = list(KINDS)[-1 - seed % len(KINDS)]  # From the other end, so that few seeds of both properties try all.
    outputs = [ops[number]["output"] for number in range(1, len(ops)) if can_be_exact(ops, number)]
    for attempt in range(20):  # NaN does not get through a mask to the outputs.
        output = dice.choice(outputs)
        found = search(tmp_path / str(attempt), model, kind, output)
        if found or not kind.startswith("NaN"):
            break
    assert (found["outcome"], found["ops"]) == ("found", [output]), found
