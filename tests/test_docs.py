"""The docs against the script: samples are real output, and no flag, field or rule is left out."""

import dataclasses
import re

import pytest

import coreml_compute_plan as tool
from tests.harness import ROOT, run

PAGES = {path.name: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
SAMPLES = re.findall(r"<!-- sample: (.*?) -->\n```text\n(.*?)\n```", "".join(PAGES.values()), re.DOTALL)


def test_every_text_block_is_a_checked_sample():
    assert len(SAMPLES) == "".join(PAGES.values()).count("```text") > 0


@pytest.mark.parametrize(("arguments", "shown"), sorted(SAMPLES), ids=[arguments for arguments, _ in sorted(SAMPLES)])
def test_a_sample_is_the_whole_output_but_the_machine_line(arguments, shown):
    if not (ROOT / arguments.split()[0]).exists():
        pytest.skip("needs the recordings in ../shared")
    assert run(*arguments.split(), cwd=ROOT).out.strip("\n").splitlines()[:-1] == shown.splitlines()


def test_the_reference_has_every_flag_and_field():
    flags = re.findall(r"^  (--\w+)", run("--help").out, re.MULTILINE)
    records = (tool.Report, tool.Model, tool.Machine, tool.Graph, tool.Op, tool.Feature, tool.Timing, tool.Power)
    fields = [
        field.name
        for record in (*records, tool.Method, tool.Step, tool.Findings)
        for field in dataclasses.fields(record)
    ]
    assert len(flags) > 15
    assert [name for name in flags + fields if not re.search(rf"`{name}\b", PAGES["reference.md"])] == []


def test_the_causes_page_has_every_rule():
    rules = [*tool._RULES, *(value for value in vars(tool).values() if isinstance(value, tool.Rule))]
    names = [rule.name for rule in rules if rule is not tool.EDGE] + [f"`{op}`" for op in tool._OP_RULES]
    assert [name for name in names if name not in PAGES["causes.md"]] == []
