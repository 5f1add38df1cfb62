"""Text and Markdown: what fits where, and that names from a model stay text."""

import html
import json
import re

import pytest

from tests import builders, mil_text
from tests.harness import BENCHMARK, CASES, EXAMPLE, PTE, ROOT, Mac, run

HOSTILE = [
    "a|b",
    "a\\|b",
    "<img src=x>",
    "</details><b>",
    "@octocat",
    "see #123 GH-4",
    "[x](http://example.com) www.example.com",
    "`` `a` ```",
    "a` @octocat `b",
    "**bold** _it_ ~~x~~ :+1: $x$ &amp;",
    "\x1b[31m\n# title\r\u202e",
    "- item",
    "1. item",
]


def rendered(markdown):
    cmarkgfm = pytest.importorskip("cmarkgfm")
    return cmarkgfm.github_flavored_markdown_to_html(markdown, options=cmarkgfm.Options.CMARK_OPT_UNSAFE)


def saved(tmp_path, name, graphs=2, ops=1):
    """A report with that name wherever a name can be."""
    op = {"type": name, "operator": name, "output": name, "device": "CPU", "ane_supported": False, "cost": 1}
    op |= {"reason": name, "reason_source": "coreml"}
    timings = [{"compute_units": "all", "error": name}]
    graph = {"model": name, "label": name, "function": name, "method": name, "source": "plan", "timings": timings}
    graph |= {"inputs": [{"name": name}], "converter": [name], "compile_failure": name}
    report = {
        "schema": 1,
        "command": name,
        "errors": [name],
        "graphs": [graph | {"ops": [op | {"type": f"{name}{n or ''}"} for n in range(ops)]}] * graphs,
        "methods": [{"model": name, "name": name, "steps": [{"kind": "kernel", "name": name}]}],
    }
    (tmp_path / "saved.json").write_text(json.dumps(report))
    return tmp_path / "saved.json"


@pytest.mark.parametrize("name", HOSTILE)
def test_names_stay_text(name, tmp_path):
    flags = ("--show_ops", "--show_non_ane")
    plain = rendered(run(saved(tmp_path, "plain"), "--markdown", *flags).out)
    page = rendered(run(saved(tmp_path, name), "--markdown", *flags).out)

    def skeleton(text):
        return [tag for tag in re.findall(r"</?(\w+)", text) if tag != "code"]

    assert skeleton(page) == skeleton(plain)
    prose = html.unescape(re.sub(r"<code.*?</code>", "", page, flags=re.DOTALL))
    assert not re.search(r"@\w|#\d|GH-\d|:\+1:|\$x|example\.com", prose)
    assert all(line.isprintable() for line in run(tmp_path / "saved.json", *flags).out.split("\n"))


def test_markdown_leads_with_the_verdict_and_ends_with_the_command():
    out = run(EXAMPLE, "--markdown", "--static").out
    assert out.startswith("## CoreML Profile: mixer.pte\n\nVerdict: By our static check, a small part of this model")
    assert re.findall(r"^### (.*)", out, re.MULTILINE) == ["Findings"]
    first_screen = "\n".join(out.splitlines()[:30])
    for fact in ("static check", "cumsum next to mix", "Fix: Put the axis last"):
        assert fact in first_screen
    assert out.count("triangular") == 1
    for fact in (
        "Machine:",
        "opset ios18",
        "torch==",
        "x fp32[1,128,64]",
        "\ncoreml-compute-plan mixer.pte --static\n",
        "Python 3.",
    ):
        assert fact in out
    assert str(ROOT) not in out


def test_5000_ops_fit_on_a_screen_and_in_a_comment(tmp_path):
    path = tmp_path / "analytics.mil"
    path.write_text(mil_text.long_analytics(5000))
    out = run(path).out
    assert len(out.splitlines()) < 40
    assert "interrupts the ANE 499 times" in out
    assert "cut to fit" not in run(path, "--markdown").out
    markdown = run(path, "--markdown", "--show_ops").out
    assert len(markdown) < 65_536
    assert "cut to fit" in markdown
    assert "\ncoreml-compute-plan analytics.mil\n" in markdown  # The long table is last, so only it is cut.
    assert "<details><summary><code>Every op of analytics.mil" in markdown


