"""A stand-in for coremltools.libcoremlpython, under the real coremltools.

It has the native library's call shapes, refusals and ways of failing. It knows nothing of where Core ML puts an op:
placements come from the settings. It shares no code with the script, so that it can disagree with it.
"""

import ctypes
import functools
import hashlib
import math
import os
import re
import shutil
import signal
import struct
import sys
import tempfile
import time
from pathlib import Path

import fake_checks
import fake_outputs
import fake_program
import fake_state
from fake_program import UNITS, Program
from fake_state import CONFIG, log

ACTED_BY_THE_CALLER = ("empty", "refuse", "corrupt", "nan", "inf")


def __getattr__(name):
    """coremltools asks for the proxy as it loads, which is the moment to tell it that this is macOS."""
    if name != "_MLModelProxy":
        raise AttributeError(name)
    utils = sys.modules.get("coremltools.models.utils")
    if hasattr(utils, "_macos_version"):
        utils._is_macos = lambda: True
        utils._macos_version.cache_clear()
    return ModelProxy


def faults(stage, path, units=None, function=None):
    """The faults that apply to one call."""
    facts = {"stage": stage, "units": units, "private": "CFFIXED_USER_HOME" in os.environ}
    facts["traced"] = "FAKE_TRACED" in os.environ
    found = []
    for number, fault in enumerate(CONFIG.get("faults", [])):
        is_this_call = all(fault.get(key, value) == value for key, value in facts.items())
        is_this_call = is_this_call and fault.get("model", "") in path
        if is_this_call and lies_in(fault, Path(path), units, function) and not is_spared(fault, number):
            found.append(fault)
    return found


def lies_in(fault, compiled, units, function):
    """Whether the function has what a fault needs: an op on a certain device, so many ops, or a flexible input."""
    if fault.keys().isdisjoint({"op", "depth", "most_ops", "flexible"}):
        return True
    program = Program(read_spec(compiled / "spec.pb"), function, units)
    device = program.devices.get(fault.get("op"))
    has_op = "op" not in fault or (device and fault.get("on", device) == device)
    has_size = fault.get("depth", 0) <= len(program.ops) <= fault.get("most_ops", len(program.ops))
    return has_op and has_size and fault.get("flexible", program.is_flexible) == program.is_flexible


def is_spared(fault, number):
    """A fault that comes and goes has a pattern such as [false, true], which says of each try whether it is spared."""
    if "spares" not in fault:
        return False
    with open(fake_state.path(f"tries_{number}"), "a") as tries:
        count = tries.tell()
        tries.write(".")
    return fault["spares"][count % len(fault["spares"])]


def misbehave(found, path):
    """Act out some faults. Give those that are the caller's to act out."""
    for fault in found:
        if fault["do"] in ACTED_BY_THE_CALLER:
            continue
        words = fault.get("words", "").format(path=path, home=Path.home())
        if fault["do"] == "raise":
            raise RuntimeError(f'{{\n    NSLocalizedDescription = "{words}";\n}}')
        if fault["do"] == "exhaust":
            raise MemoryError
        if fault["do"] == "noise":  # Into C's buffer, with no newline, as Core ML does.
            ctypes.CDLL(None).printf(words.replace("%", "%%").encode())
            continue
        if fault["do"] == "flood":  # One line of 300 MB.
            for _ in range(300):
                os.write(2, b"x" * 1_000_000)
            os.write(2, words.encode())
            continue
        os.write(2, words.encode())
        if fault["do"] == "hang":  # Deaf to Ctrl-C, and holding the GIL, as the native calls do.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            log("hang")
            ctypes.PyDLL(None).sleep(120)
        os.kill(os.getpid(), {"abort": signal.SIGABRT, "kill": signal.SIGKILL}[fault["do"]])
    return [fault for fault in found if fault["do"] in ACTED_BY_THE_CALLER]


