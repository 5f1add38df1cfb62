"""The docs' calls for people who have only the file. Each runs as printed, and clears its finding."""

import importlib
import re

import coremltools as ct
import numpy as np
import pytest

from tests import builders
from tests.harness import ROOT, run

PAGE = (ROOT / "docs" / "causes.md").read_text(encoding="utf-8")
CALLS = {}
exec(re.search(r"## If you have only the file\n.*?```python\n(.*?)```", PAGE, re.DOTALL)[1], CALLS)


def after(call, model, tmp_path, *arguments):
    path = str(tmp_path / "changed.mlpackage")
    CALLS[call](ct.models.MLModel(str(model), skip_model_load=True), *arguments, path)
    return run(path, "--json")


def test_fixing_the_shapes_clears_the_range(tmp_path):
    assert run(builders.ranged(), "--json").names("suspects") == ["range shape"]
    result = after("fix_shapes", builders.ranged(), tmp_path, {"x": (8, 16)})
    assert (result.names("suspects"), result.ops[0]["shape"]) == ([], [8, 16])


def test_converting_again_clears_fp32_compute(tmp_path):
    assert run(builders.fp32(), "--json").attention == ["fp32 compute"]
    inputs = [ct.TensorType("x", (1, 3, 32, 32), np.float32)]
    assert after("compute_in_fp16", builders.fp32(), tmp_path, inputs).attention == []


def test_the_inputs_and_outputs_become_fp16(tmp_path):
    pytest.importorskip("coremltools", minversion="8.3")
    (graph,) = after("take_and_return_fp16", builders.fp32(), tmp_path).json["graphs"]
    assert (graph["inputs"][0]["dtype"], "fp16[" in graph["outputs"][0]) == ("fp16", True)


def test_the_weights_become_int8(tmp_path):
    # coremltools 8.2 imports its compression passes only along with PyTorch, which this test does without.
    importlib.import_module("coremltools.optimize.coreml._quantization_passes")
    (graph,) = after("quantise_to_int8", builders.vocabulary_head(), tmp_path).json["graphs"]
    assert graph["weights"] == ["8-bit, per channel"]
