"""The parent of forked workers. It imports coremltools over the double once, which takes a real worker two seconds."""

import gc
import importlib
import os
import sys
import tempfile
import types

import fake_coreml
import fake_state

HEAVY = ("torch", "scipy", "sklearn", "tensorflow", "transformers", "executorch", "torchao")

sys.modules.update(dict.fromkeys(HEAVY))
coremltools = importlib.import_module("coremltools")
script = importlib.import_module("coreml_compute_plan")
for name in HEAVY:  # It is for the script to block them, and the double logs whether it did.
    del sys.modules[name]
importlib.import_module("numpy.random")  # Every worker that predicts needs it.
for record in (script.Request, script.Compilation, script.Prediction, script.Feed, script.Feature):
    script.field_hints(record)  # Cached here, or each worker would evaluate them.
coremltools.models.utils._subprocess = types.SimpleNamespace(run=lambda *_, **__: sw_vers(), PIPE=None)
gc.freeze()  # Or a fork's first collection would copy the whole heap.


def sw_vers():
    """Its answer to coremltools, without a process for it in each worker."""
    return types.SimpleNamespace(stdout=fake_state.CONFIG.get("macos", "27.0.1").encode())


def misbehave_at_open(event, arguments):
    if event == "open":
        fake_coreml.misbehave(fake_coreml.faults("open", str(arguments[0])), "")


def work(arguments, log, environment, folder):
    """Become what subprocess would have started."""
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    fake_state.load()
    if fake_state.CONFIG.get("broken_python"):
        sys.exit("Fatal Python error: init_fs_encoding")
    coremltools.models.utils._macos_version.cache_clear()
    if not fake_state.CONFIG.get("library", True):
        sys.modules["coremltools.libcoremlpython"] = None
    if not fake_state.CONFIG.get("pillow", True):
        sys.modules.update(dict.fromkeys(("PIL", "PIL.Image")))
    if any(fault.get("stage") == "open" for fault in fake_state.CONFIG.get("faults", [])):
        sys.addaudithook(misbehave_at_open)
    sys.exit(script.main(arguments))
