"""Start the script's workers by forking a process that has coremltools loaded. Their aborts and kills stay real."""

import functools
import multiprocessing
import multiprocessing.forkserver
import os
import subprocess
from pathlib import Path
from unittest import mock

POPEN = subprocess.Popen
ROOT = Path(__file__).resolve().parent.parent


@functools.cache
def server():
    """Started on first use, under the environment of a fake Mac."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fake_worker", __name__, "pytest"])
    settings = {"PYTHONPATH": f"{os.environ['PYTHONPATH']}{os.pathsep}{ROOT}", "PYTHONUNBUFFERED": "1"}
    # The server's socket outlives the test, so it stays out of that test's temp folder.
    with mock.patch.dict(os.environ, settings), mock.patch("tempfile.tempdir", "/tmp"):
        multiprocessing.forkserver.ensure_running()
    return context


def work(*arguments):
    import fake_worker

    fake_worker.work(*arguments)


class Worker:
    """As much of Popen as the script uses."""

    def __init__(self, command, stdout, env, **_):
        arguments = command[command.index("--worker") :]
        self.process = server().Process(target=work, args=(arguments, stdout.name, dict(env), os.getcwd()))
        self.process.start()
        self.pid = self.process.pid

    def poll(self):
        return self.process.exitcode

    def wait(self, timeout=None):
        self.process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("worker", timeout)
        return self.poll()


def popen(command, **options):
    start = Worker if "--worker" in command and "xcrun" not in command else POPEN
    return start(command, **options)
