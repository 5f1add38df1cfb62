"""What predict is given: made-up inputs, --shape and --inputs. One worker under --power is enough to see it."""

import numpy as np
import pytest

from tests import builders
from tests.harness import BENCHMARK, PTE, Mac, run


def fed(mac):
    return mac.calls("predict")[-1]["inputs"]


def test_every_kind_of_input_is_one_that_predict_takes(tmp_path):
    pytest.importorskip("PIL")
    mac = Mac(tmp_path)
    assert mac.run(builders.every_input(), "--power", "--shape", "left=4").status == 0
    kinds = {name: facts.get("dtype") or facts.get("mode") or facts["type"] for name, facts in fed(mac).items()}
    assert list(kinds.values())[:4] == ["float", "int", "str", "dict"]
    assert [kinds[name] for name in ("half", "double", "whole", "byte")] == ["float32", "float64", "int32", "int32"]
    assert [kinds[name] for name in ("grey", "rgb", "bgr", "grey16")] == ["L", "RGB", "RGB", "F"]
    assert fed(mac)["right"]["shape"] == [5]


def test_token_ids_stay_in_the_table_and_masks_are_ones(tmp_path):
    mac = Mac(tmp_path)
    mac.run(builders.tokens(), "--power")
    ranges = {name: (facts["min"], facts["max"]) for name, facts in fed(mac).items()}
    assert 0 <= ranges["input_ids"][0] < ranges["input_ids"][1] < 10
    assert (ranges["attention_mask"], ranges["position"]) == ((1, 1), (0, 0))


def test_states_and_functions_are_passed(tmp_path):
    mac = Mac(tmp_path)
    assert mac.run(PTE / "stateful.pte", builders.multifunction(), "--power").status == 0
    assert [call["function"] for call in mac.calls("load")] == ["", "prefill", "decode"]


def test_shape_applies_where_it_fits_and_is_printed(tmp_path):
    out = Mac(tmp_path).run(builders.ranged(), builders.masked(), "--power", "--shape", "x=33,16").out
    assert "ranged.mlpackage, under CPU_AND_NE with x[33,16]" in out
    assert "masked.mlpackage, under CPU_AND_NE with x[1,16,16]" in out


def test_given_inputs_are_converted_and_the_rest_are_made(tmp_path):
    np.savez(tmp_path / "in.npz", input_ids=np.full((1, 6), 7, np.int64), attention_mask=np.zeros((1, 6), bool))
    mac = Mac(tmp_path)
    assert mac.run(builders.tokens(), "--power", "--inputs", tmp_path / "in.npz").status == 0
    assert [(facts["dtype"], facts["max"]) for facts in fed(mac).values()] == [("int32", 7), ("int32", 0), ("int32", 0)]


@pytest.mark.parametrize("shape", ["x=65,16", "x=4", "y=4,16"])
def test_a_wrong_shape_lists_what_the_model_takes_before_any_work(shape, tmp_path):
    mac = Mac(tmp_path)
    result = mac.run(builders.ranged(), *BENCHMARK, "--shape", shape)
    assert (result.status, mac.calls("compile")) == (1, [])
    assert f"--shape {shape} fits no input. The model takes: x fp16[4,16] (range [1..64,16])." in result.err


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"input_ids": np.zeros((1, 7))}, "takes: input_ids int32[1,6]"),
        ({"input_ids": np.full((1, 6), 0.5)}, "input_ids float64[1,6] fits no input"),
        ({"input_ids": np.full((1, 6), 2**40)}, "fits no input"),
        ({"ids": np.zeros((1, 6))}, "fits no input"),
        ({"input_ids": np.array([None])}, "is not an .npz of arrays"),
    ],
)
def test_wrong_inputs_are_refused(arrays, words, tmp_path):
    np.savez(tmp_path / "in.npz", **arrays)
    result = run(builders.tokens(), "--benchmark", "--inputs", tmp_path / "in.npz")
    assert result.status == 1
    assert words in result.err


def test_enumerated_shapes_that_do_not_pair_are_refused():
    result = run(builders.every_input(), "--benchmark", "--shape", "left=4", "--shape", "right=3")
    assert result.status == 1
    assert "go in pairs" in result.err
