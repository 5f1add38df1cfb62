"""A cut is a valid model: coremltools loads and validates cuts of the sample models, made at seeded random ops."""

import random
import shutil

import coremltools as ct
import numpy as np
import pytest
from coremltools.converters.mil.frontend.milproto.load import load

from coreml_compute_plan import Cutter, Files, SpecReader, WeightPacker
from tests import builders
from tests.double import fake_checks
from tests.harness import PTE, Mac, case, run

PACKAGES = [
    builders.tokens,
    builders.loop,
    builders.image,
    builders.classifier,
    builders.ranged,
    builders.multifunction,
]
FILES = [*(PTE / f"{name}.pte" for name in ("stateful", "conv", "enumerated_shapes", "two_methods_shared"))]
FILES += [case(name) for name in ("llama_default", "cache_by_index", "gru_fixed")]


@pytest.mark.parametrize("model", PACKAGES + FILES, ids=lambda model: getattr(model, "name", None) or model.__name__)
def test_coremltools_loads_and_validates_each_cut(model, tmp_path):
    package = model() if callable(model) else model
    if package.suffix == ".pte":
        run(package, "--extract", tmp_path / "out")
        package = min((tmp_path / "out").iterdir())
    choose = random.Random(package.name)
    with builders.editing(shutil.copytree(package, tmp_path / "whole.mlpackage")) as whole:
        name = choose.choice(sorted(whole.mlProgram.functions))
    function = whole.mlProgram.functions[name]
    ops = function.block_specializations[function.opset].operations
    read = SpecReader.read_package(Files.of(package))
    counts = list(Cutter.endings(next(function for function in read.functions if function.name == name)).values())
    for kept_count in choose.sample(counts, min(len(counts), 5)):
        cut = shutil.copytree(package, tmp_path / f"{kept_count}.mlpackage")
        (cut / read.header).write_bytes(Cutter(cut / read.header, name).cut(kept_count))
        with builders.editing(cut) as spec:
            fake_checks.check_program(spec)
            program = load(spec, spec.specificationVersion, str(cut / "Data/com.apple.CoreML/weights"))
        program.validate()
        block = spec.mlProgram.functions[name].block_specializations[function.opset]
        kept = [op for op in block.operations if not op.type.startswith("const")]
        assert kept[:kept_count] == [op for op in ops if not op.type.startswith("const")][:kept_count]
        assert {op.type for op in kept[kept_count:]} <= {"cast"}
        assert program.functions[name].outputs
        assert (list(program.functions), kept[-1].type != "write_state") == ([name], True)
        WeightPacker(cut, read).pack()
        with builders.editing(cut) as spec:
            packed = load(spec, spec.specificationVersion, str(cut / "Data/com.apple.CoreML/weights"))
        for before, after in zip(constants(program, name), constants(packed, name), strict=True):
            np.testing.assert_array_equal(before, after)


def constants(program, function):
    ops = program.functions[function].operations
    return [value.val for op in ops for value in op.get_flattened_inputs() if value.val is not None]


def test_the_kept_cut_of_an_early_op_in_a_llama_is_a_small_part_of_it(tmp_path):
    model = case("llama_default")
    output = next(op["output"] for op in run(model, "--json").ops if op["type"] == "linear")
    fault = {"do": "abort", "stage": "plan", "units": "CPU_AND_NE", "op": output}
    Mac(tmp_path, faults=[fault]).run(model, "--bisect", "--extract", tmp_path / "out")
    (cut,) = (tmp_path / "out").glob("*.cut.mlpackage")
    assert Files.of(cut).size < 0.4 * model.stat().st_size  # The table of tokens is a third of so tiny a Llama.
    assert ct.models.MLModel(str(cut), skip_model_load=True).get_spec().description.output
