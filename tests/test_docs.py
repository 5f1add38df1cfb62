"""The docs against the script: samples are real output, and no flag, field or rule is left out."""

import re

import pytest

from coreml_compute_plan import OP_RULES
from tests.harness import CASES, ROOT, SCRIPT, run

PAGES = {path.name: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
SAMPLES = re.findall(r"<!-- sample: (.*?) -->\n```text\n(.*?)\n```", "".join(PAGES.values()), re.DOTALL)


def test_every_text_block_is_a_checked_sample():
    assert len(SAMPLES) == "".join(PAGES.values()).count("```text") > 0


@pytest.mark.parametrize(("arguments", "shown"), sorted(SAMPLES), ids=[arguments for arguments, _ in sorted(SAMPLES)])
def test_a_sample_is_the_whole_output_but_the_machine_line(arguments, shown):
    if not (ROOT / arguments.split()[0]).exists():
        pytest.skip("needs the recordings in ../shared")
    assert run(*arguments.split(), cwd=ROOT).out.strip("\n").splitlines()[:-1] == shown.splitlines()


def test_the_readme_shows_the_real_opening_of_the_markdown():
    arguments, quoted = re.search(r"<!-- opening: (.*?) -->\n(.*?)\n<!-- end", PAGES["README.md"], re.DOTALL).groups()
    shown = [line[2:] for line in quoted.splitlines()]
    lines = [line for line in run(*arguments.split(), cwd=ROOT).out.splitlines() if not line.startswith("- Machine")]
    assert len(shown) > 10
    assert lines[: len(shown)] == shown


def keys(value):
    """The field names in some JSON, without the keys of the tables that go by name."""
    if isinstance(value, list):
        return {key for item in value for key in keys(item)}
    if not isinstance(value, dict):
        return set()
    tables = ("estimates_ms", "switch_ms", "idle_mw", "busy_mw", "timed_inputs", "forecast_cost", "further_origins")
    return set(value).union(*(keys(item) for key, item in value.items() if key not in tables))


def test_the_reference_has_every_flag_and_field():
    flags = re.findall(r"^  (--\w+)", run("--help").out, re.MULTILINE)
    saved = ROOT / "tests/reports/schema_1_from_the_double.json"
    report = run(saved, CASES / "exports/llm.mlpackage", "--baseline", saved, "--json").json
    report["findings"]["power"] = report["baseline"] = None
    fields = keys(report)
    assert len(flags) > 15
    assert len(fields) > 100
    assert [name for name in [*flags, *fields] if not re.search(rf"`{name}\b", PAGES["reference.md"])] == []


def test_the_causes_page_has_every_rule():
    names = re.findall(r'(?:Rule|Advice)\(\s*"(.+?)",', SCRIPT.read_text(encoding="utf-8"))
    assert len(names) > 15
    names += [f"`{op}`" for op in OP_RULES]
    assert [name for name in names if name not in PAGES["causes.md"]] == []
