"""Xcode's performance report, written from rows of a plan. All figures and names in it are made up."""

import json

PRIVATE = {"serialNumber": "SERIAL77", "deviceID": "0000-DEVICE77", "displayName": "Owner77 iPhone"}
KINDS = {"ANE": "neuralEngine", "GPU": "gpu", "CPU": "cpu"}


def device(name):
    return {"deviceType": {KINDS[name]: {}}}


def operation(row):
    """A row is as in a recorded plan.tsv, where "-" is no value."""
    written = {"operatorName": row["operator"], "outputs": [{"name": row["output"], "type": {}}], "blocks": []}
    if not row["output"]:
        written["outputs"] = []
    if row["preferred"] != "-":
        supported = [device(name) for name in row["supported"].split(",")]
        written["deviceUsage"] = {"preferred": device(row["preferred"]), "supported": supported}
    if row["weight"] != "-":
        written["cost"] = {"weight": float(row["weight"])}
    return written


def rows(ops, refused=()):
    """The rows of a plan that puts all but some op types of a report on the ANE."""
    on_ane = {"preferred": "ANE", "supported": "CPU,ANE"}
    on_cpu = {"preferred": "CPU", "supported": "CPU"}
    return [
        {"operator": f"ios18.{op['type']}", "output": op["output"], "weight": 1 / len(ops)}
        | (on_cpu if op["type"] in refused else on_ane)
        for op in ops
    ]


def text(plan, name="net", metadata=None, function="main", phone="iPhone 15 Pro"):
    """`metadata` is the text of the compiled model's metadata.json."""
    constant = {"operatorName": "const", "outputs": [{"name": "w"}], "blocks": []}
    block = {"operations": [constant, *map(operation, plan)]}
    results = {
        "modelStructure": {"program": {"_0": {"functions": {function: {"block": block}}}}},
        "predict": {"samples": [0.03, 0.002, 0.001, 0.002]},
        "load": {"samples": [0.4, 0.02, 0.01]},
    }
    info = {"modelName": phone, "osNameAndVersionWithoutBuildNumber": "iOS 18.1", **PRIVATE}
    model = {"rawMetadata": metadata} if metadata else {}
    model |= {"fileName": name, "size": 1000, "modelUrl": f"file:///Users/Owner77/{name}.mlpackage"}
    return json.dumps({"deviceInfo": info, "deviceResults": results, "modelMetadata": model, "computeUnit": 3})


def write(folder, plan, name="net", **details):
    """The folder is named after the device, as people do."""
    bundle = folder / f"{name}-Owner77 iPhone.mlperf"
    bundle.mkdir()
    (bundle / "report.json").write_text(text(plan, name, **details))
    return bundle
