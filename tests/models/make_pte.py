"""Export .pte test models with ExecuTorch and record what ExecuTorch's own reader finds in them.

Usage: make_pte.py {small|large} OUT_DIR     (needs torch 2.13.0, executorch 1.4.1, transformers; their bin/ on PATH)
Writes OUT_DIR/NAME.pte and OUT_DIR/expected.json.
"""

import hashlib
import json
import sys
import tempfile
from pathlib import Path

import coremltools as ct
import torch
from executorch.backends.apple.coreml import executorchcoreml
from executorch.backends.apple.coreml.compiler import CoreMLBackend
from executorch.backends.apple.coreml.compiler.coreml_preprocess import MULTIMETHOD_WEIGHT_SHARING_STRATEGY as Sharing
from executorch.backends.apple.coreml.partition import CoreMLPartitioner
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.exir.schema import DelegateCall, KernelCall
from torch import nn
from torch.export import Dim, export

torch.manual_seed(0)
specs = CoreMLBackend.generate_compile_specs
IOS18 = dict(minimum_deployment_target=ct.target.iOS18)


class Conv(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)

    def forward(self, x):
        return self.b(self.a(x).relu()).mean((2, 3))


class Chain(nn.Module):
    """Linear layers with `between` after each but the last."""

    def __init__(self, *between, width=16):
        super().__init__()
        self.between = between
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(len(between) + 1))

    def forward(self, x):
        for layer, f in zip(self.layers, self.between, strict=False):
            x = f(layer(x))
        return self.layers[-1](x)


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(16, 16)
        self.register_buffer("cache", torch.zeros(1, 16))

    def forward(self, x):
        self.cache.add_(self.proj(x))
        return self.cache * 2


def coreml(skip=(), extra=(), full=False, **kw):
    return CoreMLPartitioner(
        compile_specs=specs(**kw) + list(extra), skip_ops_for_coreml_delegation=list(skip), lower_full_graph=full
    )


def ep(module, *shape, **kw):
    return export(module.eval(), (torch.randn(*shape),), **kw)


def lower(programs, partitioners, **config):
    edge = to_edge_transform_and_lower(programs, partitioner=partitioners)
    return edge.to_executorch(ExecutorchBackendConfig(**config)).buffer


def two_methods(strategy, model, skip=(), names=("prefill", "decode")):
    extra = [CoreMLBackend.generate_multimethod_weight_sharing_strategy_compile_spec(strategy)]
    programs = {name: ep(model, rows, 16) for name, rows in zip(names, (8, 1, 4), strict=False)}
    return lower(programs, [coreml(skip, extra, **IOS18)])


def flexible(enumerate_shapes):
    program = ep(Chain(torch.relu), 4, 16, dynamic_shapes=({0: Dim("rows", min=2, max=64)},))
    if not enumerate_shapes:
        return lower(program, [coreml(**IOS18)])
    shapes = CoreMLBackend.generate_enumerated_shapes_compile_spec(program, {"x": [[4, 16], [8, 16], [64, 16]]})
    return lower(program, [coreml(extra=[shapes], full=True, **IOS18)])


def quantized_llm(granularity, compute_unit, names=("prefill", "decode")):
    """Two methods that share int4 weights across three partitions, as LLM exports do."""
    int4 = {"mode": "linear_symmetric", "dtype": "int4", "granularity": granularity, "block_size": 32}
    model = Chain(torch.tanh, torch.tanh, width=64)
    programs = {name: ep(model, rows, 64) for name, rows in zip(names, (8, 1), strict=False)}
    return lower(programs, [coreml([TANH], compute_unit=compute_unit, op_linear_quantizer_config=int4, **IOS18)])


def distilgpt2():
    from transformers import AutoModelForCausalLM

    class Logits(nn.Module):
        def __init__(self):
            super().__init__()
            self.lm = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", attn_implementation="eager")

        def forward(self, ids):
            return self.lm(ids, use_cache=False).logits

    return lower(export(Logits().eval(), (torch.randint(0, 999, (1, 64)),)), [coreml(**IOS18)])


