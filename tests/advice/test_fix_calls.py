"""The script's advice: every call in a fix runs as printed, and docs/causes.md has every name and snippet."""

import importlib
import inspect
import re
import shutil

import coremltools as ct
import numpy as np
import pytest
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import get_new_symbol, types

import coreml_compute_plan as script
from tests import builders
from tests.harness import ROOT, run

# ExecuTorch calls many deprecated functions of PyTorch and Python.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

PAGE = (ROOT / "docs" / "causes.md").read_text(encoding="utf-8")


def objects_in(value):
    """A value, and everything inside its collections and its fixes."""
    yield value
    if isinstance(value, dict):
        value = [*value, *value.values()]
    elif isinstance(value, script.Advice):
        value = value.fixes
    if isinstance(value, (list, tuple, set, frozenset)):
        for item in value:
            yield from objects_in(item)


def in_backticks(text):
    return re.findall(r"`([^`]+)`", text)


OBJECTS = list(objects_in([value for name, value in vars(script).items() if not name.startswith("__")]))
ADVICE = {one for one in OBJECTS if isinstance(one, script.Advice)}
FIXES = {one for one in OBJECTS if isinstance(one, script.Fix)}
CODE = {code for fix in FIXES for text in (fix.text, fix.pte_text, fix.worked) for code in in_backticks(text)}
CALLS = {code for code in CODE if re.search(r"\bct\.|CoreML|convert_to|granularity|backend\.", code)}
TESTED_CALLS = set()


def calls(pattern):
    """The calls that start with a pattern. There must be one, or their test would silently stop testing."""
    found = sorted(code for code in CALLS if re.match(pattern, code))
    assert found, f"No fix has a call like {pattern}"
    TESTED_CALLS.update(found)
    return found


def each_call(pattern):
    return pytest.mark.parametrize("call", calls(pattern))


def evaluate(code, **names):
    return eval(code, {"ct": ct, **names})


def keywords(code, **names):
    """What `name=value` passes to a function."""
    return evaluate(f"dict({code})", **names)


def check(model, folder):
    path = folder / "checked.mlpackage"
    model.save(str(path))
    return run(path, "--static", "--json")


# -- The data and the page


def test_the_walk_reaches_advice_however_it_is_held():
    names = {advice.name for advice in ADVICE}
    assert names >= {"edge ops", "reversed slice", "acos op", "needs an M3", "compute_units=cpu_only"}
    assert set(script.FP32.fixes) <= FIXES


def test_every_fix_says_what_becomes_of_the_outputs():
    assert [fix.text for fix in FIXES if not ("outputs" in fix.outputs and fix.outputs.endswith("."))] == []


def test_every_snippet_that_a_fix_names_is_on_the_page():
    rewrites = PAGE.split("\n## Rewrites\n")[1]
    headings = re.findall(r"^### (.+)\n\n```python\n", rewrites, re.MULTILINE)
    assert {fix.code for fix in FIXES if fix.code} == set(headings)


def test_every_name_is_on_the_page():
    names = [*(advice.name for advice in ADVICE), *script.REFUSED_OPS]
    assert sorted(name for name in names if f"`{name}`" not in PAGE) == []


def test_every_link_within_the_page_leads_to_a_heading():
    headings = re.findall(r"^#+ (.+)", PAGE, re.MULTILINE)
    anchors = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
    assert set(re.findall(r"\]\(#(.+?)\)", PAGE)) - anchors == set()


def test_every_call_has_a_test():
    assert CALLS == TESTED_CALLS


# -- coremltools


# Without scikit-learn, coremltools can palettise only a group of 10,000 weights or more. A group is 32 rows.
WIDTH = 320
LAYERS = 4


def layers(x):
    for weight in builders.weight(LAYERS, WIDTH, WIDTH, dtype=np.float32):
        x = mb.relu(x=mb.linear(x=x, weight=weight))
    return x


