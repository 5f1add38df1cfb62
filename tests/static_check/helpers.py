"""What the tests of the static check share."""

from tests import mil_text
from tests.harness import run_mil


def check(tmp_path, inputs, *statements, **header):
    return run_mil(tmp_path, mil_text.program(*statements, inputs=inputs, **header))
