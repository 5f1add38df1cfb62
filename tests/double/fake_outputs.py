"""The outputs that the double's predict returns, in the types that the native library gives.

Every compute unit returns the same values, unless the setting `outputs` changes them. It maps a compute unit, or "*"
for all of them, to a dict with any of:
    scale   multiply the values by this
    first   put this in the first place; "nan" and "inf" are read as floats
    drift   add this much at each prediction after the first, as a state would
    rows    return only so many rows
    constant  [axis, value]: put this value at index 0 of that axis, whatever else is changed
    whole   don't cut a large output short
    none    return None, as Core ML does for an optional output
    only    change only the output of this name
"""

from fake_state import CONFIG

BASE = 0.7311  # A value that tests can look for in a report, where it must not be.
INTEGER_CLASS = 0x20000


def make(descriptions, units, prediction, factors):
    outputs = {}
    for described in reversed(descriptions):  # An NSDictionary has no order.
        value = one(described, units, prediction)
        factor = factors[described.name]
        outputs[described.name] = value if factor == 1 else (value * factor).astype(value.dtype)
    return outputs


def changes(name, units):
    settings = (CONFIG.get("outputs", {}).get(key, {}) for key in ("*", units))
    return [change for change in settings if change.get("only", name) == name]


def values(name, shape, units, prediction):
    import numpy as np

    array = np.full(shape, BASE, "float32")
    for change in changes(name, units):
        array *= change.get("scale", 1)
        if prediction > 1:
            array += float(change.get("drift", 0)) * (prediction - 1)
        array = array[: change.get("rows")]
        if "first" in change:
            array.flat[0] = float(change["first"])
    for axis, value in (change["constant"] for change in changes(name, units) if "constant" in change):
        np.moveaxis(array, axis, 0)[0] = value
    return array


def one(described, units, prediction):
    kind = described.type.WhichOneof("Type")
    wanted = getattr(described.type, kind)
    asked = {key for change in changes(described.name, units) for key in change}
    if "none" in asked:
        return None
    if kind == "multiArrayType":  # fp16 comes back as float32. A large output is cut short, to keep the tests quick.
        shape = [size if "whole" in asked else min(size, 8) for size in wanted.shape]
        array = values(described.name, shape or [4], units, prediction)
        return (10 * array).astype("int32") if wanted.dataType & INTEGER_CLASS else array
    if kind == "imageType":
        from PIL import Image

        pixels = 255 * values(described.name, [wanted.height, wanted.width, 3], units, prediction)
        return Image.fromarray(pixels.astype("uint8")).convert("RGBA")
    numbers = values(described.name, [2], units, prediction).tolist()
    if kind == "sequenceType":
        return ["word"] * len(numbers)
    if kind == "dictionaryType":
        scores = list(zip(("cat", "dog"), numbers, strict=True))
        return dict(reversed(scores) if units == "CPU_ONLY" else scores)  # An NSDictionary has no order.
    return {"stringType": units, "int64Type": len(units)}.get(kind, numbers[0])
