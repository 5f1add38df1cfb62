"""MIL text, compiled folders and packages of any length, made without ct.convert. All figures in them are made up."""

import json
import struct

from coremltools.proto import MIL_pb2, Model_pb2

TENSOR = "tensor<fp16, [1, 16, 16]>"
WIDE = "tensor<fp16, [1, 256, 64, 64]>"
REFUSAL = 'Unsupported MIL operation "band_part".'


def program(*statements, inputs=f"{TENSOR} x", attributes="", result="y"):
    body = "".join(f"            {statement};\n" for statement in statements)
    return f"program(1.3)\n{{\n    func main<ios18>({inputs}){attributes} {{\n{body}        }} -> ({result});\n}}\n"


def calls(dtype, *texts):
    """A program of one op for each call. Their results are a, b, c and so on."""
    tensor = f"tensor<{dtype}, [1, 16, 16]>"
    lines = [f"{tensor} {name} = {call}" for name, call in zip("abcdef", texts, strict=False)]
    return program(*lines, inputs=f"{tensor} x, {tensor} z", result="abcdef"[len(texts) - 1])


def functions(statements):
    """A program with a function of one statement for each name."""
    texts = (program(statement).replace("main", name) for name, statement in statements.items())
    bodies = (text.removeprefix("program(1.3)\n{").removesuffix("}\n") for text in texts)
    return "program(1.3)\n{" + "".join(bodies) + "}\n"


def chain(path, *kinds):
    """Write ops in a row, of which four kinds are convs.

    A `conv` is heavy, a `head` has a ninth of its work, and a `tiny` one a 2,000th. The ANE refuses a `wide` one.
    """
    weights = {"conv": "256, 256, 3, 3", "head": "256, 256, 1, 1", "tiny": "256, 1, 1, 1", "wide": "256, 4, 1, 17"}
    statements = []
    for number, kind in enumerate(kinds):
        call = f"conv(weight = tensor<fp16, [{weights[kind]}]>([1]), " if kind in weights else f"{kind}("
        statements.append(f"{WIDE} t{number + 1} = {call}x = t{number})")
    path.write_text(program(*statements, inputs=f"{WIDE} t0", result=f"t{len(kinds)}"))
    return path


def analysed(statement, selected, message=None, **times):
    support = ", ".join(f'"{backend}"' for backend in times)
    estimates = ", ".join(f'{{"{backend}", {ms}}}' for backend, ms in times.items())
    said = f', ValidationMessage = dict<string, string>({{{{"ane", {json.dumps(message)}}}}})' if message else ""
    return (
        f"{statement}[BackendSupport = list<string, {len(times)}>([{support}]), "
        f'EstimatedRuntime = dict<string, fp64>({{{estimates}}}), SelectedBackend = string("{selected}"){said}]'
    )


def recording(*statements, result="y"):
    costs = " [Launch_ane_ms = fp64(0x1p-3), Src_ane_Dest_bnns_ms = fp64(0x1p-3), Src_bnns_Dest_ane_ms = fp64(0.125)]"
    return program(*statements, attributes=costs, result=result)


def analytics(message=REFUSAL):
    """For builders.masked(). The route costs 0.25 ms of compute and 5 x 0.125 of launches and switches."""
    return recording(
        analysed(f"{TENSOR} a = linear(x = x)", "ane", ane=0.09, bnns=2),
        analysed(f"{TENSOR} b = relu(x = a)", "ane", ane="1e-2", bnns=0.01),
        analysed(f"{TENSOR} mask = band_part(x = b)", "bnns", message, bnns=0.05),
        analysed(f"{TENSOR} c = linear(x = mask)", "ane", ane=0.09, bnns=2),
        analysed(f"{TENSOR} d_4D454D5F4F5054 = relu(x = c)", "ane", ane=0.01, bnns=0.01),
        analysed(f"{TENSOR} d = tensor_to_tensor_buffer<ios17>(input = d_4D454D5F4F5054)", "ane"),
        result="d",
    )


