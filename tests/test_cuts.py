"""A cut is a valid model: coremltools loads and validates cuts of the sample models, made at seeded random ops."""

import random
import shutil

import pytest
from coremltools.converters.mil.frontend.milproto.load import load

from tests import builders
from tests.double import fake_checks
from tests.harness import PTE, case, run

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
    count = sum(not op.type.startswith(("const", "classify")) for op in ops)
    for kept_count in choose.sample(range(1, count + 1), min(count, 5)):
        cut = builders.cut(package, name, kept_count, tmp_path / f"{kept_count}.mlpackage")
        with builders.editing(cut) as spec:
            fake_checks.check_program(spec)
            program = load(spec, spec.specificationVersion, str(cut / "Data/com.apple.CoreML/weights"))
        program.validate()
        block = spec.mlProgram.functions[name].block_specializations[function.opset]
        kept = [op for op in block.operations if not op.type.startswith("const")]
        assert kept[:kept_count] == [op for op in ops if not op.type.startswith("const")][:kept_count]
        assert {op.type for op in kept[kept_count:]} <= {"cast"}
        assert program.functions[name].outputs