SIGMOID, TANH = "aten.sigmoid.default", "aten.tanh.default"
SETS = {
    "small": {
        "conv": lambda: lower(ep(Conv(), 1, 3, 32, 32), [coreml()]),
        "conv_inline": lambda: lower(ep(Conv(), 1, 3, 32, 32), [coreml()], extract_delegate_segments=False),
        "conv_fp32_gpu": lambda: lower(
            ep(Conv(), 1, 3, 32, 32),
            [coreml(compute_unit=ct.ComputeUnit.CPU_AND_GPU, compute_precision=ct.precision.FLOAT32)],
        ),
        "three_partitions": lambda: lower(ep(Chain(torch.sigmoid, torch.tanh), 4, 16), [coreml([SIGMOID, TANH])]),
        "twelve_partitions": lambda: lower(ep(Chain(*[torch.tanh] * 11), 4, 16), [coreml([TANH])]),
        "coreml_and_xnnpack": lambda: lower(ep(Chain(torch.sigmoid), 4, 16), [coreml([SIGMOID]), XnnpackPartitioner()]),
        "xnnpack_only": lambda: lower(ep(Chain(torch.relu), 4, 16), [XnnpackPartitioner()]),
        "no_delegate": lambda: lower(ep(Chain(torch.relu), 4, 16), []),
        "two_methods_shared": lambda: two_methods(Sharing.POSITIONAL, Chain(torch.relu)),
        "two_methods_separate": lambda: two_methods(Sharing.DISABLED, Chain(torch.relu)),
        "llm_int4_cpu_only": lambda: quantized_llm("per_block", ct.ComputeUnit.CPU_ONLY),
        "stateful": lambda: lower(ep(Cache(), 1, 16), [coreml(**IOS18)]),
        "range_shape": lambda: flexible(False),
        "enumerated_shapes": lambda: flexible(True),
    },
    "large": {
        "distilgpt2": distilgpt2,
        "big": lambda: lower(ep(Chain(*[torch.relu] * 33, width=4096), 1, 4096), [coreml(**IOS18)]),
    },
}


def describe(data):
    pte = deserialize_pte_binary(data)
    named = (
        {k: pte.named_data.buffers[e.buffer_index] for k, e in pte.named_data.pte_data.items()}
        if pte.named_data
        else {}
    )
    methods = {}
    for plan in pte.program.execution_plan:
        steps = methods[plan.name] = []
        for instruction in plan.chains[0].instructions:
            call = instruction.instr_args
            if isinstance(call, KernelCall):
                op = plan.operators[call.op_index]
                steps.append({"kernel": f"{op.name}.{op.overload}" if op.overload else op.name})
            elif isinstance(call, DelegateCall):
                delegate = plan.delegates[call.delegate_index]
                steps.append({"delegate": delegate.id})
                if delegate.id == "CoreMLBackend":
                    payload = pte.program.backend_delegate_data[delegate.processed.index].data
                    steps[-1] |= describe_partition(delegate, payload, named)
    return methods


def describe_partition(delegate, payload, named):
    step = {"compile_specs": {s.key: s.value.decode() for s in delegate.compile_specs}, "function": "main"}
    if payload.startswith(b"CMJR"):
        reference = json.loads(payload[4:])
        payload, step["function"] = named[reference["key"]], reference["functionName"]
    with tempfile.TemporaryDirectory() as tmp:
        assert executorchcoreml.unflatten_directory_contents(bytes(payload), tmp)
        (package,) = Path(tmp).rglob("model.mlpackage")
        files = sorted(p for p in package.rglob("*") if p.is_file())
        step["sha256"] = {str(p.relative_to(package)): hashlib.sha256(p.read_bytes()).hexdigest() for p in files}
        function = ct.utils.load_spec(str(package)).mlProgram.functions[step["function"]]
    ops = function.block_specializations[function.opset].operations
    step["ops"] = [op.type for op in ops if not op.type.startswith("const")]
    return step


def write(builders, out):
    out.mkdir(parents=True, exist_ok=True)
    expected = {}
    for name, build in builders.items():
        data = bytes(build())
        (out / f"{name}.pte").write_bytes(data)
        expected[f"{name}.pte"] = describe(data)
    (out / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    write(SETS[sys.argv[1]], Path(sys.argv[2]))
