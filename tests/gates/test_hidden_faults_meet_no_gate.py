"""A seeded property: hiding a model's faults from us never meets a failed gate, and never fixes a cause."""

import json
import random
from unittest import mock

import coremltools as ct
import numpy as np
import pytest
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import get_new_symbol

import coreml_compute_plan as tool
from tests import builders
from tests.harness import IS_CI, run

CHANNELS = 4
# Each layer keeps its input's shape, and has the name of the ExecuTorch kernel that would run it outside Core ML.
LAYERS = {
    "aten::relu.out": lambda x: mb.relu(x=x),
    "aten::acos.out": lambda x: mb.acos(x=x),
    "aten::cumsum.out": lambda x: mb.cumsum(x=x, axis=1),
    "aten::convolution.out": lambda x: mb.conv(x=x, weight=builders.weight(CHANNELS, CHANNELS, 3), pad_type="same"),
    "aten::conv1d.out": lambda x: mb.conv(x=x, weight=builders.weight(CHANNELS, CHANNELS, 31), pad_type="same"),
    "aten::max_pool1d.out": lambda x: mb.max_pool(x=x, kernel_sizes=[9], strides=[1], pad_type="same"),
}
HEAVY = ("aten::convolution.out", "aten::conv1d.out")
FAULTY = ("aten::acos.out", "aten::conv1d.out", "aten::max_pool1d.out")
SEEDS = range(12 if IS_CI else 4)


def chain(seed):
    """Some layers, at least one of which the ANE refuses, and the length of their input."""
    dice = random.Random(seed)
    names = [dice.choice(FAULTY), *dice.choices(list(LAYERS), k=4), "aten::convolution.out"]
    dice.shuffle(names)
    return names, dice.choice([64, 70_000, 80_000])


def package(path, names, length, flexibility=None):
    def body(x):
        for name in names:
            x = LAYERS[name](x)
        return x

    shapes = {
        None: (1, CHANNELS, length),
        "range": ct.Shape((1, CHANNELS, ct.RangeDim(32, length, default=length))),
        "enumerated": ct.EnumeratedShapes([(1, CHANNELS, 32), (1, CHANNELS, length)], (1, CHANNELS, length)),
    }
    spec = builders.spec(1, CHANNELS, get_new_symbol() if flexibility else length)
    builders.convert(body, spec, inputs=[ct.TensorType("x", shapes[flexibility], np.float16)]).save(str(path))
    return path


def as_pte_report(path, model, outside):
    """The report of a .pte with this one partition and these other steps. Making a real one would take ExecuTorch."""
    report = run(model, "--json").json
    steps = [{"kind": "coreml", "name": "CoreMLBackend", "graph": 0}, *outside]
    report["methods"] = [{"model": model.name, "name": "forward", "steps": steps}]
    report["graphs"][0] |= {"method": "forward", "part": "partition 1"}
    path.write_text(json.dumps(report))
    return path


def gates(model, flags):
    return run(model, "--static", *flags, "--json").gates


def fixed(model, baseline):
    return run(model, "--baseline", baseline, "--json").findings["changes"]["fixed"]


def gates_just_failed(model):
    """Both share gates, each set a little above what this model reaches."""
    ops = run(model, "--json").ops
    able = [op for op in ops if op["ane_supported"]]
    by_count = len(able) / len(ops)
    by_flops = sum(op["flops"] for op in able) / sum(op["flops"] for op in ops)
    flags = ["--min_ane", min(100, 100 * by_count + 0.01), "--min_ane_compute", min(100, 100 * by_flops + 0.01)]
    assert gates(model, flags) == ["not met", "not met"]
    return flags


@pytest.mark.parametrize("seed", SEEDS)
def test_a_flexible_shape_meets_no_gate_and_fixes_nothing(seed, tmp_path):
    names, length = chain(seed)
    before = package(tmp_path / "before.mlpackage", names, length)
    after = package(tmp_path / "after.mlpackage", names, length, ["range", "enumerated"][seed % 2])
    assert gates(after, gates_just_failed(before)) == ["not met", "not met"]
    assert fixed(after, before) == []
    with mock.patch.object(tool.Sizer, "_ask", return_value=([], None)):  # The sizes can't be inferred.
        assert fixed(after, before) == []


@pytest.mark.parametrize("seed", SEEDS)
def test_moving_ops_outside_core_ml_meets_no_gate_and_fixes_nothing(seed, tmp_path):
    names, length = chain(seed)
    before = package(tmp_path / "before.mlpackage", names, length)
    flags = gates_just_failed(before)
    moved = [name for name, op in zip(names, run(before, "--json").ops, strict=True) if not op["ane_supported"]]
    kept = [name for name in names if name not in moved] or ["aten::relu.out"]
    steps = [{"kind": "kernel", "name": name} for name in moved]
    is_heavy = any(name in HEAVY for name in moved)
    if seed % 3 == 0:  # Another backend takes them all as one step, and they could be anything.
        steps = [{"kind": "delegate", "name": "XnnpackBackend"}]
        is_heavy = True
    partition = package(tmp_path / "after.mlpackage", kept, 64)
    after = as_pte_report(tmp_path / "after.json", partition, steps)
    if is_heavy:  # Light steps outside Core ML block no share gate, since they hide no work.
        assert "met" not in gates(after, flags)
    assert gates(after, ["--baseline", before, "--no_regression"]) == ["not met"]
    assert fixed(after, before) == []