def cache_entry(path, units):
    """Core ML's cache goes by the compiled model's path and the compute units."""
    key = hashlib.sha256(f"{path} {units}".encode()).hexdigest()
    home = os.environ.get("CFFIXED_USER_HOME", fake_state.path("home"))
    return Path(home, "Library/Caches/python/com.apple.e5rt.e5bundlecache/26A434", key, "H16G.bundle")


def specialise(path, units):
    """The slow step of a load or a plan, which a cache hit skips."""
    entry = cache_entry(path, units)
    if not entry.exists():
        entry.mkdir(parents=True)
        log("specialise", units=units, entry=str(entry))
    if "GPU" in UNITS[units]:  # It ignores TMPDIR.
        scratch = f"user_temp/com.apple.MetalPerformanceShadersGraph/mpsgraph-{os.getpid()}-2026-01-05_10_00_00-1"
        Path(fake_state.path(scratch)).mkdir(parents=True, exist_ok=True)


def refuse_if_too_new(specification):
    newest = {"14": 8, "15": 9}.get(CONFIG.get("macos", "27").split(".")[0], 10)
    if specification > newest:
        raise RuntimeError("The model is intended for a newer version of Xcode.")


def temp_bytes():
    """Hard links to one file count once."""
    files = (file.stat() for file in Path(fake_state.path("temp")).rglob("*") if file.is_file())
    return sum({file.st_ino: file.st_size for file in files}.values())


class _MLCPUComputeDeviceProxy:
    pass


class _MLGPUComputeDeviceProxy:
    pass


class _MLNeuralEngineComputeDeviceProxy:
    pass


class _MLModelAssetProxy:
    pass


class _State:
    pass


def device(name):
    from coremltools.models import compute_device as devices

    if name == "ANE":
        return devices.MLNeuralEngineComputeDevice(_MLNeuralEngineComputeDeviceProxy())
    if name == "GPU":
        return devices.MLGPUComputeDevice(_MLGPUComputeDeviceProxy())
    return devices.MLCPUComputeDevice(_MLCPUComputeDeviceProxy()) if name == "CPU" else None


def read_spec(path):
    from coremltools.proto import Model_pb2

    return Model_pb2.Model.FromString(path.read_bytes())


def read_description(compiled):
    from coremltools.proto import Model_pb2

    data = (compiled / "coremldata.bin").read_bytes()
    at = 0x24 + struct.unpack_from("<Q", data, 0x1C)[0] + 32
    return Model_pb2.ModelDescription.FromString(data[at + 8 : at + 8 + struct.unpack_from("<Q", data, at)[0]])


def coremldata(spec):
    description = spec.description.SerializeToString()
    number = spec.DESCRIPTOR.fields_by_name[spec.WhichOneof("Type")].number
    return (
        struct.pack("<I24xQ7sQ24xQ", number, 7, b"generic", spec.specificationVersion, len(description)) + description
    )


