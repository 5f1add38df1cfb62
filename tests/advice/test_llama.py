"""ExecuTorch's own LLM exports: the cache write, the exporters' flags, and the docs' walk-through."""

import importlib.util
import os
import re
import subprocess
import sys

import pytest

from tests import mil_text
from tests.harness import ROOT, Mac, case, refusals, run, run_mil

CACHE = "tensor<fp16, [1, 64, 32]>"
WRITE = f"{CACHE} {{}} = slice_update(x = {{}}, begin = start, update = row)"
START = "tensor<int32, [3]> start = concat(values = (int32(0), at, int32(0)))"
INPUTS = f"{CACHE} a, tensor<fp16, [1, 1, 32]> row, tensor<int32, [1]> at"


@pytest.mark.parametrize("is_planned", [False, True])
def test_export_llamas_cache_write_is_called_that_and_gets_the_fixes_that_clear_it(is_planned, tmp_path):
    runner = Mac(tmp_path, refused=["slice_update"]).run if is_planned else run
    (cause,) = refusals(runner(case("llama_ane"), "--json"))
    assert "Main cause: a cache is written" in run(case("llama_ane")).prose
    for words in ("export_static_llm_coreml.py", "one-hot", "take_over_mutable_buffer=True"):
        assert words in cause["fix"]


def test_the_exporter_for_the_ane_is_quiet():
    assert run(case("llama_static"), "--json").attention == []


@pytest.mark.parametrize(
    ("statements", "is_cache_write"),
    [
        ([WRITE.format("y", "a")], True),
        (
            [f"{CACHE} b = cast(x = a)", WRITE.format("c", "b"), WRITE.format("d", "c"), f"{CACHE} y = cast(x = d)"],
            True,
        ),
        ([f'{CACHE} y = scatter(data = a, indices = at, updates = row, mode = string("update"))'], True),
        ([f'{CACHE} y = scatter(data = a, indices = at, updates = row, mode = string("add"))'], False),
        ([WRITE.format("b", "a"), f"{CACHE} y = relu(x = b)"], False),  # It is not given back.
        ([f"{CACHE} b = relu(x = a)", WRITE.format("y", "b")], False),  # It was not taken.
    ],
)
def test_a_cache_write_is_told_by_its_structure(statements, is_cache_write, tmp_path):
    result = run_mil(tmp_path, mil_text.program(START, *statements, inputs=INPUTS))
    fixes = [cause["fix"] for cause in refusals(result)]
    assert any("one_hot" in fix for fix in fixes) == is_cache_write
    assert not any("ExecuTorch" in fix for fix in fixes)  # This is no .pte.


def test_a_fix_names_its_flag_in_the_exporters():
    result = run(case("llama_default"), "--json")
    assert "--coreml-compute-units cpu_and_ne" in result.named("causes", "compute_units=cpu_only")["fix"]
    for flag in ("--coreml-quantize c4w", "backend.coreml.quantize=c4w", "--linear_quantize c4w"):
        assert flag in result.named("causes", "per-block weights")["fix"]


def test_the_advice_for_copies_does_not_pass_whole_caches_in_and_out():
    (note,) = run(case("llama_ane"), "--json").notes("The model runs 4 steps")
    assert "return only what changed" in note
    assert "as an input and an output" not in note


@pytest.mark.skipif(not importlib.util.find_spec("executorch"), reason="needs ExecuTorch")
def test_the_walk_through_ends_with_nothing_to_attend_to(tmp_path):
    page = (ROOT / "docs" / "causes.md").read_text(encoding="utf-8")
    section = page.split("\n## Export a Llama\n")[1].split("\n## ")[0]
    for name, code in re.findall(r"```python\n# (\S+\.py)\n(.*?)```", section, re.DOTALL):
        (tmp_path / name).write_text(code)
    (tmp_path / "coreml_compute_plan.py").symlink_to(ROOT / "coreml_compute_plan.py")
    path = os.pathsep.join([os.path.dirname(sys.executable), os.defpath])
    script = "".join(re.findall(r"```sh\n(.*?)```", section, re.DOTALL))
    subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=os.environ | {"PATH": path}, check=True)
    attention = {model.stem: run(model, "--json").attention for model in tmp_path.glob("*.pte")}
    assert len(attention.pop("default")) == 4
    assert attention == {"static": [], "ane": []}
