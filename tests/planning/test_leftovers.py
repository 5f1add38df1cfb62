"""What a run on a Mac leaves behind, and what a trace holds, through the double."""

import os
import shutil
import signal
import subprocess
from pathlib import Path
from unittest import mock

import pytest

from tests import builders
from tests.harness import BENCHMARK, EXAMPLE, Mac, command, run

SECRETS = {"HTTPS_PROXY": "http://me:hunter2@proxy", "DATABASE": "host=db password=hunter2", "CI_JOB_JWT": "hunter2"}


@pytest.mark.parametrize(
    "settings", [{}, {"prefer": "CPU"}, {"refused": "*"}, {"ane": False}], ids=["ANE", "CPU", "refused", "no ANE"]
)
def test_plans_and_predictions_stay_out_of_the_users_cache_wherever_the_ops_run(settings, tmp_path):
    mac = Mac(tmp_path, **settings)
    assert mac.run(builders.masked(), *BENCHMARK).status == 0
    assert (len(mac.calls("plan")), len(mac.calls("load")), mac.home.exists()) == (1, 4, False)


def test_predictions_stay_private_if_the_real_home_did_not_help_either(tmp_path):
    mac = Mac(tmp_path, faults=[{"do": "empty", "stage": "plan"}])
    mac.run(builders.masked(), *BENCHMARK)
    assert [bool(call["home"]) for call in mac.calls("plan")] == [True, False]
    assert all(call["home"] for call in mac.calls("load"))


def test_only_our_own_workers_gpu_scratch_folders_are_removed(tmp_path):
    mac = Mac(tmp_path, faults=[{"do": "abort", "stage": "predict", "units": "CPU_AND_GPU"}])
    theirs = mac.user_temp / "com.apple.MetalPerformanceShadersGraph" / f"mpsgraph-{os.getpid()}-2026-01-05"
    theirs.mkdir(parents=True)
    mac.run(builders.masked(), *BENCHMARK, "--compute_units", "all", "--trace", tmp_path / "out.trace")
    assert list(theirs.parent.iterdir()) == [theirs]


@pytest.mark.parametrize("ignores_tmpdir", [False, True])
def test_xctraces_own_file_goes_to_our_temp_folder_or_is_named(ignores_tmpdir, tmp_path):
    mac = Mac(tmp_path, xctrace_ignores_tmpdir=ignores_tmpdir)
    (mac.user_temp / "earlier.ktrace").touch()
    result = mac.run("--trace", tmp_path / "out.trace", "--", "true")
    assert result.status == 0
    assert (f"{mac.user_temp}/instrumentsXYZ.ktrace (2.00 kB)" in result.err) == ignores_tmpdir
    assert "earlier" not in result.err
    assert "ktrace" not in result.out


@pytest.mark.parametrize("is_ours", [True, False])
def test_a_trace_gets_only_harmless_variables(is_ours, tmp_path):
    mac = Mac(tmp_path)
    target = [builders.masked()] if is_ours else ["--", "true"]
    assert mac.run("--trace", tmp_path / "out.trace", *target, env=SECRETS).status == 0
    (recording,) = mac.calls("recording")
    assert "hunter2" not in str(recording)
    assert "PATH" in recording["variables"]


def test_a_variable_before_the_command_is_passed_on_and_stays_out_of_the_report(tmp_path):
    mac = Mac(tmp_path)
    result = mac.run("--trace", tmp_path / "out.trace", "--json", "--", "TOKEN=hunter2", "A=b=c", "true", "X=1")
    (recording,) = mac.calls("recording")
    assert recording["variables"].items() >= {"TOKEN": "hunter2", "A": "b=c", "TMPDIR": str(mac.temp)}.items()
    assert recording["command"] == [shutil.which("true", path=mac.env["PATH"]), "X=1"]
    assert "hunter2" not in result.out + result.err


def test_our_traced_worker_starts_from_a_copy_in_our_temp_folder(tmp_path):
    mac = Mac(tmp_path)
    mac.run(builders.masked(), "--trace", tmp_path / "out.trace")
    (recording,) = mac.calls("recording")
    assert Path(recording["command"][2]).is_relative_to(mac.temp)


@pytest.mark.parametrize("fault", ["raise", "abort"])
def test_a_traced_worker_that_fails_shows_its_own_error(fault, tmp_path):
    mac = Mac(tmp_path, faults=[{"do": fault, "stage": "predict", "traced": True, "words": "No ANE for you."}])
    result = mac.run(builders.masked(), "--trace", tmp_path / "out.trace")
    assert result.status == 1
    assert "No ANE for you." in result.err
    assert fault == "abort" or "--timeout" not in result.err


def test_a_worker_whose_parent_has_cleaned_up_does_not_wait_for_ever(tmp_path):
    (folder := tmp_path / "mailbox").mkdir()
    with subprocess.Popen(command("--worker", folder)) as worker:
        while not (folder / "log").exists():
            assert worker.poll() is None
        shutil.rmtree(folder)
        try:
            assert worker.wait(60) == 1
        finally:
            worker.kill()


def test_sigterm_during_save_leaves_no_file_to_block_the_next_save(tmp_path):
    saved = tmp_path / "saved.json"
    open_path = Path.open

    def open_and_get_stopped(path, *arguments, **options):
        file = open_path(path, *arguments, **options)
        if path == saved:
            file.write = lambda text: signal.raise_signal(signal.SIGTERM)
        return file

    with mock.patch.object(Path, "open", open_and_get_stopped):
        assert run(EXAMPLE, "--save", saved).status == 130
    assert run(EXAMPLE, "--save", saved).status == 0
