"""Small models made with coremltools, each once per test run. Copy one before changing it."""

import atexit
import contextlib
import functools
import json
import shutil
import tempfile
from pathlib import Path

import coremltools as ct
import numpy as np
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import get_new_symbol, types
from coremltools.models import datatypes, neural_network, pipeline

FOLDER = Path(tempfile.mkdtemp())
atexit.register(shutil.rmtree, FOLDER, ignore_errors=True)


def weight(*shape, dtype=np.float16):
    return np.random.default_rng(0).normal(size=shape).astype(dtype)


def spec(*shape, dtype=types.fp16):
    return mb.TensorSpec(shape, dtype=dtype)


def convert(body, *specs, **options):
    program = mb.program(input_specs=list(specs), opset_version=ct.target.iOS18)(body)
    return ct.convert(program, minimum_deployment_target=ct.target.iOS18, skip_model_load=True, **options)


@contextlib.contextmanager
def editing(package):
    """Give a package's spec, and write it back afterwards."""
    (path,) = package.glob("Data/*/*.mlmodel")
    edited = ct.proto.Model_pb2.Model.FromString(path.read_bytes())
    yield edited
    path.write_bytes(edited.SerializeToString())


def model(suffix=".mlpackage"):
    """Turn a function that builds a model into one that gives its path."""

    def decorate(build):
        @functools.cache
        def path(*arguments):
            target = FOLDER / "_".join((build.__name__, *map(str, arguments)))
            built = build(*arguments)
            save = built.save if hasattr(built, "save") else functools.partial(ct.utils.save_spec, built)
            save(f"{target}{suffix}")
            return Path(f"{target}{suffix}")

        return path

    return decorate


@model()
def masked():
    """linear, relu, band_part, linear, relu: the model of tests/mil_text.py's analytics()."""

    def body(x):
        x = mb.relu(x=mb.linear(x=x, weight=weight(16, 16), name="a"), name="b")
        x = mb.band_part(x=x, lower=-1, upper=0, name="mask")
        return mb.relu(x=mb.linear(x=x, weight=weight(16, 16), name="c"), name="d")

    return convert(body, spec(1, 16, 16))


@model()
def fp32():
    def body(x):
        return mb.relu(x=mb.conv(x=x, weight=weight(8, 3, 3, 3, dtype=np.float32)))

    return convert(body, spec(1, 3, 32, 32, dtype=types.fp32), compute_precision=ct.precision.FLOAT32)


@model()
def lstm():
    def body(x):
        state, weights = np.zeros((1, 8), np.float16), weight(32, 8)
        return mb.lstm(x=x, initial_h=state, initial_c=state, weight_ih=weights, weight_hh=weights)[0]

    return convert(body, spec(4, 1, 8))


@model()
def ranged():
    inputs = [ct.TensorType("x", ct.Shape((ct.RangeDim(1, 64, default=4), 16)), np.float16)]
    return convert(lambda x: mb.linear(x=x, weight=weight(16, 16)), spec(get_new_symbol(), 16), inputs=inputs)


@model()
def vocabulary_head():
    return convert(lambda x: mb.linear(x=mb.relu(x=x), weight=weight(128_256, 4), name="logits"), spec(1, 4))


@model()
def int4(granularity):
    def body(x):
        data = np.ones((64, 64), types.np_int4_dtype)
        scale = weight(64, {"per_channel": 1, "per_block": 2}[granularity])
        return mb.linear(x=x, weight=mb.constexpr_blockwise_shift_scale(data=data, scale=scale))

    return convert(body, spec(1, 64))


@model()
def small_matmul():
    return convert(lambda x, y: mb.matmul(x=x, y=y), spec(1, 128, 256), spec(1, 256, 128))


@model()
def narrow():
    return convert(lambda x: mb.relu(x=x, name="column"), spec(1, 512, 128, 1))


