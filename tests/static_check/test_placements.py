"""The static check and the forecast against placements that others published from real hardware."""

import csv
import functools
from collections import Counter, defaultdict

from tests.harness import ROOT, run

FOLDER = ROOT / "tests" / "placements"


@functools.cache
def pairs():
    """Each published op, with our result for it."""
    ours = {}
    for graph in run(FOLDER, "--json").json["graphs"]:
        ours |= {(graph["model"].removesuffix(".mlpackage"), op["output"] or ""): op for op in graph["ops"]}
    with (FOLDER / "ops.tsv").open() as file:
        return [(row, ours[row["model"], row["output"]]) for row in csv.DictReader(file, delimiter="\t")]


def test_no_op_that_ran_on_an_ane_is_refused():
    able = [op for row, op in pairs() if row["ane_supported"] == "yes" or row["device"] == "ANE"]
    assert len(able) > 500
    assert [op["output"] for op in able if not op["ane_supported"]] == []


def test_most_published_refusals_are_found():
    refused = [op for row, op in pairs() if row["ane_supported"] == "no"]
    assert len(refused) == 18
    assert sum(not op["ane_supported"] for op in refused) >= 15


def placed():
    return [(row, op) for row, op in pairs() if row["device"] != "-"]


def test_the_forecast_places_nearly_all_ops():
    assert len(placed()) == 685
    assert sum(op["forecast"] == row["device"] for row, op in placed()) >= 660


def test_the_forecast_names_the_device_that_gets_most_of_a_models_flops():
    published = defaultdict(Counter)
    forecast = defaultdict(Counter)
    for row, op in placed():
        published[row["model"]][row["device"]] += op["flops"]
        forecast[row["model"]][op["forecast"]] += op["flops"]
    right = [model for model in published if busiest(published[model]) == busiest(forecast[model])]
    assert len(published) == 18
    assert len(right) >= 16


def busiest(flops_by_device):
    return max(flops_by_device, key=flops_by_device.get)
