"""Planning every function of a package or a compiled model, through the double."""

import pytest

from tests import builders, mil_text
from tests.harness import Mac, snapshot

BODIES = {name: f"{mil_text.TENSOR} y = {op}(x = x)" for name, op in {"a": "relu", "b": "tanh", "c": "acos"}.items()}


@pytest.fixture(params=["package", "compiled"])
def model(request, tmp_path):
    if request.param == "package":
        return builders.heavy(3)
    return mil_text.compiled(tmp_path / "m.mlmodelc", mil_text.functions(BODIES), list(BODIES))


def test_every_function_is_planned_at_a_path_of_its_own_and_the_users_file_is_untouched(model, tmp_path):
    before = snapshot(model)
    mac = Mac(tmp_path)
    result = mac.run(model, "--json")
    assert (result.status, [graph["source"] for graph in result.json["graphs"]]) == (0, ["plan"] * 3)
    assert {op["device"] for op in result.ops} == {"ANE"}
    assert len({call["path"] for call in mac.calls("plan")}) == len(mac.calls("plan")) == 3
    assert snapshot(model) == before


def test_a_plan_counts_only_if_the_function_that_we_asked_for_got_devices(model, tmp_path):
    mac = Mac(tmp_path, keeps_default=True)
    result = mac.run(model, "--json")
    first, *others = result.json["graphs"]
    assert (result.status, first["source"], [graph["source"] for graph in others]) == (0, "plan", ["static"] * 2)
    assert all("only a model's default function" in graph["no_plan"] for graph in others)
    assert not any(op["device"] for graph in others for op in graph["ops"])
    assert result.attention in ([], ["acos op"])
    assert not mac.home.exists()


def test_each_function_gets_its_own_ops(tmp_path):
    model = mil_text.compiled(tmp_path / "m.mlmodelc", mil_text.functions(BODIES), ["b", "c", "a"])
    graphs = Mac(tmp_path, refused=["acos"]).run(model, "--json").json["graphs"]
    placed = {graph["function"]: [(op["type"], op["device"]) for op in graph["ops"]] for graph in graphs}
    assert placed == {"a": [("relu", "ANE")], "b": [("tanh", "ANE")], "c": [("acos", "CPU")]}


def test_extract_keeps_one_compiled_model_for_all_the_functions(tmp_path):
    model = builders.heavy(3)
    Mac(tmp_path).run(model, "--extract", tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").glob("*.mlmodelc")] == [f"{model.stem}.mlmodelc"]