class _MLComputePlanProxy:
    """An op's proxy is its row: the preferred device, the supported ones and the weight."""

    def __init__(self, compiled, units, acts):
        self.units = units
        self.empty = "empty" in acts
        self.refuses_all = "refuse" in acts
        self.devices = {}  # By an op's first output, where the whole function decides them.
        description = read_description(compiled)
        self.default = description.defaultFunctionName or "main"
        if CONFIG.get("keeps_default") and description.functions:
            self.default = description.functions[0].name
        self.replayed = {row["output"]: row for row in CONFIG.get("replay", [])}
        if (compiled / "spec.pb").exists():
            self.model_structure = self.from_spec(read_spec(compiled / "spec.pb"))
        else:
            self.model_structure = self.from_mil(compiled)
        if CONFIG.get("odd_structure"):
            self.model_structure = object()

    def row(self, kind, output, planned):
        if kind.startswith("const") and kind not in CONFIG.get("placed", []):
            return kind, None
        if self.replayed:
            row = self.replayed[output]
            weight = None if row["weight"] == "-" else float(row["weight"])
            usage = row["preferred"], row["supported"].split(","), weight
            return row["operator"], None if row["preferred"] == "-" else usage
        supported = fake_program.supported_devices(kind, self.units, self.refuses_all)
        preferred = self.devices.get(output) or fake_program.place([kind], self.units, self.refuses_all)[0]
        usage = preferred, supported, CONFIG.get("weight", 0.1)
        return f"ios18.{kind}", usage if planned and not self.empty else None

    def operation(self, kind, outputs, planned, blocks=()):
        from coremltools.models import compute_plan as plan

        name, row = self.row(kind, outputs[0] if outputs else None, planned)
        value_type = plan.MLModelStructureProgramValueType()
        named = [plan.MLModelStructureProgramNamedValueType(output, value_type) for output in outputs]
        return plan.MLModelStructureProgramOperation({}, name, named, list(blocks), row)

    def block(self, block, planned):
        from coremltools.models import compute_plan as plan

        operations = [
            self.operation(op.type, [o.name for o in op.outputs], planned, [self.block(b, planned) for b in op.blocks])
            for op in block.operations
        ]
        return plan.MLModelStructureProgramBlock([], operations, list(block.outputs))

    def program(self, blocks):
        from coremltools.models import compute_plan as plan

        functions = {name: plan.MLModelStructureProgramFunction([], blocks[name]) for name in reversed(blocks)}
        return plan.MLModelStructure(None, plan.MLModelStructureProgram(functions), None)

    def from_spec(self, spec):
        from coremltools.models import compute_plan as plan

        kind = spec.WhichOneof("Type")
        body = getattr(spec, kind)
        if kind == "mlProgram":  # Only the default function gets devices.
            blocks = {name: f.block_specializations[f.opset] for name, f in body.functions.items()}
            ops = list(fake_program.ops_in(blocks[self.default])) if self.default in blocks else []
            devices = fake_program.place([op.type for op in ops], self.units, self.refuses_all)
            self.devices = {op.outputs[0].name: name for op, name in zip(ops, devices, strict=True) if op.outputs}
            return self.program({name: self.block(block, name == self.default) for name, block in blocks.items()})
        if kind.startswith("pipeline"):
            stages = [(f"model{n}", self.from_spec(m)) for n, m in enumerate(getattr(body, "pipeline", body).models)]
            return plan.MLModelStructure(None, None, plan.MLModelStructurePipeline(stages))
        if not kind.startswith("neuralNetwork"):
            return plan.MLModelStructure(None, None, None)
        layers = []
        for layer in body.layers:
            kind = layer.WhichOneof("layer")
            row = self.row(kind, layer.output[0], True)[1]
            layers.append(plan.MLModelStructureNeuralNetworkLayer(layer.name, kind, [], list(layer.output), row))
        return plan.MLModelStructure(plan.MLModelStructureNeuralNetwork(layers), None, None)

    def from_mil(self, compiled):
        """For models that Apple's compiler made, which has one op to a line."""
        from coremltools.models import compute_plan as plan

        if not (compiled / "model.mil").exists():
            return plan.MLModelStructure(plan.MLModelStructureNeuralNetwork([]), None, None)
        blocks = {}
        for text in (compiled / "model.mil").read_text().split(" func ")[1:]:
            name = re.match(r"\w+", text)[0]
            found = re.findall(r"^ +(?:[^=\n]*?> (\w+)[^=\n]*= )?(\w+)\(", text, re.MULTILINE)
            operations = [self.operation(kind, [output] * bool(output), name == self.default) for output, kind in found]
            blocks[name] = plan.MLModelStructureProgramBlock([], operations, [])
        return self.program(blocks)

    def get_compute_device_usage_for_mlprogram_operation(self, operation):
        from coremltools.models.compute_plan import MLComputePlanDeviceUsage

        row = operation.__proxy__
        return row and MLComputePlanDeviceUsage(device(row[0]), [device(name) for name in row[1]])

    get_compute_device_usage_for_neuralnetwork_layer = get_compute_device_usage_for_mlprogram_operation

    def get_estimated_cost_for_mlprogram_operation(self, operation):
        from coremltools.models.compute_plan import MLComputePlanCost

        row = operation.__proxy__
        return MLComputePlanCost(row[2]) if row and row[2] is not None else None


