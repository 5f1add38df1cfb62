"""Every key of the JSON is a promise, so adding one has to be a decision. Working values go under `internal`."""

from collections import defaultdict

from tests.harness import ANE_FAILURE, BENCHMARK, EXAMPLE, Mac, case
from tests.output.json_keys import KEYS

# The keys of these are names from a model or from Core ML, or are documented as free to change.
NOT_PROMISED = {
    "estimates_ms",
    "switch_ms",
    "idle_mw",
    "busy_mw",
    "timed_inputs",
    "fixed_shapes",
    "forecast_cost",
    "further_origins",
    "patterns",
    "compile_specs",
    "figures",
    "leaders",
    "internal",
    "baseline",
    "baseline_models",
}


def add_keys(found, name, value):
    """Note the keys of each record, under the name of the field that holds it."""
    if isinstance(value, list):
        for item in value:
            add_keys(found, name, item)
    elif isinstance(value, dict) and name not in NOT_PROMISED:
        found[name].add(frozenset(value))
        for key, item in value.items():
            add_keys(found, "bisection steps" if (name, key) == ("bisection", "steps") else key, item)


def test_the_json_has_exactly_these_keys(tmp_path):
    mac = Mac(tmp_path, refused=["cumsum"], prefer="CPU", faults=[ANE_FAILURE | {"model": "largest_after"}])
    models = [EXAMPLE, case("et19523_rmsnorm.bad"), case("largest_after")]
    flags = ["--bisect", "--power", "--trace", tmp_path / "out.trace", "--baseline", EXAMPLE, "--no_regression"]
    report = mac.run(*models, *BENCHMARK, *flags, "--json").json
    assert report["findings"]["power"]
    report["findings"]["power"] = None  # Its keys are labels.
    found = defaultdict(set)
    add_keys(found, "report", report)
    assert found == {name: {frozenset(keys.split())} for name, keys in KEYS.items()}
