"""The script is one file, so only these tests keep its sections in order."""

import ast
import json
import operator
import re

import coreml_compute_plan
from tests.harness import SCRIPT

SOURCE = SCRIPT.read_text(encoding="utf-8")
HEADINGS = {
    number: found[1]
    for number, line in enumerate(SOURCE.splitlines(), 1)
    if (found := re.match(r"# ---- (.+?) -", line))
}
STATEMENTS = [statement for statement in ast.parse(SOURCE).body if statement.lineno > min(HEADINGS)]


def section(node):
    """The line on which a node's section starts."""
    return max(start for start in HEADINGS if start < node.lineno)


def defined_names(statement):
    if isinstance(statement, ast.ClassDef | ast.FunctionDef):
        return [statement.name]
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return [name.id for name in names if isinstance(name.ctx, ast.Store) and name.id[0].isupper()]


def is_read(name):
    return isinstance(name.ctx, ast.Load)


def test_no_section_uses_a_later_one():
    homes = {name: section(statement) for statement in STATEMENTS for name in defined_names(statement)}
    uses = (node for statement in STATEMENTS for node in ast.walk(statement) if isinstance(node, ast.Name))
    early = [(use.id, use.lineno) for use in uses if is_read(use) and homes.get(use.id, 0) > section(use)]
    assert len(set(homes.values())) == len(HEADINGS) > 10
    assert early == []


def test_all_advice_is_in_the_section_of_data():
    sections = set()
    for call in (node for statement in STATEMENTS for node in ast.walk(statement) if isinstance(node, ast.Call)):
        is_advice = isinstance(call.func, ast.Name) and call.func.id in ("Advice", "Fix")
        if is_advice and not isinstance(call.args[0], ast.Name):  # One made from a variable only renames another.
            sections.add(HEADINGS[section(call)])
    assert sections == {"5. What we know about the ANE"}


def test_the_table_of_contents_lists_every_section():
    contents = re.findall(r"^# +(\d+\. .+?)(?:  .*)?$", SOURCE, re.MULTILINE)
    assert contents == list(HEADINGS.values())


def test_the_names_that_lead_along_the_main_job_exist():
    names = re.findall(r"^#   ([A-Z][\w.]+)  ", SOURCE, re.MULTILINE)
    assert len(names) == 6
    for name in names:
        assert callable(operator.attrgetter(name)(coreml_compute_plan))


def test_every_call_into_core_ml_is_in_one_section():
    calls = {"compile_model", "load_from_path", "CompiledMLModel", "get_all_compute_devices", "_proxy"}
    attributes = (node for statement in STATEMENTS for node in ast.walk(statement) if isinstance(node, ast.Attribute))
    homes = {node.attr: HEADINGS[section(node)] for node in attributes if node.attr in calls}
    assert homes == dict.fromkeys(calls, "9. Calls into Core ML")


def test_uv_run_brings_pillow():
    (dependencies,) = (line for line in SCRIPT.read_text("utf-8").splitlines() if line.startswith("# dependencies"))
    assert "pillow" in json.loads(dependencies.partition("=")[2])
