"""--benchmark with --baseline compares the outputs with the baseline's."""

import json
import shutil

import numpy as np
import pytest

from tests import builders, generated
from tests.gates.helpers import GOOD, lines
from tests.harness import BENCHMARK, FAST_ON_THE_ANE, PTE, Mac, case, released


def compare(folder, before, after, *flags, **settings):
    mac = Mac(folder, latencies=FAST_ON_THE_ANE, **settings)
    return mac, mac.run(after, *BENCHMARK, *flags, "--baseline", before, "--no_regression", "--json")


def exports(folder):
    """Two exports of one model, whose inputs and outputs have other names."""
    before = generated.package(folder / "old.mlpackage", {"main": [*GOOD, "relu:old_result"]}, "old_mask")
    return before, generated.package(folder / "new.mlpackage", {"main": [*GOOD, "relu:result"]}, "pixels")


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({}, 0, "against the baseline under CPU_ONLY: 0.0%, on made-up inputs"),
        ({"scale": 1.5}, 0.5, "Output error under CPU_AND_NE, against the baseline under CPU_ONLY: 50.0%"),
        ({"scale": 0}, 1, "Under CPU_AND_NE, result became all zero."),
        ({"first": "nan"}, 1e30, "Under CPU_AND_NE, result became NaN or infinite"),
    ],
)
def test_a_fix_that_spoils_the_outputs_under_every_setting_alike_shows(change, error, words, tmp_path):
    _, result = compare(tmp_path, *exports(tmp_path), outputs={"*": change | {"only": "result"}})
    assert result.findings["changes"]["output_error"] == pytest.approx(error, abs=1e-4)
    assert words in lines(result)
    assert "Time of CPU_AND_NE [1,256,64,64] on Apple M4: from 2.00 ms to 2.00 ms." in lines(result)
    assert result.gates == ["not met" if error > 1 else "met"]  # Only NaN is a fault of the model by itself.


@pytest.mark.parametrize("is_given", [False, True])
def test_the_baseline_gets_the_same_values_under_its_own_names(is_given, tmp_path):
    np.savez(tmp_path / "inputs.npz", pixels=np.full(generated.SHAPE, 3, "float16"))
    flags = ["--inputs", tmp_path / "inputs.npz"] if is_given else []
    mac, result = compare(tmp_path, *exports(tmp_path), *flags)
    fed = {name: json.dumps(values) for call in mac.calls("predict") for name, values in call["inputs"].items()}
    assert (result.status, fed["old_mask"]) == (0, fed["pixels"])
    assert ("on your inputs" in lines(result)) == is_given


@pytest.mark.parametrize(
    ("pair", "reason"),
    [
        (lambda: (builders.deep(8), builders.narrow()), "the two take different inputs"),
        (lambda: (case("scores"), case("scores_argmax")), "outputs of different shapes"),
        (lambda: (PTE / "three_partitions.pte",) * 2, "a .pte has several partitions"),
        (lambda: (released("0.4.0_pool5"), case("pool5")), "the baseline is a saved report"),
    ],
)
def test_where_the_outputs_were_not_compared_a_line_says_why(pair, reason, tmp_path):
    _, result = compare(tmp_path, *pair())
    assert result.findings["changes"]["output_error"] is None
    assert reason in lines(result)


def test_a_failure_of_the_baseline_costs_only_this_comparison(tmp_path):
    before = shutil.copytree(builders.narrow(), tmp_path / "broken.mlpackage")
    _, result = compare(
        tmp_path, before, builders.narrow(), faults=[{"do": "abort", "stage": "load", "model": "broken"}]
    )
    assert (result.status, result.gates, result.findings["changes"]["output_error"]) == (0, ["met"], None)
    assert "the baseline did not run under CPU_ONLY" in lines(result)
    assert "Warnings gone: Core ML failed" in lines(result)