@model()
def tokens():
    """A token lookup in a table of 10 rows, with a mask and a position."""

    def body(input_ids, attention_mask, position):
        x = mb.gather(x=weight(10, 8), indices=input_ids, name="lookup")
        mask = mb.expand_dims(x=mb.cast(x=attention_mask, dtype="fp16"), axes=[2])
        return mb.add(x=mb.mul(x=x, y=mask), y=mb.cast(x=position, dtype="fp16"))

    return convert(body, spec(1, 6, dtype=types.int32), spec(1, 6, dtype=types.int32), spec(1, dtype=types.int32))


@model()
def loop():
    def body(x):
        def step(count, value):
            return mb.add(x=count, y=1), mb.tanh(x=value)

        return mb.while_loop(_cond=lambda count, value: mb.less(x=count, y=3), _body=step, loop_vars=(0, x))[1]

    return convert(body, spec(1, 4))


@model()
def open_ended_loop(body_op):
    def body(x, steps):
        def step(count, value):
            count = mb.add(x=count, y=1)
            if body_op == "linear":
                return count, mb.linear(x=value, weight=weight(4, 4))
            return count, mb.tanh(x=value)

        x = mb.linear(x=x, weight=weight(4, 4096))
        limit = mb.squeeze(x=steps)
        return mb.while_loop(_cond=lambda count, value: mb.less(x=count, y=limit), _body=step, loop_vars=(0, x))[1]

    return convert(body, spec(1, 4096), spec(1, dtype=types.int32))


@model()
def deep(op_count):
    """A linear and a relu in turn, named op1, op2 and so on. Every fourth op adds an earlier result instead."""

    def body(x):
        skipped = x
        for number in range(1, op_count + 1):
            if number % 4 == 0:
                x = skipped = mb.add(x=x, y=skipped, name=f"op{number}")
            elif number % 2:
                x = mb.linear(
                    x=x, weight=mb.const(val=weight(8, 8) + number, name=f"layer{number}_weight"), name=f"op{number}"
                )
            else:
                x = mb.relu(x=x, name=f"op{number}")
        return x

    return convert(body, spec(1, 8), pass_pipeline=ct.PassPipeline.EMPTY)


@model()
def nan_from_a_root():
    """The root of a negative number is NaN at any precision, for any input over 1. The ops after it pass NaN on."""

    def body(x):
        x = mb.linear(x=mb.relu(x=x), weight=np.eye(8, dtype=np.float16))
        x = mb.sqrt(x=mb.sub(x=np.float16(1), y=x), name="root")
        return mb.add(x=mb.linear(x=x, weight=weight(8, 8)), y=np.float16(1))

    return convert(body, spec(1, 8), pass_pipeline=ct.PassPipeline.EMPTY)


@model()
def image():
    inputs = [ct.ImageType("x", (1, 3, 8, 12), scale=1 / 255, bias=[-1, -1, -1])]
    conv = weight(4, 3, 1, 1, dtype=np.float32)
    return convert(lambda x: mb.conv(x=x, weight=conv), spec(1, 3, 8, 12, dtype=types.fp32), inputs=inputs)


@model()
def classifier():
    def body(x):
        return mb.softmax(x=mb.linear(x=x, weight=weight(2, 4, dtype=np.float32)))

    return convert(body, spec(1, 4, dtype=types.fp32), classifier_config=ct.ClassifierConfig(["cat", "dog"]))


@functools.cache
def multifunction():
    descriptor = ct.utils.MultiFunctionDescriptor()
    descriptor.add_function(str(masked()), "main", "prefill")
    descriptor.add_function(str(small_matmul()), "main", "decode")
    descriptor.default_function_name = "prefill"
    ct.utils.save_multifunction(descriptor, str(FOLDER / "multifunction.mlpackage"))
    return FOLDER / "multifunction.mlpackage"