def check_shape(name, shape, default, enumerated, ranges):
    within = len(ranges) == len(shape) and all(
        axis.lowerBound <= size and (axis.upperBound < 0 or size <= axis.upperBound)
        for axis, size in zip(ranges, shape, strict=True)
    )
    if 0 in shape or not (shape == default or shape in enumerated or within):
        raise RuntimeError(f"The shape {shape} is not allowed for {name}.")


def check_input(feature, value):
    """Refuse what the native predict refuses. Give what the log keeps of the value."""
    import numpy as np

    kind = feature.type.WhichOneof("Type")
    wanted = getattr(feature.type, kind)
    if kind == "multiArrayType":
        if not isinstance(value, np.ndarray) or value.dtype.name not in ("float32", "float64", "int32"):
            raise RuntimeError("value type not convertible")
        if not value.flags.writeable:
            raise ValueError("array is not writeable")
        enumerated = [list(choice.shape) for choice in wanted.enumeratedShapes.shapes]
        check_shape(feature.name, list(value.shape), list(wanted.shape), enumerated, wanted.shapeRange.sizeRanges)
        return {"dtype": value.dtype.name, "shape": value.shape, "min": float(value.min()), "max": float(value.max())}
    if kind == "imageType":
        if getattr(value, "mode", None) not in {10: ["L"], 40: ["F"]}.get(wanted.colorSpace, ["RGB", "RGBA"]):
            raise RuntimeError(f"{feature.name} is not an image of the right colour space.")
        sizes = [[size.height, size.width] for size in wanted.enumeratedSizes.sizes]
        ranges = [wanted.imageSizeRange.heightRange, wanted.imageSizeRange.widthRange]
        check_shape(feature.name, [value.height, value.width], [wanted.height, wanted.width], sizes, ranges)
        return {"mode": value.mode, "shape": [value.height, value.width]}
    if type(value) is not {"int64Type": int, "doubleType": float, "stringType": str, "dictionaryType": dict}.get(kind):
        raise RuntimeError(f"Feature {feature.name} is required but not specified.")
    return {"type": type(value).__name__}