def convert(rows=1, **options):
    return builders.convert(layers, builders.spec(rows, WIDTH, dtype=types.fp32), **options)


@each_call(r"ct\.optimize\.coreml\.Op\w+Config\(")
def test_a_compression_config_compresses_per_channel(call, tmp_path):
    # coremltools 8.2 imports its compression passes only along with PyTorch, which this test does without.
    importlib.import_module("coremltools.optimize.coreml._quantization_passes")
    config = evaluate(call)
    optimize = ct.optimize.coreml
    is_palette = isinstance(config, optimize.OpPalettizerConfig)
    compress = optimize.palettize_weights if is_palette else optimize.linear_quantize_weights
    compressed = compress(convert(), optimize.OptimizationConfig(config))
    (block,) = compressed.get_spec().mlProgram.functions["main"].block_specializations.values()
    assert sum(op.type.startswith("constexpr_") for op in block.operations) == LAYERS
    assert check(compressed, tmp_path).names("causes") == []


@each_call(r"ct\.models\.utils\.bisect_model\(")
def test_bisect_model_writes_two_halves(call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    convert().save("model.mlpackage")
    evaluate(call)
    shutil.rmtree("model.mlpackage")
    halves = run(tmp_path, "--static", "--json").json["graphs"]
    first, second = (sum(op["type"] == "linear" for op in half["ops"]) for half in halves)
    assert first + second == LAYERS
    assert min(first, second) > 0


@each_call(r"outputs=")
def test_an_fp16_output_needs_no_cast(call, tmp_path):
    torch = pytest.importorskip("torch")  # coremltools ignores `outputs` for a program that is written in MIL.
    traced = torch.jit.trace(torch.nn.Linear(8, 20_000).eval(), torch.ones(1, 8))
    options = {"inputs": [ct.TensorType(shape=(1, 8), dtype=np.float32)], "minimum_deployment_target": ct.target.iOS16}
    in_fp32 = ct.convert(traced, **options, outputs=[ct.TensorType(dtype=np.float32)])
    (note,) = check(in_fp32, tmp_path).notes("Older chips")
    assert call in note
    assert check(ct.convert(traced, **options, **keywords(call, np=np)), tmp_path).notes("Older chips") == []


@each_call(r"ct\.ImageType$")
def test_an_output_can_be_an_image(call):
    assert "outputs" in inspect.signature(ct.convert).parameters
    assert evaluate(call)(name="picture").color_layout == ct.colorlayout.RGB


@each_call(r"compute_precision=")
def test_the_precision_clears_fp32_compute(call, tmp_path):
    assert check(convert(compute_precision=ct.precision.FLOAT32), tmp_path).names("causes") == ["fp32 compute"]
    assert check(convert(**keywords(call)), tmp_path).names("causes") == []


@each_call(r"convert_to=")
def test_convert_to_gives_an_ml_program_in_fp16(call, tmp_path):
    program = mb.program(input_specs=[builders.spec(1, WIDTH, dtype=types.fp32)])(layers)
    result = check(ct.convert(program, skip_model_load=True, **keywords(call)), tmp_path)
    assert [op["dtype"] for op in result.ops if op["type"] == "linear"] == ["fp16"] * LAYERS


@each_call(r"compute_units=")
def test_a_model_loads_with_the_compute_units(call):
    model = ct.models.MLModel(str(builders.masked()), skip_model_load=True, **keywords(call))
    assert model.compute_unit == ct.ComputeUnit.CPU_AND_NE


@each_call(r"ct\.EnumeratedShapes$")
def test_enumerated_shapes_replace_a_range(call, tmp_path):
    shapes = evaluate(call)([(1, WIDTH), (8, WIDTH)])
    model = convert(get_new_symbol(), inputs=[ct.TensorType("x", shapes)])
    assert check(model, tmp_path).names("suspects") == ["enumerated shapes"]


@each_call(r"ct\.convert$")
def test_convert_takes_the_keyword_that_a_fix_gives_it(call):
    for fix in (fix for fix in FIXES if call in in_backticks(fix.text)):
        (keyword,) = re.findall(r"`(\w+)=", fix.text)
        assert keyword in inspect.signature(evaluate(call)).parameters


def test_the_names_that_find_the_op_exist():
    pytest.importorskip("coremltools", minversion="8.3")
    names = set(in_backticks(script.WRONG_OUTPUTS.fixes[0].text)) - {"--bisect"}
    (module_name,) = (name for name in names if "." in name)
    classes = [getattr(importlib.import_module(module_name), name) for name in names if name != module_name]
    assert classes
    assert all(hasattr(one, "find_failing_ops") for one in classes)


# -- ExecuTorch


class Exporter:
    """Exports two linear layers to a .pte, and runs the static check on it."""

    def __init__(self, folder):
        import torch
        from executorch.backends.apple.coreml.compiler import CoreMLBackend
        from executorch.backends.apple.coreml.partition import CoreMLPartitioner

        self.path = folder / "model.pte"
        self.torch = torch
        self.backend = CoreMLBackend
        self.partitioner = CoreMLPartitioner
        self.model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 64)).eval()

    def evaluate(self, code):
        return evaluate(code, CoreMLBackend=self.backend, CoreMLPartitioner=self.partitioner)

    def program(self, **options):
        return self.torch.export.export(self.model, (self.torch.ones(4, 64),), **options)

    def ios18_specs(self, **options):
        return self.backend.generate_compile_specs(minimum_deployment_target=ct.target.iOS18, **options)

    def check(self, partitioner, programs=None):
        from executorch.exir import to_edge_transform_and_lower

        lowered = to_edge_transform_and_lower(programs or self.program(), partitioner=[partitioner])
        self.path.write_bytes(lowered.to_executorch().buffer)
        return run(self.path, "--static", "--json")

    def check_specs(self, specs, programs=None):
        return self.check(self.partitioner(compile_specs=specs), programs)


