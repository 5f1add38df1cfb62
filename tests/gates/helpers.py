"""What the tests of --baseline share."""

from tests.harness import run

GOOD = ["conv", "relu", "conv"]
BAD = ["conv", "acos", "conv"]


def against(baseline, model):
    return run(model, "--static", "--baseline", baseline, "--no_regression", "--json")


def detail(result):
    (gate,) = result.findings["gates"]
    return gate["detail"]


def lines(result):
    return " ".join(result.findings["changes"]["lines"])