@pytest.mark.parametrize(
    ("name", "graphs", "ops"),
    [("n", 900, 3), ("é@" * 3000, 40, 40), ("\x1b" * 9000, 9, 9)],
    ids=["many", "long", "escapes"],
)
def test_markdown_always_fits_and_says_what_it_cut(name, graphs, ops, tmp_path):
    out = run(saved(tmp_path, name, graphs, ops), "--markdown", "--show_ops").out
    assert len(out) < 65_536
    assert "cut to fit" in out
    assert out.splitlines()[2].startswith("Verdict:")
    assert "cut to fit" not in "".join(re.findall(r"<pre.*?</pre>", rendered(out), re.DOTALL))
    assert out.count("<details>") == out.count("</details>")


@pytest.mark.parametrize("form", [[], ["--markdown"]])
def test_however_many_causes_there_are_no_fix_is_withheld(form, tmp_path):
    kinds = ["acos", "atanh", "band_part", "cumsum", "lstm", "mod", "non_zero", "one_hot", "scatter", "tan"]
    (tmp_path / "m.mil").write_text(mil_text.program(*(f"{mil_text.TENSOR} y = {kind}(x = x)" for kind in kinds)))
    attention = run(tmp_path / "m.mil", "--json").attention
    assert run(tmp_path / "m.mil", *form).visible.count(" Fix: ") == len(attention) >= 9


def test_twelve_partitions_fit_on_a_screen_with_one_table(tmp_path):
    model = PTE / "twelve_partitions.pte"
    mac = Mac(tmp_path, refused=["cast"])
    static, planned = run(model).out, mac.run(model).out
    assert len(static.splitlines()) <= 40
    assert len(planned.splitlines()) <= 70
    assert (static.count("Op type"), planned.count("Op type")) == (1, 1)
    assert planned.count("===\n  ANE:     1 / 3 ( 33.3%)\n  CPU:     2 / 3 ( 66.7%)\n") == 12
    assert mac.run(model, "--markdown").out.count("<details>") == 2


def test_markdown_of_several_models_with_one_graph_keeps_the_device_lines(tmp_path):
    models = (builders.masked(), PTE / "no_delegate.pte")
    out = Mac(tmp_path, refused=["band_part"]).run(*models, "--markdown", "--show_non_ane").out
    assert "  ANE:     4 / 5 ( 80.0%)" in out
    assert "        1  ios18.band_part" in out


@pytest.mark.parametrize("form", [[], ["--markdown"]])
def test_the_machine_line_has_the_tools_version(form):
    version = run("--version").out.strip()
    assert re.search(rf"Machine: .*; {version}\n", run(EXAMPLE, *form).out)


def test_text_and_markdown_have_one_order_of_sections(tmp_path):
    mac = Mac(tmp_path, refused=["cumsum"])
    flags = [EXAMPLE, *BENCHMARK, "--baseline", EXAMPLE, "--no_regression", "--show_ops"]
    parts = ["Verdict:", "Gate ", "ANE:  ", "Op type ", "Unit Comparison", "Changes since", "Findings", "Machine:"]
    for out in (mac.run(*flags).out, mac.run(*flags, "--markdown").out):
        assert sorted(parts, key=out.index) == parts


def test_a_pte_of_one_partition_reads_like_a_package():
    out = run(PTE / "conv.pte").out
    assert out.lower().count("static check") == 1
    assert "partition" not in out


def test_a_fix_that_two_causes_share_is_given_once(tmp_path):
    out = Mac(tmp_path, refused=["shape"], prefer="CPU").run(CASES / "reports/ct2825_masked_mean.bad.mlpackage").out
    assert len(re.findall(r"\d\. An input's shape is a range", out)) == 2
    assert (out.count("Use fixed shapes"), out.count("The same as for")) == (1, 1)


@pytest.mark.parametrize(
    ("size", "text"), [(5, "5 bytes"), (1_000, "1.00 kB"), (999_900, "1.00 MB"), (12e9, "12.0 GB")]
)
def test_sizes_read_as_people_write_them(size, text, tmp_path):
    report = run(builders.masked(), "--json").json
    report["models"][0]["size_bytes"] = size
    (tmp_path / "saved.json").write_text(json.dumps(report))
    assert f"Model: {text};" in run(tmp_path / "saved.json").out
