"""Start the script's workers by forking a process that has coremltools loaded. Their aborts and kills stay real."""

import atexit
import contextlib
import errno
import functools
import multiprocessing
import multiprocessing.forkserver
import os
import py_compile
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from unittest import mock

POPEN = subprocess.Popen
ROOT = Path(__file__).resolve().parent.parent


@functools.cache
def idle_mac():
    """The settings of a fake Mac that nothing is asked of. A worker that only infers shapes gets these."""
    folder = Path(tempfile.mkdtemp(dir="/tmp"))
    atexit.register(shutil.rmtree, folder)
    (folder / "config.json").write_text("{}")
    return {"FAKE_MAC": str(folder)}


@functools.cache
def compiled_script():
    """Compiling the script takes most of a short run's time, and leaves a heap that slows each fork. So do it once."""
    folder = Path(tempfile.mkdtemp(dir="/tmp"))
    atexit.register(shutil.rmtree, folder)
    py_compile.compile(ROOT / "coreml_compute_plan.py", folder / "coreml_compute_plan.pyc", doraise=True)
    return folder / "coreml_compute_plan.pyc"


@functools.cache
def server():
    """Started on first use, over the double."""
    context = multiprocessing.get_context("forkserver")
    for_main = [] if "PYTEST_XDIST_WORKER" in os.environ else ["pytest"]  # Each fork runs our __main__ again.
    context.set_forkserver_preload([*for_main, __name__, "fake_worker"])
    folders = [str(compiled_script().parent), str(ROOT / "tests" / "double"), str(ROOT)]
    settings = {"PYTHONPATH": os.pathsep.join(folders), "PYTHONUNBUFFERED": "1"}
    settings["PYTHONSAFEPATH"] = "1"  # Or the source in the working folder would win over the compiled script.
    with (
        mock.patch.dict(os.environ, settings | idle_mac()),
        mock.patch("sys.path", folders + sys.path),  # Newer Pythons give the server this in place of PYTHONPATH.
        mock.patch("tempfile.tempdir", "/tmp"),  # The server's socket outlives the test and its temp folder.
    ):
        multiprocessing.forkserver.ensure_running()
    return context


def work(*arguments):
    import fake_worker

    threading.Thread(target=end_with_the_test_run, daemon=True).start()
    fake_worker.work(*arguments)


def end_with_the_test_run():
    multiprocessing.parent_process().join()
    os._exit(1)


class Worker:
    """As much of Popen as the script uses."""

    def __init__(self, command, stdout, env=None, **_):
        env = idle_mac() | dict(env or os.environ)
        arguments = command[command.index("--worker") :]
        self.process = server().Process(target=work, args=(arguments, stdout.name, env, os.getcwd()))
        self.process.start()
        self.pid = self.process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.wait()

    def kill(self):
        self.process.kill()

    def poll(self):
        return self.process.exitcode

    def wait(self, timeout=None):
        self.process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("worker", timeout)
        return self.poll()


class Watcher(contextlib.nullcontext):
    """In place of the shell that kills a worker if the script is killed. A forked worker sees to that itself."""

    def kill(self):
        pass


def popen(command, **options):
    if command[0] == "/bin/sh" and "kill -9" in command[-1]:
        return Watcher()
    if os.environ["PATH"] == os.devnull and os.sep not in command[0]:  # As Popen would, but without a fork.
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), command[0])
    start = Worker if "--worker" in command and "xcrun" not in command else POPEN
    return start(command, **options)