@functools.cache
def heavy(functions, width=2048):
    """A package whose functions share one square weight, of 8 MB by default."""
    part, whole = FOLDER / "part.mlpackage", FOLDER / f"heavy{functions}_{width}.mlpackage"
    convert(lambda x: mb.linear(x=x, weight=weight(width, width)), spec(1, width)).save(str(part))
    descriptor = ct.utils.MultiFunctionDescriptor()
    for number in range(functions):
        descriptor.add_function(str(part), "main", f"f{number}")
    descriptor.default_function_name = "f0"
    ct.utils.save_multifunction(descriptor, str(whole))
    return whole


def network_spec(width=4, source="x", result="y"):
    builder = neural_network.NeuralNetworkBuilder(
        [(source, datatypes.Array(width))], [(result, datatypes.Array(width))]
    )
    builder.add_inner_product("dense", weight(width, width, dtype=np.float32), None, width, width, False, source, "h")
    builder.add_activation("relu", "RELU", "h", result)
    return builder.spec


@model(".mlmodel")
def network(width=4):
    return network_spec(width)


@model(".mlmodel")
def two_stages():
    stages = pipeline.Pipeline([("x", datatypes.Array(4))], [("z", datatypes.Array(4))])
    stages.add_model(network_spec())
    stages.add_model(network_spec(source="y", result="z"))
    return stages.spec


def regressor_spec():
    regressor = ct.proto.Model_pb2.Model(specificationVersion=1)
    regressor.description.input.add(name="size").type.doubleType.SetInParent()
    regressor.glmRegressor.offset.append(1)
    return regressor


@model(".mlmodel")
def regressor():
    return regressor_spec()


@model(".mlmodel")
def every_input():
    """A description with each kind of input that predict takes."""
    built = regressor_spec()
    add = built.description.input.add
    add(name="count").type.int64Type.SetInParent()
    add(name="text").type.stringType.SetInParent()
    add(name="bag").type.dictionaryType.stringKeyType.SetInParent()
    for name, code in {"half": 65552, "single": 65568, "double": 65600, "whole": 131104, "byte": 131080}.items():
        array = add(name=name).type.multiArrayType
        array.shape.extend([2, 3])
        array.MergeFromString(b"\x10" + bytes([code & 127 | 128, code >> 7 & 127 | 128, code >> 14]))  # dataType
    for name, space in {"grey": 10, "rgb": 20, "bgr": 30, "grey16": 40}.items():
        picture = add(name=name).type.imageType
        picture.height, picture.width, picture.colorSpace = 4, 6, space
    for name, widths in {"left": (2, 4), "right": (3, 5)}.items():
        array = add(name=name).type.multiArrayType
        array.dataType = 65568
        array.shape.append(widths[0])
        for width in widths:
            array.enumeratedShapes.shapes.add().shape.append(width)
    spare = add(name="spare").type
    spare.sequenceType.stringType.SetInParent()
    spare.isOptional = True
    return built


def pte(package):
    """The bytes of tests/models/conv.pte, with a smaller package in place of its partition's."""
    template = (Path(__file__).parent / "models" / "conv.pte").read_bytes()
    end = template.rindex(b'"sedon"{') + len(b'"sedon"{')  # The payload ends in its index, written backwards.
    start = int.from_bytes(template[24:32], "little")
    nodes = []
    data = b""

    def add(path):
        nonlocal data
        if path.is_dir():
            node = {"kind": 1, "children": {child.name: add(child) for child in path.iterdir()}}
        else:
            node = {"kind": 0, "dataRegion": {"offset": len(data), "size": path.stat().st_size}}
            data += path.read_bytes()
        nodes.append(node)
        return len(nodes) - 1

    root = {"kind": 1, "children": {"model.mlpackage": add(package)}}
    index = json.dumps({"nodes": [*nodes, root]}).encode()[::-1]
    return template[:start] + data.ljust(end - start - len(index), b"\0") + index + template[end:]
