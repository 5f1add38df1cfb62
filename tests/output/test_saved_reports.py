"""A saved report opens again, whichever release saved it."""

import json

import pytest

from tests import builders
from tests.harness import ROOT, case, released, run


def test_a_report_with_only_the_contracts_fields_opens(tmp_path):
    op = {"type": "conv", "operator": "ios18.conv", "output": "y", "device": "ANE", "ane_supported": True}
    timing = {"compute_units": "all", "median_ms": 2, "min_ms": 1, "max_ms": 3, "error": None}
    graph = {"model": "m", "label": "m", "function": "main", "source": "plan", "timings": [timing], "added_later": 1}
    report = {"schema": 1, "graphs": [graph | {"ops": [op | {"cost": None, "reason": None}]}], "methods": []}
    (tmp_path / "r.json").write_text(json.dumps(report))
    out = run(tmp_path / "r.json").out
    assert "\n=== m ===\n  ANE:     1 / 1 (100.0%)\n" in out
    assert "Fastest Config: ALL" in out


@pytest.mark.parametrize("path", sorted((ROOT / "tests" / "reports").glob("*.json")), ids=lambda path: path.stem)
def test_a_released_report_keeps_every_field(path):
    """tests/reports holds reports as released. Never regenerate one: add another."""

    def as_much_as(old, new):
        """The new report without the fields that the old one lacks."""
        if isinstance(old, dict):
            return {key: as_much_as(value, new[key]) for key, value in old.items()}
        if isinstance(old, list):
            return [as_much_as(*pair) for pair in zip(old, new, strict=True)]
        return new

    old = json.loads(path.read_text())
    del old["findings"]
    assert as_much_as(old, run(path, "--json").json) == old
    for flags in ([], ["--markdown"], ["--show_ops"]):
        assert run(path, *flags).status == 0


@pytest.mark.parametrize("name", ["0.2.0_folder_with_baseline", "0.3.0_folder_with_gates", "0.4.0_largest_with_gates"])
def test_a_released_report_shows_its_changes_and_gates_as_they_were_saved(name):
    saved = json.loads(released(name).read_text())["findings"]
    result = run(released(name), "--json")
    assert (result.status, result.findings["gates"]) == (0, saved.get("gates", []))
    assert result.findings["changes"].items() >= saved["changes"].items()
    assert " ".join(saved["changes"]["lines"][0].split()) in run(released(name)).prose


def test_a_saved_report_keeps_its_changes_and_gates_until_they_no_longer_apply(tmp_path):
    saved = tmp_path / "saved.json"
    flags = ["--static", "--min_ane", 100, "--baseline", case("pool5"), "--no_regression"]
    first = run(case("pool13"), *flags, "--save", saved, "--markdown")
    again = run(saved, "--markdown")
    assert (first.status, again.status, again.err, again.out) == (3, 0, "", first.out)
    assert run(saved, "--json").out == saved.read_text()
    assert run(saved, "--static", "--min_ane", 1, "--json").gates == ["met"]
    assert run(saved, "--baseline", case("pool13"), "--json").gates == []
    together = run(saved, builders.narrow(), "--json")
    assert (together.gates, together.findings["changes"], together.json["baseline"]) == ([], None, None)


def test_a_crash_is_still_one_where_0_5_0_saved_an_older_report_again(tmp_path):
    report = json.loads(released("0.5.0_failed_plan_with_gates").read_text())
    report["graphs"][0]["internal"]["failures"]["cpu_and_ne"]["fault"] = None
    (tmp_path / "again.json").write_text(json.dumps(report))
    (note,) = run(tmp_path / "again.json", "--json").notes("Core ML failed on this model")
    assert "SIGABRT" in note
