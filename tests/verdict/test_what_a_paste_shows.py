"""What the reader of a paste sees: the verdict, the counts, and every fix."""

import re

import pytest

from tests import builders, mil_text
from tests.harness import BENCHMARK, CASES, EXAMPLE, Mac, case, run

MODELS = sorted(model for folder in ("paste", "pitfalls", "reports") for model in (CASES / folder).iterdir())


def table(result, title):
    """The rows of the Markdown table that has a column of this title."""
    (text,) = (text for text in re.findall(r"(?:^\|.*\n)+", result.out, re.MULTILINE) if f"| {title} |" in text)
    titles, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in text.splitlines())
    return [dict(zip(titles, row, strict=True)) for row in rows]


def sentences(verdict):
    return re.split(r"(?<=\.) (?=[A-Z])", verdict)


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.name)
def test_the_verdict_is_short_and_so_is_a_paste_with_nothing_to_attend_to(model, tmp_path):
    paste = run(model, "--markdown", "--save", tmp_path / "saved.json")
    findings = run(tmp_path / "saved.json", "--json").findings
    assert len(findings["verdict"].split()) <= 50
    assert len(sentences(findings["verdict"])) <= 3
    assert "static check" in findings["verdict"]
    if not findings["needs_attention"]:
        assert len(paste.visible.split()) <= 175


@pytest.mark.parametrize("settings", [{"refused": ["linear", "slice_update"]}, {"refused": "*"}, {}])
def test_a_measurement_adds_one_sentence_to_the_verdict(settings, tmp_path):
    verdict = Mac(tmp_path, **settings).run(case("llama_default"), *BENCHMARK, "--json").findings["verdict"]
    *answer, measurement = sentences(verdict)
    assert len(answer) <= 3
    assert len(" ".join(answer).split()) <= 50
    assert "1.00 ms" in measurement


def test_executorchs_llama_shows_its_counts_and_all_four_fixes():
    result = run(case("llama_default"), "--markdown")
    (counts,) = table(result, "Can run on the ANE")
    assert (counts["Ops"], counts["FLOPs"]) == ("152 of 187", "30.3%")
    assert result.visible.count("- Fix: ") == len(run(case("llama_default"), "--json").attention) == 4
    assert result.out.index("152 of 187") < result.out.index("| Op type") < result.out.index("- Fix: ")


def test_every_op_type_off_the_ane_is_in_sight_and_linked_to_its_finding():
    result = run(case("llama_default"), "--markdown")
    links = {row["Op type"]: row["Finding"] for row in table(result, "Op type") if row["Finding"]}
    refused = {op["type"] for op in run(case("llama_default"), "--json").ops if not op["ane_supported"]}
    assert links.keys() == refused
    assert (links["linear"], links["gather"], links["add"]) == ("2", "normal on CPU", "3, normal on CPU")
    assert "2. **Weights are compressed per block" in result.out
    assert result.out.index("| Op type") < result.out.index("<details>")


def test_a_plans_op_types_are_linked_too(tmp_path):
    result = Mac(tmp_path, refused=["band_part"]).run(builders.masked(), "--markdown")
    rows = {row["Op type"]: (row["ANE"], row["CPU"], row["Finding"]) for row in table(result, "Op type")}
    assert rows == {"linear": ("2", "0", ""), "relu": ("2", "0", ""), "band_part": ("0", "1", "1")}


def test_older_chips_have_a_row_only_where_they_differ():
    def rows(model):
        return [(row["Can run on the ANE"], row["Ops"]) for row in table(run(model, "--markdown"), "Ops")]

    assert rows(EXAMPLE.with_name("denoiser.pte")) == [("M3, M4", "16 of 18"), ("M1, M2", "15 of 18")]
    assert rows(builders.masked()) == [("M1, M2, M3, M4", "4 of 5")]


@pytest.mark.parametrize(
    ("kinds", "words"),
    [
        ("conv acos conv", "interrupts the ANE once"),
        ("conv acos relu acos conv", "interrupts the ANE once"),  # The work does not go back for a relu.
        ("acos conv acos conv acos conv acos", "interrupts the ANE 2 times"),
        ("wide conv wide conv wide conv wide conv", "interrupts the ANE 3 times"),
    ],
)
def test_a_cause_on_the_main_path_says_how_often_it_interrupts_the_ane(kinds, words, tmp_path):
    assert words in run(mil_text.chain(tmp_path / "m.mil", *kinds.split())).prose


def test_a_possible_findings_line_has_its_fix():
    lines = run(case("qwen77_stateful_decode.bad"), "--markdown").visible.splitlines()
    (line,) = (line for line in lines if "Possible" in line and "is a range" in line)
    assert line.endswith("Use fixed shapes.")


def test_a_minor_finding_is_named():
    lines = run(case("arcface_normalize.bad"), "--markdown").visible.splitlines()
    (line,) = (line for line in lines if "Minor:" in line)
    assert "Ops depend on a flexible shape (4 ops: shape, real_div, tile)" in line


def test_the_verdict_names_the_function_and_the_counts_are_each_functions_own():
    result = run(case("decode_fp32"), "--markdown")
    assert "none of the function decode can run" in result.visible
    assert {row["Function"]: row["FLOPs"] for row in table(result, "Ops")} == {"prefill": "100.0%", "decode": "0.0%"}


def test_a_refusal_at_a_shape_other_than_the_default_needs_attention(tmp_path):
    model = case("wave_enum_short_first")
    assert run(model, "--json").attention == Mac(tmp_path).run(model, "--json").attention == ["oversized axis"]
    assert "At the largest shape, x[1,1,480000]" in run(model).prose


def test_nothing_is_cleared_while_the_sizes_of_heavy_ops_are_unknown():
    result = run(case("wave_enum.mlmodelc"), "--markdown")
    assert "Verdict: Our static check can't tell whether" in result.visible
    assert table(result, "Ops")[0]["Ops"] == "at most 10 of 10"


@pytest.mark.parametrize(("flexible", "fixed"), [("pool_enum", "pool_fixed"), ("gru_range", "gru_fixed")])
def test_the_same_ops_matter_as_much_with_a_flexible_shape(flexible, fixed):
    assert run(case(flexible), "--json").attention == run(case(fixed), "--json").attention != []


def test_a_refused_op_type_is_counted_apart_from_the_ops_that_go_with_it():
    assert "reduce_argmax (1 op and 5 supporting ops" in run(case("one_argmax"), "--show_ops").prose
