"""What the tests of --bisect share."""

from tests.harness import FAST_ON_THE_ANE, Mac

ON_THE_ANE = {"units": "CPU_AND_NE"}
ABORT = {"do": "abort", "stage": "plan"} | ON_THE_ANE


def bisect(tmp_path, model, faults, *flags, **settings):
    mac = Mac(tmp_path, faults=faults, latencies=FAST_ON_THE_ANE, **settings)
    return mac, mac.run(model, "--bisect", *flags, "--json")


def bisection(result):
    (found,) = (graph["bisection"] for graph in result.json["graphs"] if graph["bisection"])
    return found
