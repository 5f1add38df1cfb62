"""The life of workers and their files, through the double: reuse, temp space, hangs and interruptions."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest

from tests import builders, mil_text
from tests.harness import EXAMPLE, PTE, SCRIPT, Mac, alive, run, run_process

TWELVE = PTE / "twelve_partitions.pte"


def workers(mac):
    """For each plan, the number of the process that took it."""
    pids = [call["pid"] for call in mac.calls("plan")]
    return [list(dict.fromkeys(pids)).index(pid) for pid in pids]


def test_small_graphs_share_a_worker_and_each_has_its_own_analytics_and_messages(tmp_path):
    noise = {"do": "noise", "stage": "plan", "model": "partition_11", "words": "ANECCompile() FAILED"}
    mac = Mac(tmp_path, analytics=mil_text.analytics("Said of {model}."), faults=[noise])
    graphs = mac.run(TWELVE, "--json", "--extract", tmp_path / "out").json["graphs"]
    assert workers(mac) == [0] * 11 + [1]
    assert [graph["part"] for graph in graphs if graph["compile_failure"]] == ["partition 11"]
    for number in range(1, 13):
        name = f"twelve_partitions_forward_partition_{number}"
        assert f"Said of {name}." in (tmp_path / "out" / f"{name}.analytics.mil").read_text()


@pytest.mark.parametrize(("fault", "expected"), [("abort", [0] * 5 + [1] + [2] * 7), ("hang", [0] * 5 + [1] * 7)])
def test_a_crash_or_a_hang_costs_one_graph_and_the_worker(fault, expected, tmp_path):
    mac = Mac(tmp_path, faults=[{"do": fault, "stage": "plan", "model": "partition_5"}])
    graphs = mac.run(TWELVE, "--json").json["graphs"]
    assert [graph["part"] for graph in graphs if graph["source"] != "plan"] == ["partition 5"]
    assert workers(mac) == expected


def test_a_large_model_ends_its_worker(tmp_path):
    large = shutil.copytree(builders.masked(), tmp_path / "large.mlpackage")
    os.truncate(next(large.rglob("weight.bin")), 101_000_000)
    mac = Mac(tmp_path)
    mac.run(large, builders.masked(), builders.narrow())
    assert workers(mac) == [0, 1, 1]


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("functions", [1, 3])
def test_temp_space_is_twice_the_model(functions, zipped, tmp_path):
    model = builders.heavy(functions)
    if zipped:
        model = shutil.make_archive(tmp_path / "m", "zip", model.parent, model.name)
    mac = Mac(tmp_path)
    assert mac.run(model).status == 0
    peak = max(call["temp_bytes"] for call in mac.calls("compiled"))
    assert peak / (2 * 2048 * 2048) == pytest.approx(2, abs=0.15)


def test_a_hung_worker_ends_when_its_parent_is_killed(tmp_path):
    mac = Mac(tmp_path, faults=[{"do": "hang", "stage": "plan"}])
    process = mac.start(builders.masked())
    mac.wait_for("hang")
    process.kill()
    process.communicate()
    deadline = time.monotonic() + 60
    while alive(mac.calls("hang")[0]["pid"]):
        assert time.monotonic() < deadline, "the worker outlived its parent"
        time.sleep(0.05)


@pytest.mark.skipif(sys.platform != "linux", reason="macOS does not enforce the limit")
def test_a_flooded_log_costs_no_memory(tmp_path):
    def cap_the_parent():  # The double's sitecustomize lifts it again for the worker.
        resource.setrlimit(resource.RLIMIT_AS, (256 << 20, resource.RLIM_INFINITY))

    mac = Mac(tmp_path, faults=[{"do": "flood", "stage": "plan", "words": "ANECCompile() FAILED"}])
    result = mac.run(builders.masked(), "--json", runner=run_process, preexec_fn=cap_the_parent)
    assert result.json["graphs"][0]["compile_failure"] == "ANECCompile() FAILED"


def test_ctrl_c_while_reading_keeps_the_inputs_already_read(tmp_path):
    (tmp_path / "slow").mkdir()
    listdir = os.listdir

    def interrupt_at_the_folder(path):
        if path == tmp_path / "slow":
            signal.default_int_handler(signal.SIGINT, None)
        return listdir(path)

    with mock.patch("os.listdir", interrupt_at_the_folder):
        result = run(EXAMPLE, tmp_path / "slow", "--json")
    assert result.status == 130
    assert [model["name"] for model in result.json["models"]] == [EXAMPLE.name]


def test_piped_into_python_it_still_gets_a_plan(tmp_path):
    mac = Mac(tmp_path, refused=["band_part"])
    command = [sys.executable, "-", builders.masked()]
    done = subprocess.run(command, input=SCRIPT.read_bytes(), env=os.environ | mac.env, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert b"ANE:     4 / 5" in done.stdout
    mac.assert_clean()


def test_a_second_hang_ends_a_ptes_plans(tmp_path):
    mac = Mac(tmp_path, faults=[{"do": "hang", "stage": "plan"}])
    graphs = mac.run(TWELVE, "--json").json["graphs"]
    assert len(mac.calls("plan")) == 2
    assert graphs[-1]["no_plan"].startswith("We did not try")


def test_a_timeout_of_the_second_try_is_told(tmp_path):
    mac = Mac(tmp_path, faults=[{"do": "empty", "private": True}, {"do": "hang", "stage": "plan", "private": False}])
    result = mac.run(builders.masked())
    assert "(no dispatched operations found)" in result.out
    assert "second try at a plan of masked.mlpackage failed: Core ML timed out" in result.err
