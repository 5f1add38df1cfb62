"""What the tests of measurements share."""

UNITS = ("ALL", "CPU_AND_GPU", "CPU_AND_NE", "CPU_ONLY")


def latencies(*medians, spread=0.02):
    return {units: [ms * (1 - spread), ms * (1 + spread)] for units, ms in zip(UNITS, medians, strict=True)}