def compiled(folder, text, functions=(), specification=0):
    """An .mlmodelc whose description has only the names of its functions, the first being the default."""
    description = Model_pb2.ModelDescription(functions=[{"name": name} for name in functions])
    description.defaultFunctionName = next(iter(functions), "")
    data = description.SerializeToString()
    folder.mkdir()
    (folder / "coremldata.bin").write_bytes(
        struct.pack("<I24xQ7sQ24xQ", 502, 7, b"generic", specification, len(data)) + data + bytes(16 * len(functions))
    )
    (folder / "model.mil").write_text(text)
    return folder


def layers(count):
    """Name, type and input of each op of a long model. Each linear has a weight and a bias."""
    kinds = ("linear", "relu", "linear", "add", "softmax", "linear", "gelu", "mul", "linear", "cumsum")
    return [
        (f"layer_{n // 10}_op_{n}", kinds[n % 10], f"layer_{(n - 1) // 10}_op_{n - 1}" if n else "x")
        for n in range(count)
    ]


def long_mil(count):
    blob = 'BLOBFILE(path = string("@model_path/weights/weight.bin"), offset = uint64(64))'
    statements = []
    for name, kind, source in layers(count):
        arguments = f"x = {source}"
        for part, shape in {"weight": "16, 16", "bias": "16"}.items() if kind == "linear" else ():
            tensor = f"tensor<fp16, [{shape}]>"
            statements.append(
                f'{tensor} {name}_{part} = const()[name = string("{name}_{part}"), val = {tensor}({blob})]'
            )
            arguments += f", {part} = {name}_{part}"
        statements.append(f'{TENSOR} {name} = {kind}({arguments})[name = string("{name}")]')
    return program(*statements, result=name)


def long_analytics(count):
    statements = []
    for name, kind, source in layers(count):
        statement = f"{TENSOR} {name} = {kind}(x = {source})"
        if kind == "cumsum":
            statements.append(analysed(statement, "bnns", 'Unsupported MIL operation "cumsum".', bnns=0.05))
        else:
            statements.append(analysed(statement, "ane", ane=0.02, bnns=0.4))
    return recording(*statements, result=name)


def long_package(folder, count):
    def tensor(*shape):
        axes = [{"constant": {"size": size}} for size in shape]
        return {"tensorType": {"dataType": MIL_pb2.FLOAT16, "rank": len(shape), "dimensions": axes}}

    def named(name):
        text = {"tensor": {"strings": {"values": [name]}}}
        return {"name": {"type": {"tensorType": {"dataType": MIL_pb2.STRING}}, "immediateValue": text}}

    spec = Model_pb2.Model(specificationVersion=9)
    spec.description.input.add(name="x", type={"multiArrayType": {"shape": [1, 16, 16], "dataType": 65552}})
    function = spec.mlProgram.functions["main"]
    function.opset = "CoreML8"
    function.inputs.add(name="x", type=tensor(1, 16, 16))
    add = function.block_specializations["CoreML8"].operations.add
    for name, kind, source in layers(count):
        inputs = {"x": {"arguments": [{"name": source}]}}
        for part, shape in {"weight": (16, 16), "bias": (16,)}.items() if kind == "linear" else ():
            value = {"type": tensor(*shape), "blobFileValue": {"fileName": "@model_path/weights/weight.bin"}}
            outputs = [{"name": f"{name}_{part}", "type": tensor(*shape)}]
            add(type="const", outputs=outputs, attributes=named(f"{name}_{part}") | {"val": value})
            inputs[part] = {"arguments": [{"name": f"{name}_{part}"}]}
        add(type=kind, inputs=inputs, outputs=[{"name": name, "type": tensor(1, 16, 16)}], attributes=named(name))
    (folder / "Data/com.apple.CoreML/weights").mkdir(parents=True)
    (folder / "Data/com.apple.CoreML/weights/weight.bin").write_bytes(bytes(1024))
    (folder / "Data/com.apple.CoreML/model.mlmodel").write_bytes(spec.SerializeToString())
    manifest = {"itemInfoEntries": {"1": {"path": "com.apple.CoreML/model.mlmodel"}}, "rootModelIdentifier": "1"}
    (folder / "Manifest.json").write_text(json.dumps(manifest))
    return folder