@pytest.fixture
def exporter(tmp_path, monkeypatch):
    pytest.importorskip("executorch")
    monkeypatch.chdir(tmp_path)  # ExecuTorch writes its temporary models into the working directory.
    return Exporter(tmp_path)


@each_call(r"CoreMLBackend\.generate_compile_specs\(compute_precision=")
def test_the_compile_specs_clear_fp32_compute(call, exporter):
    fp32 = exporter.backend.generate_compile_specs(compute_precision=ct.precision.FLOAT32)
    assert exporter.check_specs(fp32).names("causes") == ["fp32 compute"]
    assert exporter.check_specs(exporter.evaluate(call)).names("causes") == []


@each_call(r"CoreMLBackend\.generate_compile_specs\(compute_unit=")
def test_the_compile_specs_allow_the_ane(call, exporter):
    cpu_only = exporter.backend.generate_compile_specs(compute_unit=ct.ComputeUnit.CPU_ONLY)
    assert exporter.check_specs(cpu_only).names("causes") == ["compute_units=cpu_only"]
    assert exporter.check_specs(exporter.evaluate(call)).names("causes") == []


@pytest.mark.parametrize("units", script.UNITS)
def test_the_compile_specs_take_every_setting_that_a_benchmark_can_recommend(units, exporter):
    specs = exporter.evaluate(f"{script.COMPILE_SPECS}(compute_unit=ct.ComputeUnit.{units.upper()})")
    assert {spec.key: spec.value for spec in specs}["compute_units"] == units.encode()


@each_call(r"CoreMLPartitioner\(lower_full_graph")
def test_the_partitioner_leaves_no_step_outside(call, exporter):
    skipping = exporter.partitioner(skip_ops_for_coreml_delegation=["aten.relu.default"])
    assert exporter.check(skipping).notes("The model runs")
    assert not exporter.check(exporter.evaluate(call)).notes("The model runs")


