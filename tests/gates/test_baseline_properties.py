"""The promises of --no_regression, as seeded properties over generated folders, packages and .pte files."""

import random

import pytest

from tests import generated
from tests.harness import FAST_ON_THE_ANE, Mac, run, seeds

CONTAINERS = ("folder", "package", "pte")
# On the double, a function goes wrong by the name of its last output. Each name is worse than the one before.
LAST_OUTPUTS = ["healthy", "differs", "has_nan", "crashes"]
ON_THE_ANE = {"units": "CPU_AND_NE", "stage": "predict"}
FAULTS = [
    {"do": "corrupt", "op": "differs"} | ON_THE_ANE,
    {"do": "nan", "op": "has_nan"} | ON_THE_ANE,
    {"do": "abort", "op": "crashes"} | ON_THE_ANE,
    {"do": "abort", "op": "crashes_on_the_gpu", "units": "CPU_AND_GPU", "stage": "load"},
]


def random_function(dice):
    """Functions are often alike, and often have faults already, which is what makes pairing hard."""
    middle = dice.choices(["conv", "head", "relu", "acos", "wide"], weights=[4, 2, 2, 1, 1], k=dice.randint(0, 3))
    return ["conv", *middle, "conv", f"relu:{dice.choice(['healthy', 'healthy', 'differs', 'has_nan'])}"]


def deepened(kinds):
    output = kinds[-1].partition(":")[2]
    return [*kinds[:-1], f"relu:{LAST_OUTPUTS[LAST_OUTPUTS.index(output) + 1]}"]


# Each takes a function's op types, and gives those of a worse one. None is a function that has left Core ML.
STATIC_FAULTS = {
    "a new cause": lambda kinds: ["conv", "cumsum", *kinds[1:]],
    "a precision risk": lambda kinds: ["softplus", *kinds],
    "more work off the ANE": lambda kinds: ["wide", *kinds],
    "another interruption": lambda kinds: ["conv", "acos", *kinds],
    "another backend": lambda kinds: None,
}
RUN_FAULTS = {"a deeper fault": deepened, "a wider fault": lambda kinds: ["relu:crashes_on_the_gpu", *kinds]}


class Scenario:
    def __init__(self, seed, folder, on_a_mac):
        self.dice = random.Random(seed)
        self.folder = folder
        self.container = CONTAINERS[seed % 3]
        count = self.dice.randint(2, 2 if on_a_mac else 5)
        self.functions = {f"f{number}": random_function(self.dice) for number in range(count)}
        if self.dice.random() < 0.5:
            self.functions["f1"] = self.functions["f0"]
        self.faults = STATIC_FAULTS | (RUN_FAULTS if on_a_mac else {})
        self.run, self.flags = run, ["--static"]
        if on_a_mac:
            self.run = Mac(folder, faults=FAULTS, refused=["acos", "cumsum"], latencies=FAST_ON_THE_ANE).run
            self.flags = ["--benchmark", "--warmup", 0, "--iterations", 3]
            del self.faults["more work off the ANE"]  # The double's plan does not go by kernels.

    def write(self, name, functions):
        path = self.folder / name
        if self.container == "package":
            return generated.package(path / "model.mlpackage", functions)
        if self.container == "pte":
            methods = {name: [kinds or "XnnpackBackend"] for name, kinds in functions.items()}
            return generated.pte(path / "model.pte", methods | {"get_size": [], "elsewhere": ["XnnpackBackend"]})
        for name, kinds in functions.items():
            if kinds:
                generated.package(path / f"{name}.mlpackage", {"main": kinds})
            else:
                generated.pte(path / f"{name}.pte", {"forward": ["XnnpackBackend"]})
        return path

    def shuffled(self, functions, is_renamed):
        names = self.dice.sample(list(functions), len(functions))
        return {f"g{place}" if is_renamed else name: functions[name] for place, name in enumerate(names)}

    def with_a_fault(self, fault):
        victim = self.dice.choice(list(self.functions))
        functions = self.functions | {victim: self.faults[fault](self.functions[victim])}
        if self.container == "package":  # It has no other backend, so the function goes missing.
            return {name: kinds for name, kinds in functions.items() if kinds}
        return functions

    def save(self, name, functions):
        self.run(self.write(name, functions), *self.flags, "--save", self.folder / f"{name}.json")
        return self.folder / f"{name}.json"

    def outcome(self, before, after):
        flags = [] if before.suffix == after.suffix == ".json" else self.flags
        (outcome,) = self.run(after, *flags, "--baseline", before, "--no_regression", "--json").gates
        return outcome


SCENARIOS = [(seed, False) for seed in seeds(6, 30)] + [(seed, True) for seed in seeds(1, 3)]


@pytest.mark.parametrize(("seed", "on_a_mac"), SCENARIOS)
def test_anything_is_met_against_itself_also_reordered_or_renamed(seed, on_a_mac, tmp_path):
    scenario = Scenario(seed, tmp_path, on_a_mac)
    before = scenario.save("before", scenario.functions)
    for name, is_renamed in {"reordered": False, "renamed": True}.items():
        assert (
            scenario.outcome(before, scenario.write(name, scenario.shuffled(scenario.functions, is_renamed))) == "met"
        )


@pytest.mark.parametrize(("seed", "on_a_mac"), SCENARIOS)
def test_one_more_fault_in_any_function_is_never_met(seed, on_a_mac, tmp_path):
    scenario = Scenario(seed, tmp_path, on_a_mac)
    before = scenario.save("before", scenario.functions)
    faults = [*RUN_FAULTS, scenario.dice.choice(list(scenario.faults))] if on_a_mac else list(scenario.faults)
    for number, fault in enumerate(faults):
        is_renamed = bool((seed // 3 + number) % 2)
        after = scenario.write(f"after{number}", scenario.shuffled(scenario.with_a_fault(fault), is_renamed))
        assert scenario.outcome(before, after) != "met", fault


@pytest.mark.parametrize(("seed", "on_a_mac"), SCENARIOS)
def test_saving_either_side_first_changes_no_outcome(seed, on_a_mac, tmp_path):
    scenario = Scenario(seed, tmp_path, on_a_mac)
    dice = scenario.dice
    sides = [scenario.functions, scenario.shuffled(scenario.with_a_fault(dice.choice(list(scenario.faults))), seed % 2)]
    before, after = dice.sample(sides, 2)
    befores = [scenario.write("before", before), scenario.save("saved_before", before)]
    afters = [scenario.write("after", after), scenario.save("saved_after", after)]
    assert len({scenario.outcome(earlier, later) for earlier in befores for later in afters}) == 1
