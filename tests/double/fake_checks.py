"""What the double demands of an ML program before it compiles one, so that a badly made cut fails as on a Mac.

The rules are those by which coremltools writes a package.
"""

ARRAY_TYPES = {"FLOAT16": 65552, "FLOAT32": 65568, "INT32": 131104}  # MIL's data types, as a description gives them.


def require(condition, message):
    if not condition:
        raise RuntimeError(f"Error compiling model: {message}")


def check_program(spec):
    described = {function.name: function for function in spec.description.functions} or {"main": spec.description}
    for name, function in spec.mlProgram.functions.items():
        block = function.block_specializations[function.opset]
        types = check_block(block, {named.name: named.type for named in function.inputs})
        check_interface(function, block, described[name], types)


def check_block(block, outer):
    """Every name is defined once, and before its use. Give the type of each."""
    types = outer | {named.name: named.type for named in block.inputs}
    for op in block.operations:
        for binding in (binding for argument in op.inputs.values() for binding in argument.arguments):
            require(not binding.name or binding.name in types, f"{binding.name} is not defined")
        for nested in op.blocks:
            check_block(nested, types)
        for named in op.outputs:
            require(named.name not in types, f"{named.name} is defined twice")
            types[named.name] = named.type
    require(set(block.outputs) <= types.keys(), "an output is not defined")
    return types


def check_interface(function, block, description, types):
    from coremltools.proto import MIL_pb2

    inputs = {feature.name for feature in (*description.input, *description.state)}
    require(inputs == {named.name for named in function.inputs}, "the description has other inputs")
    require(description.input, "a model needs an input")
    names = [feature.name for feature in description.output]
    require(names and sorted(names) == sorted(block.outputs), "the description has other outputs")
    has_labels = any(op.type == "classify" for op in block.operations)
    require(bool(description.predictedFeatureName) == has_labels, "a classifier needs its classify op")
    for feature in (feature for feature in description.output if feature.type.HasField("multiArrayType")):
        array, tensor = feature.type.multiArrayType, types[feature.name].tensorType
        dtype = MIL_pb2.DataType.Name(tensor.dataType)
        require(ARRAY_TYPES.get(dtype) == array.dataType, f"{feature.name} can't be an output of type {dtype}")
        require(dtype != "FLOAT16" or function.opset != "CoreML5", "an fp16 output needs iOS 16")
        sizes = [axis.constant.size if axis.HasField("constant") else None for axis in tensor.dimensions]
        require(None in sizes or list(array.shape) in ([], sizes), f"{feature.name} has another shape")
