"""One function of a compiled model as the double sees it: its ops, where they run, and what depends on what.

Placement follows these settings, in this order:
    prefer           the device for every op that it supports; the ANE by default
    uses_gpu         under CPU_AND_GPU, that device is the GPU
    gpu_below        under ALL, a function with fewer ops goes to the GPU instead
    least_ops        a function with fewer ops stays on the CPU
    by_cost          take the cheapest route, so that light ops at either end, and a lone heavy op, stay on the CPU
    trailing_on_cpu  so many ops at the end stay on the CPU
"""

from fake_state import CONFIG

UNITS = {"ALL": "CPU GPU ANE", "CPU_AND_NE": "CPU ANE", "CPU_AND_GPU": "CPU GPU", "CPU_ONLY": "CPU"}
HEAVY = ("linear", "conv", "conv_transpose", "matmul", "scaled_dot_product_attention")
FLOAT_TYPES = (10, 11)  # FLOAT16 and FLOAT32 in MIL.
# What leaving the CPU saves for one op, where a switch costs 1.
HEAVY_GAIN, LIGHT_GAIN = 1.5, -0.1


def allowed_devices(units):
    return [name for name in UNITS[units].split() if name != "ANE" or CONFIG.get("ane", True)]


def supported_devices(kind, units, refuses_all=False):
    refused = CONFIG.get("refused", [])
    is_refused = refuses_all or "*" in refused or kind in refused
    return [name for name in allowed_devices(units) if name != "ANE" or not is_refused]


def place(kinds, units, refuses_all=False):
    """The device of each op, given their types in order."""
    wanted = CONFIG.get("prefer", "ANE")
    if units == "CPU_AND_GPU" and CONFIG.get("uses_gpu"):
        wanted = "GPU"
    if units == "ALL" and len(kinds) < CONFIG.get("gpu_below", 0):
        wanted = "GPU"
    if len(kinds) < CONFIG.get("least_ops", 0):
        wanted = "CPU"
    leaves_cpu = [wanted in [*supported_devices(kind, units, refuses_all), "unknown"] for kind in kinds]
    if CONFIG.get("by_cost"):
        leaves_cpu = cheapest_route(kinds, leaves_cpu)
    last = len(kinds) - CONFIG.get("trailing_on_cpu", 0)
    return [wanted if leaves and place < last else "CPU" for place, leaves in enumerate(leaves_cpu)]


def cheapest_route(kinds, can_leave):
    on_cpu, elsewhere = (0, []), (-1, [])  # The best gain so far, and its route, by where that ends.
    for kind, can in zip(kinds, can_leave, strict=True):
        stays = max(on_cpu, (elsewhere[0] - 1, elsewhere[1]))
        leaves = max(elsewhere, (on_cpu[0] - 1, on_cpu[1]))
        gain = HEAVY_GAIN if kind in HEAVY else LIGHT_GAIN
        on_cpu = stays[0], [*stays[1], False]
        elsewhere = leaves[0] + (gain if can else -1e9), [*leaves[1], True]
    return max(on_cpu, (elsewhere[0] - 1, elsewhere[1]))[1]


def ops_in(block):
    for op in block.operations:
        if not op.type.startswith("const"):
            yield op
        for nested in op.blocks:
            yield from ops_in(nested)


def reads(op):
    names = [binding.name for argument in op.inputs.values() for binding in argument.arguments]
    return names + [name for block in op.blocks for inner in block.operations for name in reads(inner)]


class Program:
    def __init__(self, spec, function, units):
        self.function = spec.mlProgram.functions[function or spec.description.defaultFunctionName or "main"]
        self.block = self.function.block_specializations[self.function.opset]
        self.ops = list(ops_in(self.block))
        devices = place([op.type for op in self.ops], units)
        self.devices = {
            output.name: device for op, device in zip(self.ops, devices, strict=True) for output in op.outputs
        }

    @property
    def is_flexible(self):
        return any(axis.HasField("unknown") for one in self.function.inputs for axis in one.type.tensorType.dimensions)

    def spread(self, start, through_floats_only=False):
        """How much of something each tensor has. `start` adds to it at some tensors, and each op passes on the most."""
        amounts = {}
        for op in ops_in(self.block):
            inner = [output.name for block in op.blocks for nested in ops_in(block) for output in nested.outputs]
            taken = max(
                [amounts.get(name, 0) for name in reads(op)] + [start.get(name, 0) for name in inner], default=0
            )
            if op.type == "write_state":
                amounts[op.inputs["input"].arguments[0].name] = taken
            for output in op.outputs:
                is_float = output.type.tensorType.dataType in FLOAT_TYPES
                if op.type != "shape" and (is_float or not through_floats_only):
                    amounts[output.name] = taken + start.get(output.name, 0)
        return amounts

    def rounding(self):
        """The relative error of each tensor, where each op that is off the CPU adds the setting `rounding`."""
        added = {name: CONFIG["rounding"] for name, device in self.devices.items() if device != "CPU"}
        errors = self.spread(added, through_floats_only=True)
        casts = (op for op in self.ops if op.type == "cast" and reads(op) and not any(map(errors.get, reads(op))))
        return errors | {op.outputs[0].name: 0 for op in casts}  # Whole numbers stay whole.
