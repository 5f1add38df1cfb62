"""Put the double in place of coremltools' native library, in every Python that has this folder on PYTHONPATH."""

import sys

import fake_coreml

sys.modules["coremltools.libcoremlpython"] = fake_coreml if fake_coreml.CONFIG.get("library", True) else None
