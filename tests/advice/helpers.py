"""What the tests of fixes share."""

import shutil

from tests import builders, mil_text
from tests.harness import refusals, run_mil
from tests.mil_text import WIDE

CONV = "conv(weight = tensor<fp16, [256, 256, 3, 3]>([1]), x = {})"


def placed(folder, call, position, tensor=WIDE):
    """The report of one op that comes before two convs, between them or after them. Its input is {} in `call`."""
    calls = [(WIDE, CONV), (WIDE, CONV)]
    calls.insert(["before", "between", "after"].index(position), (tensor, call))
    statements = [f"{kind} t{n + 1} = {text.replace('{}', f't{n}')}" for n, (kind, text) in enumerate(calls)]
    return run_mil(folder, mil_text.program(*statements, inputs=f"{WIDE} t0, tensor<int32, [1]> at", result="t3"))


def only_fix(result):
    (cause,) = refusals(result)
    return cause["fix"]


def fixes(result, name):
    return [cause["fix"] for cause in result.findings["causes"] if cause["name"] == name]


def with_metadata(model, target, **metadata):
    with builders.editing(shutil.copytree(model, target / "m.mlpackage")) as spec:
        spec.description.metadata.userDefined.update(metadata)
    return target / "m.mlpackage"
