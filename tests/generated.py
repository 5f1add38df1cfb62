"""Packages and .pte files made from lists of op types, in a few milliseconds each, for the seeded properties."""

import json
import struct

from coremltools.proto import MIL_pb2, Model_pb2

SHAPE = (1, 256, 64, 64)
# The convs. A `conv` is heavy, a `head` has a ninth of its work, and the ANE refuses a `wide` one.
WEIGHTS = {"conv": (256, 256, 3, 3), "head": (256, 256, 1, 1), "wide": (256, 64, 1, 17)}
FP16_ARRAY = 65552


def tensor_type(shape, dtype="FLOAT16"):
    axes = [{"constant": {"size": size}} for size in shape]
    return {"tensorType": {"dataType": MIL_pb2.DataType.Value(dtype), "rank": len(shape), "dimensions": axes}}


def add_function(spec, name, kinds, input_name="x"):
    """Ops in a row, whose outputs are op1, op2 and so on. A kind may end in `:NAME` to name its output.

    An `add` also takes an earlier result. A `greater` makes a mask beside the row, which the next `select` reads.
    """
    function = spec.mlProgram.functions[name]
    function.opset = "CoreML8"
    function.inputs.add(name=input_name, type=tensor_type(SHAPE))
    block = function.block_specializations["CoreML8"]
    last = skipped = mask = input_name
    for number, kind in enumerate(kinds, 1):
        kind, _, output = kind.partition(":")
        output = output or f"op{number}"
        sources = {"x": last, "y": skipped} if kind in ("add", "greater") else {"x": last}
        if kind == "select":
            sources = {"cond": mask, "a": last, "b": skipped}
        inputs = {parameter: {"arguments": [{"name": source}]} for parameter, source in sources.items()}
        if kind in WEIGHTS:
            inputs["weight"] = {"arguments": [{"value": {"type": tensor_type(WEIGHTS[kind])}}]}
        result = {"name": output, "type": tensor_type(SHAPE, "BOOL" if kind == "greater" else "FLOAT16")}
        block.operations.add(type="conv" if kind in WEIGHTS else kind, inputs=inputs, outputs=[result])
        if kind == "greater":
            mask = output
        else:
            last = output
        if kind == "add":
            skipped = output
    block.outputs.append(last)
    array = {"multiArrayType": {"shape": SHAPE, "dataType": FP16_ARRAY}}
    return {"input": [{"name": input_name, "type": array}], "output": [{"name": last, "type": array}]}


def package_files(functions, input_name="x"):
    """`functions` has the op types of each, by its name. One that is called main is the only one."""
    spec = Model_pb2.Model(specificationVersion=9)
    for name, kinds in functions.items():
        interface = add_function(spec, name, kinds, input_name)
        if name == "main":
            spec.description.CopyFrom(Model_pb2.ModelDescription(**interface))
        else:
            spec.description.functions.add(name=name, **interface)
            spec.description.defaultFunctionName = next(iter(functions))
    manifest = {"itemInfoEntries": {"1": {"path": "com.apple.CoreML/model.mlmodel"}}, "rootModelIdentifier": "1"}
    return {
        "Manifest.json": json.dumps(manifest).encode(),
        "Data/com.apple.CoreML/model.mlmodel": spec.SerializeToString(),
    }


def package(path, functions, input_name="x"):
    for name, data in package_files(functions, input_name).items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(data)
    return path


def payload(kinds):
    """A partition as ExecuTorch stores it: the files' bytes, and then their index, written backwards."""
    nodes = []
    data = b""
    for content in package_files({"main": kinds}).values():
        nodes.append({"kind": 0, "dataRegion": {"offset": len(data), "size": len(content)}})
        data += content
    folders = [{"model.mlmodel": 1}, {"com.apple.CoreML": 2}, {"Manifest.json": 0, "Data": 3}, {"model.mlpackage": 4}]
    nodes += [{"kind": 1, "children": children} for children in folders]
    return data + json.dumps({"nodes": nodes}).encode()[::-1]


def write_flat(buffer, value):
    """Append a FlatBuffer's table (a dict by slot), vector of tables (a list) or bytes, and give its position."""
    if isinstance(value, bytes):
        buffer += struct.pack("<I", len(value)) + value
        return len(buffer) - len(value) - 4
    if isinstance(value, list):
        start = len(buffer)
        buffer += struct.pack("<I", len(value))
        members = value
    else:
        offsets = [4 + 4 * list(value).index(slot) if slot in value else 0 for slot in range(max(value) + 1)]
        layout = struct.pack(f"<{len(offsets) + 2}H", 4 + 2 * len(offsets), 4 + 4 * len(value), *offsets)
        buffer += layout + struct.pack("<i", len(layout))
        start = len(buffer) - 4
        members = list(value.values())
    buffer += bytes(4 * len(members))
    for index, member in enumerate(members):
        at = start + 4 + 4 * index
        struct.pack_into("<I", buffer, at, member if isinstance(member, int) else write_flat(buffer, member) - at)
    return start


def pte(path, methods):
    """Each method is a list of steps: the op types of a Core ML partition, or the name of another backend."""
    inline = []
    plans = []
    for name, steps in methods.items():
        delegates = []
        for step in steps:
            is_core_ml = isinstance(step, list)
            delegates.append({0: b"CoreMLBackend" if is_core_ml else step.encode(), 1: {1: len(inline)}})
            inline.append({0: payload(step) if is_core_ml else b""})
        calls = [{0: 2, 1: {0: index}} for index in range(len(steps))]
        plans.append({0: name.encode(), 5: [{2: calls}], 7: delegates})
    buffer = bytearray(b"\0\0\0\0ET12")
    struct.pack_into("<I", buffer, 0, write_flat(buffer, {1: plans, 3: inline}))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(buffer)
    return path