@each_call(r"CoreMLPartitioner\(take_over_mutable_buffer")
def test_the_partitioner_makes_a_cache_a_state(call, exporter):
    torch = exporter.torch

    class Cached(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", torch.zeros(8, 64))

        def forward(self, row):
            self.cache.add_(row)
            return self.cache.relu()

    def steps(**options):
        partitioner = exporter.partitioner(compile_specs=exporter.ios18_specs(), **options)
        result = exporter.check(partitioner, torch.export.export(Cached(), (torch.ones(1, 64),)))
        return [step["name"] for step in result.json["methods"][0]["steps"]]

    assert "aten::copy_" in steps(take_over_mutable_buffer=False)
    assert steps(**keywords(call.removeprefix("CoreMLPartitioner(").removesuffix(")"))) == ["CoreMLBackend"]


@each_call(r"CoreMLBackend\.generate_enumerated_shapes_compile_spec$")
def test_the_enumerated_shapes_spec_replaces_a_range(call, exporter):
    program = exporter.program(dynamic_shapes=[{0: exporter.torch.export.Dim("rows", min=2, max=8)}])
    specs = [*exporter.ios18_specs(), exporter.evaluate(call)(program, {"input": [[4, 64], [8, 64]]})]
    result = exporter.check(exporter.partitioner(compile_specs=specs, lower_full_graph=True), program)
    assert result.names("suspects") == ["enumerated shapes"]


@each_call(r"CoreMLBackend\.generate_multimethod_weight_sharing_strategy_compile_spec$")
def test_the_sharing_strategy_gives_each_method_a_model_of_its_own(call, exporter):
    from executorch.backends.apple.coreml.compiler.coreml_preprocess import MULTIMETHOD_WEIGHT_SHARING_STRATEGY

    def is_multifunction(strategy):
        specs = [*exporter.ios18_specs(), exporter.evaluate(call)(MULTIMETHOD_WEIGHT_SHARING_STRATEGY[strategy])]
        result = exporter.check_specs(specs, {"prefill": exporter.program(), "decode": exporter.program()})
        return [graph["multifunction"] for graph in result.json["graphs"]]

    (fix,) = (fix for fix in FIXES if call in fix.pte_text)
    (strategy,) = filter(str.isupper, in_backticks(fix.pte_text))
    assert is_multifunction("POSITIONAL") == [True, True]
    assert is_multifunction(strategy) == [False, False]


@each_call(r'"granularity":')
def test_the_quantizer_config_clears_per_block_weights(call, exporter):
    per_block = {"mode": "linear_symmetric", "dtype": "int4", "granularity": "per_block", "block_size": 32}
    per_channel = per_block | evaluate(f"{{{call}}}")
    old = exporter.check_specs(exporter.ios18_specs(op_linear_quantizer_config=per_block))
    new = exporter.check_specs(exporter.ios18_specs(op_linear_quantizer_config=per_channel))
    assert old.names("causes") == ["per-block weights"]
    assert new.names("causes") == []


@each_call(r"granularity=PerAxis")
def test_torchao_quantises_per_channel(call, exporter):
    from torchao.quantization import IntxWeightOnlyConfig, PerAxis, quantize_

    config = IntxWeightOnlyConfig(weight_dtype=exporter.torch.int4, **keywords(call, PerAxis=PerAxis))
    quantize_(exporter.model, config)
    result = exporter.check_specs(exporter.ios18_specs())
    (graph,) = result.json["graphs"]
    assert any("per channel" in storage for storage in graph["weights"])
    assert result.names("causes") == []


@each_call(r"backend\.coreml\.")
def test_export_llm_knows_the_settings(call):
    """This only parses them, since export_llm needs a checkpoint to go further."""
    pytest.importorskip("executorch")
    from executorch.extension.llm.export.config.llm_config import LlmConfig
    from omegaconf import OmegaConf

    settings = OmegaConf.from_dotlist(call.split())
    config = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(LlmConfig), settings))
    assert {name: getattr(config.backend.coreml, name) for name in settings.backend.coreml} == settings.backend.coreml