class ModelProxy:
    def __init__(self, path, units, function, hints, asset):
        self.path, self.units, self.function, self.predictions = path, units, function, 0
        log("load", units=units, function=function, home=os.environ.get("CFFIXED_USER_HOME"))
        if not path.endswith(".mlmodelc"):
            raise RuntimeError("Unable to load model: it is not compiled.")
        misbehave(faults("load", path, units, function), path)
        self.faults = faults("predict", path, units, function)  # One load is one try, for all its predictions.
        specialise(path, units)
        self.busy_since = None
        description = read_description(Path(path))
        functions = {described.name: described for described in description.functions}
        if function and function not in functions:
            raise RuntimeError("`.functionName` must be nil unless the model type is ML Program.")
        self.description = functions.get(function or description.defaultFunctionName, description)

    def predict(self, data, state):
        misbehave(self.faults, self.path)
        if bool(self.description.state) != isinstance(state, _State):
            raise RuntimeError("The input feature must be an MLState.")
        wanted = [f for f in self.description.input if f.name in data or not f.type.isOptional]
        inputs = {feature.name: check_input(feature, data.get(feature.name)) for feature in wanted}
        places = set()
        for feature in wanted:
            shapes = [tuple(choice.shape) for choice in feature.type.multiArrayType.enumeratedShapes.shapes]
            places |= {shapes.index(inputs[feature.name]["shape"])} if len(shapes) > 1 else set()
        if len(places) > 1:
            raise RuntimeError("Enumerated shapes must be matched by index.")
        if not self.predictions:
            log("predict", units=self.units, inputs=inputs)
        self.predictions += 1
        self.busy_since = self.busy_since or time.monotonic()
        if self.predictions == 1:
            Path(fake_state.path("busy")).write_text(str(os.getpid()))
        if self.predictions > 50:  # It runs for a time, not for a count, and need not take a core for that.
            time.sleep(0.005)
        return fake_outputs.make(self.description.output, self.units, self.predictions, self.factors)

    @functools.cached_property
    def factors(self):
        """What the faults and rounding multiply each output by. A fault in an op reaches only what depends on it."""
        factors = {output.name: 1.0 for output in self.description.output}
        spoiling = [fault for fault in self.faults if fault["do"] in ("corrupt", "nan", "inf")]
        program = None
        if "rounding" in CONFIG or any("op" in fault for fault in spoiling):
            program = Program(read_spec(Path(self.path, "spec.pb")), self.function, self.units)
        if "rounding" in CONFIG:
            errors = program.rounding()
            factors = {name: 1 + errors.get(name, 0) for name in factors}
        for fault in spoiling:
            reached = dict.fromkeys(factors, 1)
            if "op" in fault:
                start = {fault["op"]: 1}
                reached = start if fault["do"] == "inf" else program.spread(start, fault["do"] == "nan")
            for name in filter(reached.get, factors):
                factors[name] *= {"corrupt": -1, "nan": math.nan, "inf": math.inf}[fault["do"]]
        return factors

    def newState(self):
        return _State()

    def get_load_duration_in_nano_seconds(self):
        return CONFIG.get("load_ms", {}).get(self.units, 250) * 1_000_000

    def get_last_predict_duration_in_nano_seconds(self):
        times = CONFIG.get("latencies", {}).get(self.units, [1.0])
        ms = times[(self.predictions - 1) % len(times)]
        if CONFIG.get("ramp") and "ANE" in UNITS[self.units] and time.monotonic() - self.busy_since < 0.3:
            ms *= 2.8
        return round(ms * 1e6) if CONFIG.get("clock", True) else None

    @staticmethod
    def compileModel(path):
        log("compile", path=path)
        misbehave(faults("compile", path), path)
        source = Path(path)
        if any(part.is_symlink() or part.name.startswith("._") for part in source.rglob("*")):
            raise RuntimeError("Failed to read model package.")
        spec_file = next(source.glob("Data/*/*.mlmodel")) if source.is_dir() else source
        spec = read_spec(spec_file)
        refuse_if_too_new(spec.specificationVersion)
        fake_checks.check_program(spec)
        compiled = Path(tempfile.mkdtemp(".mlmodelc", source.stem + "_"))
        shutil.copyfile(spec_file, compiled / "spec.pb")
        (compiled / "coremldata.bin").write_bytes(coremldata(spec))
        for weights in source.glob("Data/*/weights"):
            shutil.copytree(weights, compiled / "weights")
        entries = list(Path(fake_state.path("temp")).rglob("H16G.bundle"))
        log("compiled", temp_bytes=temp_bytes(), cache_entries=len(entries))
        return str(compiled)

    @staticmethod
    def get_compute_plan(path, units):
        from coremltools.models.compute_plan import MLComputePlan

        home = os.environ.get("CFFIXED_USER_HOME")
        heavy = [name for name in ("torch", "scipy", "sklearn", "tensorflow") if sys.modules.get(name, 0) is not None]
        log("plan", path=path, units=units, home=home, importable=heavy)
        if not Path(path, "coremldata.bin").exists():
            os.abort()
        header = Path(path, "coremldata.bin").read_bytes()
        refuse_if_too_new(struct.unpack_from("<Q", header, 0x24 + struct.unpack_from("<Q", header, 0x1C)[0])[0])
        acts = [fault["do"] for fault in misbehave(faults("plan", path, units), path)]
        specialise(path, units)
        if home and "analytics" in CONFIG:
            text = CONFIG["analytics"].replace("{model}", Path(path).stem)
            (cache_entry(path, units) / "analytics.mil").write_text(text)
        return MLComputePlan(_MLComputePlanProxy(Path(path), units, acts))

    @staticmethod
    def get_all_compute_devices():
        return [device(name) for name in ("ANE", "GPU", "CPU") if name != "ANE" or CONFIG.get("ane", True)]

    @staticmethod
    def auto_set_specification_version(data):
        return data

    @staticmethod
    def maximum_supported_specification_version():
        return 10
