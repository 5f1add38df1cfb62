"""What only older chips refuse, and the note that says so."""

import pytest

from tests import mil_text
from tests.harness import Mac, case, refusals, run
from tests.mil_text import TENSOR
from tests.static_check.helpers import check


@pytest.mark.parametrize(
    ("op", "shape", "chip"),
    [
        ("relu", [1, 8, 16384, 16384], None),
        ("relu", [1, 8, 16385, 4], "M4"),
        ("relu", [1, 65536], "M4"),
        ("relu", [1, 65536, 4, 4], None),
        ("conv", [1, 20000, 8], None),
        ("conv", [1, 8, 20000], "M4"),
        ("reshape", [1, 20000], None),
        ("cos", [4], "M3"),
        ("sin", [20000], "M4"),
        ("resample", [4], "M2"),
    ],
)
def test_the_chip_that_an_op_needs(op, shape, chip, tmp_path):
    tensor = f"tensor<fp16, {shape}>"
    assert check(tmp_path, f"{tensor} x", f"{tensor} y = {op}(x = x)").ops[0]["needs_chip"] == chip


@pytest.mark.parametrize(
    ("chip", "refused", "needs", "causes"),
    [
        ("Apple M4", [], "M3", []),
        ("Apple M2 Pro", [], None, []),  # Core ML's word overrules ours.
        ("Apple M2 Pro", ["sin"], "M3", ["needs a newer chip"]),
    ],
)
def test_chips_beside_a_plan(chip, refused, needs, causes, tmp_path):
    model = mil_text.compiled(tmp_path / "m", mil_text.program(f"{TENSOR} a = relu(x = x)", f"{TENSOR} y = sin(x = a)"))
    result = Mac(tmp_path, sysctl={"machdep.cpu.brand_string": chip}, refused=refused).run(model, "--json")
    assert result.ops[1]["needs_chip"] == needs
    assert [cause["name"] for cause in refusals(result)] == causes
    assert bool(result.notes("Older chips")) == bool(needs and not causes)


def test_a_chip_note_shows_the_tensor_at_fault(tmp_path):
    text = mil_text.program("tensor<fp16, [1, 300]> y = topk(x = x)", inputs="tensor<fp16, [1, 20000]> x")
    model = mil_text.compiled(tmp_path / "m", text)
    static = run(model, "--json")
    assert "Its input is fp16[1,20000]" in static.notes("Older chips")[0]


def test_on_older_chips_a_linear_is_limited_in_its_input_alone():
    (note,) = run(case("wide_input_linear"), "--json").notes("Older chips")
    assert "Split this layer's input" in note
    assert "add the results" in note
    assert "outputs of at most" not in note
    assert run(case("wide_output_linear"), "--json").notes() == []


def test_a_matmul_whose_input_is_too_long_for_older_chips_has_its_input_split():
    (note,) = run(case("arcface_normalize.bad"), "--json").notes("Older chips")
    assert "Split this layer's input" in note
    assert "An input of 25,088 makes 2 pieces" in note


def test_an_output_that_is_too_long_only_in_its_last_cast_is_to_be_fp16():
    (note,) = run(case("head_fp32_out"), "--json").notes("Older chips")
    assert "Ask for an fp16 output" in note
    assert run(case("head_fp16_out"), "--json").notes("Older chips") == []
