"""The report gets out despite an odd locale, a closed pipe, a full disk or another system."""

import json
import os
import shutil
import signal
import subprocess

import pytest

from tests import builders, mil_text
from tests.harness import EXAMPLE, Mac, command, run, run_process


def test_a_locale_without_utf_8(tmp_path):
    model = shutil.copytree(builders.masked(), tmp_path / "modèle 模型.mlpackage")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert run_process(model, env=ascii_only).out == run(model).out
    assert "=== modèle 模型.mlpackage ===\n  ANE:" in Mac(tmp_path).run(model, env=ascii_only, runner=run_process).out


def test_a_reader_that_leaves_early(tmp_path):
    (tmp_path / "m.mil").write_text(mil_text.long_mil(3000))
    process = subprocess.Popen(
        command(tmp_path / "m.mil", "--show_ops"), stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    process.stdout.readline()
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == (b"", 0)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_under_stdout():
    with open("/dev/full", "w") as full:
        done = subprocess.run(command(EXAMPLE, "--static"), stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert done.stderr.count("\n") == 1
    assert "the disk is full" in done.stderr


def test_a_write_that_fails_midway_leaves_no_part_and_keeps_the_report(tmp_path):
    import resource

    def small_files_only():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    result = run_process(EXAMPLE, "--extract", tmp_path, "--save", tmp_path / "r.json", preexec_fn=small_files_only)
    assert result.status == 1
    assert os.listdir(tmp_path) == []
    assert "cumsum" in result.out
    assert "Could not write mixer_forward_partition_1.mlpackage" in result.err


def test_without_what_windows_lacks(monkeypatch, tmp_path):
    for module, name in ((signal, "SIGHUP"), (signal, "SIGKILL"), (os, "killpg"), (os, "setsid"), (os, "fork")):
        monkeypatch.delattr(module, name)
    result = run(EXAMPLE, builders.masked(), "--extract", tmp_path, "--save", tmp_path / "r.json", "--markdown")
    assert (result.status, result.err) == (0, "")
    assert "cumsum" in result.out


@pytest.mark.parametrize("redirection", ["2>&-", "2</dev/null"])
def test_a_closed_stderr_does_not_cost_the_report(redirection):
    arguments = command(EXAMPLE, "--static", "--min_ane", "100", "--json")
    done = subprocess.run(["/bin/sh", "-c", f'"$@" {redirection}', "sh", *arguments], stdout=subprocess.PIPE)
    assert done.returncode == 3
    assert json.loads(done.stdout)["graphs"]
