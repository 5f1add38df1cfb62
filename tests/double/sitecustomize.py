"""Put the double in place of coremltools' native library, in every Python that has this folder on PYTHONPATH."""

import resource
import sys

import fake_coreml

sys.modules["coremltools.libcoremlpython"] = fake_coreml if fake_coreml.CONFIG.get("library", True) else None

if "--worker" in sys.orig_argv:  # A test may cap the memory of the command alone.
    resource.setrlimit(resource.RLIMIT_AS, (resource.getrlimit(resource.RLIMIT_AS)[1],) * 2)
