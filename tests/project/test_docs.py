"""The docs against the script: samples are real output, and no flag or field is left out."""

import re

import pytest

from tests import samples
from tests.harness import ROOT, run
from tests.output.json_keys import KEYS

PAGES = {path.name: path.read_text(encoding="utf-8") for path in samples.PAGES}
SAMPLES = {found[2]: found[3] for found in samples.SAMPLE.finditer("".join(PAGES.values()))}


def test_every_text_block_is_a_checked_sample():
    assert len(SAMPLES) == "".join(PAGES.values()).count("```text") > 0


@pytest.mark.parametrize("arguments", sorted(SAMPLES))
def test_a_sample_is_the_whole_output_but_the_machine_line(arguments):
    if not (ROOT / arguments.split()[0]).exists():
        pytest.skip("needs the recordings in ../shared")
    assert samples.sample(arguments) == SAMPLES[arguments]


def test_the_reference_has_every_flag_and_field():
    flags = re.findall(r"^  (--\w+)", run("--help").out, re.MULTILINE)
    fields = " ".join(KEYS.values()).split()
    assert len(flags) > 15
    assert [name for name in [*flags, *fields] if not re.search(rf"`{name}\b", PAGES["reference.md"])] == []


def test_every_link_between_pages_leads_to_a_heading():
    links = [(name, *link) for name, text in PAGES.items() for link in re.findall(r"\]\((?!http)(\S*?)#(\S+?)\)", text)]
    assert len(links) > 5
    for name, target, anchor in links:
        headings = re.findall(r"^#+ (.+)", PAGES[target.rpartition("/")[2] or name], re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], name
