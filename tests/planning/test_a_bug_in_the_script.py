"""A bug in the script is called one, and never costs Core ML's plan."""

import os
from unittest import mock

import coremltools as ct
import pytest

import coreml_compute_plan as tool
from tests import builders, forking
from tests.harness import Mac, run

PLACES = {
    "a rule": (tool.RefusalTests, "op_type"),
    "the FLOP count": (tool.FlopCount, "of"),
    "the findings": (tool.CauseFinder, "find"),
    "the page": (tool.ModelView, "tables"),
}


@pytest.fixture(autouse=True)
def expect_a_bug(monkeypatch):
    monkeypatch.setenv("EXPECT_A_BUG", "1")


def typo(owner, name):
    return mock.patch.object(owner, name, side_effect=AttributeError("'Node' object has no attribute 'tpye'"))


@pytest.mark.parametrize("place", PLACES)
def test_the_plan_survives_and_the_bug_is_called_ours(place, tmp_path):
    with typo(*PLACES[place]):
        result = Mac(tmp_path, refused=["band_part"]).run(builders.masked())
    assert result.status == 1
    assert "ANE:     4 / 5" in result.out
    assert "damaged" not in result.out + result.err
    for needed in ("a bug in this script", tool.__version__, "AttributeError", "tpye", "(line "):
        assert needed in result.prose


def test_a_check_that_did_not_finish_is_no_all_clear():
    with typo(*PLACES["a rule"]):
        result = run(builders.masked(), "--static", "--min_ane", 1, "--baseline", builders.masked(), "--json")
    assert (result.status, result.gates, result.names("unchecked")) == (1, ["can't judge"], ["our rules"])
    assert result.findings["verdict"].startswith("Our static check can't tell")


def test_a_bug_in_the_forecast_leaves_the_refusals():
    with typo(tool.Roofline, "cost"):
        result = run(builders.masked(), "--json")
    assert (result.status, result.names("causes")) == (1, ["band_part op"])


def test_analyze_one_still_returns_the_plan(tmp_path):
    environment = mock.patch.dict(os.environ, Mac(tmp_path, refused=["band_part"]).env)
    with environment, mock.patch("subprocess.Popen", forking.popen), typo(*PLACES["a rule"]):
        rows = tool.analyze_one(builders.masked(), ct.ComputeUnit.CPU_AND_NE)
    assert [device for _, _, device in rows] == ["ANE", "ANE", "CPU", "ANE", "ANE"]


def test_a_bug_in_building_the_report_is_not_blamed_on_the_file():
    with typo(tool.OpBuilder, "ops_of"):
        result = run(builders.masked())
    assert result.status == 1
    assert "a bug in this script" in result.err
    assert "damaged" not in result.err
