"""Whole reports against tests/wording, so that a change of wording shows as a difference."""

import pytest

from tests import samples


@pytest.mark.parametrize("name", samples.REPORTS)
def test_the_wording_of_a_whole_report(name, tmp_path):
    assert samples.report(name, tmp_path) == (samples.WORDING / f"{name}.md").read_text(encoding="utf-8")
