"""--power through the double, alone and beside the times. Every figure here is scripted."""

import pytest

from tests import builders
from tests.harness import BENCHMARK, Mac, idle_power
from tests.measuring.helpers import latencies


@pytest.mark.parametrize(
    ("settings", "verdict"),
    [
        ({"samplers": ["cpu_power", "gpu_power"]}, "ANE active: it drew 1,500 mW more"),
        ({"busy_mw": {"ANE": 0, "GPU": 5, "CPU": 4000}}, "Suspect a silent fallback: the ANE read as idle"),
        ({key: {"ANE": 0, "GPU": 9, "CPU": 0} for key in ("idle_mw", "busy_mw")}, "Unavailable: the power counters"),
        ({key: {"GPU": 9, "CPU": 50} for key in ("idle_mw", "busy_mw")}, "Unavailable: powermetrics gave no ANE"),
        ({"faults": [{"do": "abort", "stage": "predict"}]}, "Unavailable: Core ML crashed"),
    ],
)
def test_power_verdicts(settings, verdict, tmp_path):
    mac = Mac(tmp_path, **settings)
    out = mac.run(builders.masked(), "--power", "--markdown").out
    assert verdict in out.split("### Power Check")[1]
    assert ("hints at a fallback" in out.splitlines()[2]) == verdict.startswith("Suspect")
    assert all("-n" in call["arguments"] for call in mac.calls("powermetrics"))


def test_without_a_terminal_no_password_is_asked_for(tmp_path):
    mac = Mac(tmp_path, password=True)
    result = mac.run(builders.masked(), "--power")
    assert result.status == 1
    assert "ANE:     5 / 5" in result.out
    assert "Run this on a terminal" in result.err
    assert all(call["arguments"][0] == "-n" for call in mac.calls("sudo"))


def test_power_text_with_engines_repeats_and_a_cut(tmp_path):
    sample = "*** Sampled system activity (x) ***\nCPU Power: {} mW\nGPU Power: 7 mW\n"
    sample += "ANE 0 Power: 100 mW\nANE 1 Power: 50 mW\n"
    text = sample.format(10) + "GPU Power: 9 mW\n" + sample.format(30) + sample.format(2000)[:49]
    assert idle_power(tmp_path, text) == {"CPU": 20, "GPU": 7, "ANE": 150}


def test_power_keeps_what_core_ml_printed_at_load(tmp_path):
    faults = [{"do": "noise", "stage": "load", "words": "ANECCompile() FAILED"}]
    out = (
        Mac(tmp_path, faults=faults, busy_mw={"ANE": 0, "GPU": 5, "CPU": 4000})
        .run(builders.small_matmul(), "--power")
        .out
    )
    assert "ANECCompile() FAILED" in out
    assert out.rstrip().endswith("with `--benchmark --bisect`.")


# Beside the times


def test_an_active_ane_clears_the_suspicion_of_a_fallback(tmp_path):
    out = Mac(tmp_path).run(builders.masked(), *BENCHMARK, "--power").out
    assert "ANE active" in out
    assert "no faster than the CPU" in out
    assert "fallback" not in out


def test_a_plan_without_the_ane_is_not_contradicted_by_a_small_gap(tmp_path):
    mac = Mac(tmp_path, refused=["*"], latencies=latencies(5, 2, 8, 10), busy_mw={"ANE": 0, "GPU": 5, "CPU": 4000})
    out = mac.run(builders.fp32(), *BENCHMARK, "--power").out
    assert "CPU_AND_GPU beats ALL by 2.50x.\n" in out
    assert "ANE idle" in out
    assert "The ANE is working" not in out


IDLE_ANE = {"ANE": 0, "GPU": 5, "CPU": 4000}


def test_a_clear_gain_in_time_overrules_an_idle_power_reading(tmp_path):
    mac = Mac(tmp_path, latencies=latencies(3, 6, 3, 9), busy_mw=IDLE_ANE)
    out = mac.run(builders.masked(), *BENCHMARK, "--power").out
    assert "The ANE is working: CPU_AND_NE is 3.00x faster" in out
    assert "the times show it at work" in out
    assert "fallback" not in out


def test_power_alone_is_a_suspicion_and_with_the_times_a_verdict(tmp_path):
    mac = Mac(tmp_path, busy_mw=IDLE_ANE)
    alone = mac.run(builders.masked(), "--power", "--json").json["findings"]
    assert "does not prove it" in alone["verdict"]
    assert "--benchmark" in alone["recommendation"][0]
    both = mac.run(builders.masked(), *BENCHMARK, "--power", "--json").json["findings"]
    assert "a silent fallback" in both["verdict"]
